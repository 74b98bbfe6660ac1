//! Program to Nests. Each run of tensor operations becomes a nest over the loops around it, and every list
//! becomes an index map, so views copy nothing. Leaves many unread temporaries for `prune`.

use std::collections::HashMap;

use super::{
    Access, Axis, Buffer, BufferId, BufferKind, Lookup, Nest, Nests, Node, NodeId, NodeKind, Source, Write,
};
use crate::program::{Carry, FaultId, Label, Loop, Program, Statement, Total, ValueId, View};
use crate::{Affine, Arena, Extent, Number, Op, Shape, Type, Unary, Var, replacing};

/// In the source of a list, axis `LEVEL + i` stands for the index into its `i`th list level.
const LEVEL: usize = 1 << 16;

/// An index map can double with each view, so beyond this the list is copied.
const MOST_INTRICATE: usize = 32;

pub(super) fn flatten(program: &Program) -> Nests {
    let mut flattener = Flattener {
        program,
        out: Nests {
            sizes: program.sizes.clone(),
            formulas: program.formulas.clone(),
            faults: program.faults.clone(),
            is_gradient: program.is_gradient,
            ..Nests::default()
        },
        sources: program.values.map(|_| None),
        constants: HashMap::new(),
        open: Nest::default(),
        nodes: HashMap::new(),
        origins: 0,
        aliases: HashMap::new(),
        positions: HashMap::new(),
    };
    for (id, input) in program.inputs.iter() {
        let kind = if input.is_weight { BufferKind::Weights(vec![id]) } else { BufferKind::Input(id) };
        let buffer = flattener.buffer(&input.name, program.ty(input.value).clone(), kind);
        flattener.sources[input.value] = Some(flattener.whole(buffer, Vec::new()));
    }
    flattener.body(&program.body);
    flattener.close();
    for (id, output) in program.outputs.iter() {
        let ty = program.ty(output.value);
        let buffer = flattener.buffer(&output.name, ty.clone(), BufferKind::Output(id));
        let source = flattener.source(output.value).substitute(&|axis| Affine::axis(axis - LEVEL));
        let source = source.redirect(&mut |access| resolve(&flattener.aliases, access));
        flattener.output(&source, Access { buffer, index: Affine::identity(ty.lists.len()) });
    }
    flattener.out.redirect(|access| resolve(&flattener.aliases, access));
    flattener.out
}

fn resolve(aliases: &HashMap<BufferId, Access>, access: &Access) -> Source {
    let held = aliases.get(&access.buffer).map(|held| held.substitute(&|axis| access.index[axis].clone()));
    Source::At(held.unwrap_or_else(|| access.clone()))
}

/// The element of a list at `index`.
fn element(list: &Source, index: &Affine) -> Source {
    list.substitute(&|axis| match axis {
        LEVEL => index.clone(),
        _ => Affine::axis(if axis > LEVEL { axis - 1 } else { axis }),
    })
}

/// The list of `element` along a loop's axis; without an axis, of copies of it.
fn collect(element: &Source, along: Option<usize>) -> Source {
    element.substitute(&|axis| match axis {
        LEVEL.. => Affine::axis(axis + 1),
        _ => Affine::axis(if Some(axis) == along { LEVEL } else { axis }),
    })
}

struct Flattener<'a> {
    program: &'a Program,
    out: Nests,
    sources: Arena<ValueId, Option<Source>>,
    /// Constants are made again in each cell that uses them.
    constants: HashMap<ValueId, Op>,
    /// The nest being filled. Its axes are the enclosing loops.
    open: Nest,
    nodes: HashMap<ValueId, NodeId>,
    origins: usize,
    /// A carry's buffer, and where in a temporary the same values turned out to be.
    aliases: HashMap<BufferId, Access>,
    /// The list 0, 1, 2… of each length.
    positions: HashMap<Extent, Source>,
}

impl Flattener<'_> {
    fn source(&self, value: ValueId) -> &Source {
        self.sources[value].as_ref().expect("verified programs define values before use")
    }

    fn buffer(&mut self, name: &str, ty: Type, kind: BufferKind) -> BufferId {
        self.out.buffers.push(Buffer { name: name.into(), ty, kind, may_round: false })
    }

    fn axis(&mut self, extent: Extent) -> Axis {
        self.origins += 1;
        Axis { extent, origin: self.origins }
    }

    /// The lists that remain of a buffer once its outer levels are indexed.
    fn whole(&self, buffer: BufferId, mut index: Vec<Affine>) -> Source {
        let levels = self.out.buffers[buffer].ty.lists.len() - index.len();
        index.extend((0..levels).map(|level| Affine::axis(LEVEL + level)));
        Source::At(Access { buffer, index })
    }

    fn close(&mut self) {
        let fresh = Nest { axes: self.open.axes.clone(), ..Nest::default() };
        self.out.nests.push(std::mem::replace(&mut self.open, fresh));
        self.nodes.clear();
    }

    fn make(&self, value: ValueId, kind: NodeKind) -> Node {
        let value = &self.program.values[value];
        Node { kind, shape: value.ty.shape.clone(), label: value.label.clone() }
    }

    /// Ends the open cell if a choice among these values may fall on one that it has yet to store.
    fn settle(&mut self, values: &[ValueId]) {
        let choices =
            values.iter().map(|&value| self.source(value)).filter(|source| source.as_access().is_none());
        if choices
            .flat_map(Source::accesses)
            .any(|access| self.open.writes.iter().any(|write| write.target == *access))
        {
            self.close();
        }
    }

    /// A tensor as a value of the open cell.
    fn node(&mut self, value: ValueId) -> NodeId {
        if let Some(&node) = self.nodes.get(&value) {
            return node;
        }
        // A view can give another name to what this very cell computes, which is not yet in memory.
        let access = self.source(value).as_access();
        if let Some(write) = self.open.writes.iter().find(|write| Some(&write.target) == access) {
            return write.value;
        }
        let kind = match self.constants.get(&value) {
            Some(op) => NodeKind::Op(op.clone(), Vec::new()),
            None => NodeKind::Read(self.source(value).clone()),
        };
        let node = self.open.cell.push(self.make(value, kind));
        self.nodes.insert(value, node);
        node
    }

    fn body(&mut self, body: &[Statement]) {
        for statement in body {
            match statement {
                Statement::Tensor { result, op, args } => self.tensor(*result, op, args),
                Statement::View { result, view, args } => {
                    let source = self.view(view, args);
                    self.sources[*result] = Some(self.bounded(*result, source));
                }
                &Statement::Lookup { result, list, index, fault } => self.lookup(result, list, index, fault),
                Statement::Total { result, total, args } => self.total(*result, total, args),
                Statement::Loop(looped) => match looped.extent {
                    Extent::Fixed(0) => self.never(looped),
                    Extent::Fixed(1) => self.once(looped),
                    _ => self.repeat(looped),
                },
            }
        }
    }

    fn tensor(&mut self, result: ValueId, op: &Op, args: &[ValueId]) {
        self.settle(args);
        let args = Vec::from_iter(args.iter().map(|&arg| self.node(arg)));
        let access = match op {
            Op::Unary(Unary::Detach) => self.store(result, args[0]),
            Op::Constant(..) => {
                self.constants.insert(result, op.clone());
                self.apart(Vec::new(), self.make(result, NodeKind::Op(op.clone(), args)))
            }
            _ => self.compute(result, NodeKind::Op(op.clone(), args)),
        };
        self.sources[result] = Some(Source::At(access));
    }

    /// Adds a value to the open cell, and stores it.
    fn compute(&mut self, result: ValueId, kind: NodeKind) -> Access {
        let value = self.open.cell.push(self.make(result, kind));
        self.store(result, value)
    }

    fn store(&mut self, result: ValueId, value: NodeId) -> Access {
        self.nodes.insert(result, value);
        let access = self.open.keep(value, &mut self.out.buffers);
        self.out.buffers[access.buffer].may_round = self.program.may_round.contains(&result);
        access
    }

    /// Stores a value that has no arguments, in a nest of its own.
    fn apart(&mut self, axes: Vec<Axis>, node: Node) -> Access {
        let mut nest = Nest { axes, ..Nest::default() };
        let value = nest.cell.push(node);
        let access = nest.keep(value, &mut self.out.buffers);
        self.out.nests.push(nest);
        access
    }

    fn lookup(&mut self, result: ValueId, list: ValueId, index: ValueId, fault: FaultId) {
        // The list may be made of what the open cell computes.
        self.close();
        let source = element(self.source(list), &Var::LookedUp.into());
        let lookup =
            Lookup { source, index: self.node(index), length: self.program.ty(list).lists[0], fault };
        let access = self.compute(result, NodeKind::Lookup(lookup));
        self.sources[result] = Some(Source::At(access));
    }

    fn total(&mut self, result: ValueId, total: &Total, args: &[ValueId]) {
        let (depth, places) = (self.open.axes.len(), total.summand.lists());
        let (kept, summed) = self.program.ty(args[0]).lists.split_at(total.kept);
        let extents = [kept, places, summed].concat();
        if extents.contains(&Extent::Fixed(0)) {
            let zeros = Op::Constant(Number::new(0.0), self.program.ty(result).shape.clone());
            let access = self.apart(Vec::new(), self.make(result, NodeKind::Op(zeros, Vec::new())));
            return self.sources[result] = Some(Source::At(access));
        }
        self.close();
        let mut nest = Nest { axes: self.open.axes.clone(), ..Nest::default() };
        nest.axes.extend(extents.into_iter().map(|extent| self.axis(extent)));
        let total = Total { kept: depth + total.kept, ..total.clone() };
        let past_places = |axis| Affine::axis(if axis < total.kept { axis } else { axis + places.len() });
        let reads = args.iter().map(|&arg| {
            nest.cell
                .push(self.make(arg, NodeKind::Read(self.spread(self.source(arg)).substitute(&past_places))))
        });
        let sum = NodeKind::Total(total.clone(), reads.collect());
        let value = nest.cell.push(self.make(result, sum));
        let buffer = nest.keep(value, &mut self.out.buffers).buffer;
        self.out.nests.push(nest);
        self.sources[result] = Some(self.whole(buffer, Affine::identity(depth)));
    }

    fn positions(&mut self, extent: Extent) -> Source {
        if !self.positions.contains_key(&extent) {
            let label = Label { name: Some("position".into()), location: None };
            let axes = vec![self.axis(extent)];
            let access = self.apart(axes, Node { kind: NodeKind::Position, shape: Shape::default(), label });
            self.positions.insert(extent, self.whole(access.buffer, Vec::new()));
        }
        self.positions[&extent].clone()
    }

    fn view(&mut self, view: &View, args: &[ValueId]) -> Source {
        match view {
            View::Reindex { extents, index } => {
                self.source(args[0]).substitute(&|axis| match axis.checked_sub(LEVEL) {
                    Some(level) if level < index.len() => {
                        index[level].substitute(&|new| Affine::axis(LEVEL + new))
                    }
                    Some(_) => Affine::axis(axis - index.len() + extents.len()),
                    None => Affine::axis(axis),
                })
            }
            &View::Positions(extent) => self.positions(extent),
            View::Join(_) => {
                let [front, back] = [0, 1].map(|side| self.source(args[side]).clone());
                match [0, 1].map(|side| self.program.ty(args[side]).lists[0]) {
                    [Extent::Fixed(0), _] => back,
                    [_, Extent::Fixed(0)] => front,
                    [length, _] => {
                        let back = back.substitute(&replacing(LEVEL, Affine::axis(LEVEL) - length));
                        Source::below(Affine::axis(LEVEL), length, front, back)
                    }
                }
            }
            View::Stack => {
                let mut options: Vec<_> = args.iter().map(|&arg| collect(self.source(arg), None)).collect();
                let last = options.pop().expect("verified stacks are not empty");
                Source::pick(Affine::axis(LEVEL), options, last)
            }
        }
    }

    fn bounded(&mut self, value: ValueId, source: Source) -> Source {
        if source.intricacy() <= MOST_INTRICATE {
            return source;
        }
        self.close();
        let buffer = self.per_point(value, "view");
        self.fill(buffer, &source);
        self.whole(buffer, Affine::identity(self.open.axes.len()))
    }

    /// A temporary with room for a tensor or list at each point of the open nest.
    fn per_point(&mut self, value: ValueId, unnamed: &str) -> BufferId {
        let value = &self.program.values[value];
        let ty = Type {
            lists: [self.open.extents(), value.ty.lists.clone()].concat(),
            shape: value.ty.shape.clone(),
        };
        self.buffer(value.label.name.as_deref().unwrap_or(unnamed), ty, BufferKind::Temporary)
    }

    /// A source with its list levels as axes after those of the open nest.
    fn spread(&self, source: &Source) -> Source {
        let depth = self.open.axes.len();
        source.substitute(&|axis| Affine::axis(axis.checked_sub(LEVEL).map_or(axis, |level| depth + level)))
    }

    /// Copies a tensor or list to such a temporary.
    fn fill(&mut self, buffer: BufferId, source: &Source) {
        let (Type { lists, shape }, mut axes) = (self.out.buffers[buffer].ty.clone(), self.open.axes.clone());
        axes.extend(lists[axes.len()..].iter().map(|&extent| self.axis(extent)));
        self.copy(axes, self.spread(source), Access { buffer, index: Affine::identity(lists.len()) }, shape);
    }

    fn never(&mut self, looped: &Loop) {
        for carry in &looped.carries {
            self.sources[carry.last] = self.sources[carry.initial].clone();
        }
        for result in &looped.results {
            let buffer = self.buffer("empty", self.program.ty(result.list).clone(), BufferKind::Temporary);
            self.sources[result.list] = Some(self.whole(buffer, Vec::new()));
        }
    }

    fn once(&mut self, looped: &Loop) {
        for read in &looped.reads {
            self.sources[read.element] = Some(element(self.source(read.list), &0.into()));
        }
        for carry in &looped.carries {
            self.sources[carry.current] = self.sources[carry.initial].clone();
        }
        self.body(&looped.body);
        for carry in &looped.carries {
            self.sources[carry.last] = self.sources[carry.next].clone();
        }
        for result in &looped.results {
            self.sources[result.list] = Some(collect(self.source(result.element), None));
        }
    }

    fn repeat(&mut self, looped: &Loop) {
        self.close();
        let (position, axis) = (self.open.axes.len(), self.axis(looped.extent));
        self.open.axes.push(axis);
        self.out.chunks.extend(looped.is_checkpointed.then_some(axis));
        let here = Affine::axis(position);
        let point = |index: Affine| [Affine::identity(position), vec![index]].concat();
        for read in &looped.reads {
            self.sources[read.element] = Some(element(self.source(read.list), &here));
        }
        let (unchanged, carries): (Vec<&Carry>, Vec<_>) =
            looped.carries.iter().partition(|carry| carry.next == carry.current);
        for carry in unchanged {
            self.sources[carry.current] = self.sources[carry.initial].clone();
            self.sources[carry.last] = self.sources[carry.initial].clone();
        }
        let mut buffers = Vec::new();
        for carry in &carries {
            let buffer = self.per_point(carry.current, "carry");
            let (first, previous) = (
                self.source(carry.initial).clone(),
                self.whole(buffer, point(here.clone() - looped.dilation as i64)),
            );
            self.sources[carry.current] =
                Some(Source::below(here.clone(), Extent::Fixed(looped.dilation), first, previous));
            buffers.push(buffer);
        }
        self.body(&looped.body);
        for (carry, buffer) in carries.iter().zip(buffers) {
            self.carry_on(carry.next, buffer);
            self.sources[carry.last] = Some(self.whole(buffer, point(Affine::from(looped.extent) - 1)));
        }
        for result in &looped.results {
            self.sources[result.list] = Some(collect(self.source(result.element), Some(position)));
        }
        self.close();
        self.open.axes.pop();
    }

    /// Makes a carry's buffer hold `next`, without a copy if a temporary holds it already.
    fn carry_on(&mut self, next: ValueId, buffer: BufferId) {
        let point = Affine::identity(self.open.axes.len());
        let is_list = !self.program.ty(next).lists.is_empty();
        // Any view of a list will do, such as the reverse of a scan's results.
        let can_hold = |held: &Access| {
            self.out.is_temporary(held.buffer)
                && if is_list { held.index.starts_with(&point) } else { held.index == point }
        };
        match self.spread(self.source(next)).redirect(&mut |access| resolve(&self.aliases, access)) {
            Source::At(held) if can_hold(&held) => {
                self.aliases.insert(buffer, held);
            }
            _ if is_list => self.fill(buffer, &self.source(next).clone()),
            _ => {
                self.settle(&[next]);
                let value = self.node(next);
                self.open.writes.push(Write {
                    value,
                    target: Access { buffer, index: point },
                    only_at: Vec::new(),
                });
            }
        }
    }

    fn copy(&mut self, axes: Vec<Axis>, source: Source, target: Access, shape: Shape) {
        if axes.iter().all(|axis| axis.extent != Extent::Fixed(0)) {
            let mut nest = Nest { axes, ..Nest::default() };
            let value = nest.cell.push(Node { kind: NodeKind::Read(source), shape, label: Label::default() });
            nest.writes.push(Write { value, target, only_at: Vec::new() });
            self.out.nests.push(nest);
        }
    }

    /// Fills part of an output. Index `i` of `target` is either axis `i` or a constant.
    fn output(&mut self, source: &Source, target: Access) {
        let ty = self.out.buffers[target.buffer].ty.clone();
        if ty.lists.contains(&Extent::Fixed(0)) {
            return;
        }
        let open: Vec<_> = target.index.iter().filter_map(Affine::as_axis).collect();
        let listed = match source {
            Source::Pick { index, options, .. } => index.as_axis().map(|axis| (axis, options.len() + 1)),
            Source::At(_) => None,
        };
        let singles = open.iter().map(|&axis| (axis, 1));
        if let Some((axis, length)) =
            singles.chain(listed).find(|&(axis, length)| ty.lists[axis] == Extent::Fixed(length))
        {
            for at in 0..length as i64 {
                let fixed = replacing(axis, at);
                self.output(&source.substitute(&fixed), target.substitute(&fixed));
            }
        } else if source.as_access().is_none_or(|held| self.write_at_origin(held, &target, &ty).is_none()) {
            let dense = |axis| Affine::axis(open.partition_point(|&other| other < axis));
            let axes = open.iter().map(|&axis| self.axis(ty.lists[axis])).collect();
            self.copy(axes, source.substitute(&dense), target.substitute(&dense), ty.shape);
        }
    }

    /// Has the nest that computes `held` also store it in `target`, if each tensor goes to one place.
    fn write_at_origin(&mut self, held: &Access, target: &Access, ty: &Type) -> Option<()> {
        let (nest, value) = self.out.nests.values_mut().find_map(|nest| {
            let value = nest.writes.iter().find(|write| write.target.buffer == held.buffer)?.value;
            Some((nest, value))
        })?;
        let (mut inverse, mut only_at) = (HashMap::new(), Vec::new());
        for (position, index) in held.index.iter().enumerate() {
            let extent = nest.axes[position].extent;
            let is_reversed = (Affine::from(extent) - 1 - index.clone()).as_axis();
            match index.as_axis().or(is_reversed) {
                // Both maps are their own inverse.
                Some(axis) if ty.lists[axis] == extent && !inverse.contains_key(&axis) => {
                    inverse.insert(axis, index.substitute(&|_| Affine::axis(position)));
                }
                None if index.is_uniform() => only_at.push((position, index.clone())),
                _ => return None,
            }
        }
        let covered = target.index.iter().flat_map(Affine::axes).all(|axis| inverse.contains_key(&axis));
        covered.then(|| {
            nest.writes.push(Write {
                value,
                target: target.substitute(&|axis| inverse[&axis].clone()),
                only_at,
            })
        })
    }
}
