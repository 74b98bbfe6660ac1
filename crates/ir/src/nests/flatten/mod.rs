//! Program to Nests. Each run of tensor operations becomes a nest over the loops around it, and every list
//! becomes an index map, so views copy nothing. Leaves many unread temporaries for `prune`.

mod index;
mod loops;
mod outputs;
mod reshapes;
mod views;

use std::collections::{HashMap, HashSet};

use self::index::{LEVEL, element};
use super::{
    Access, Axis, Buffer, BufferId, BufferKind, Lookup, Nest, Nests, Node, NodeId, NodeKind, Source, Write,
};
use crate::program::{FaultId, Label, ListReduction, Program, Statement, ValueId};
use crate::{Affine, Arena, Extent, Number, Op, Type, Unary, Var};

pub(super) fn flatten(program: &Program) -> Nests {
    let mut flattener = Flattener {
        program,
        out: Nests {
            sizes: program.sizes.clone(),
            formulas: program.formulas.clone(),
            faults: program.faults.clone(),
            is_gradient: program.is_gradient,
            split: program.split,
            ..Nests::default()
        },
        sources: program.values.map(|_| None),
        constants: HashMap::new(),
        open: Nest::default(),
        nodes: HashMap::new(),
        origins: 0,
        aliases: HashMap::new(),
        reshaped: HashMap::new(),
        used_in_shape: reshapes::used_in_shape(program),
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
    /// For each temporary that holds a reshape of a row, where that row is.
    reshaped: HashMap<BufferId, Access>,
    used_in_shape: HashSet<ValueId>,
    /// The list 0, 1, 2… of each length.
    positions: HashMap<Extent, Source>,
}

impl Flattener<'_> {
    fn source(&self, value: ValueId) -> &Source {
        self.sources[value].as_ref().expect("verified programs define values before use")
    }

    fn buffer(&mut self, name: &str, ty: Type, kind: BufferKind) -> BufferId {
        self.out.buffers.push(Buffer { name: name.into(), ty: ty.computed_as(), kind, may_round: false })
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
        Node {
            kind,
            shape: value.ty.shape.clone(),
            dtype: value.ty.dtype.computed_as(),
            label: value.label.clone(),
        }
    }

    /// Ends the open cell if a choice among these values may fall on one that it has yet to store.
    fn close_if_chosen(&mut self, values: &[ValueId]) {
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
                    self.sources[*result] = Some(self.materialize_if_complex(*result, source));
                }
                &Statement::Lookup { result, list, index, fault } => self.lookup(result, list, index, fault),
                Statement::ListReduction { result, reduction, args } => {
                    self.reduction(*result, reduction, args)
                }
                Statement::Loop(looped) => self.any_loop(looped),
            }
        }
    }

    fn tensor(&mut self, result: ValueId, op: &Op, args: &[ValueId]) {
        if let Some(source) = self.without_reshape(result, op, args) {
            return self.sources[result] = Some(source);
        }
        // A copy of the first argument, with or without a gradient.
        let is_copy = match op {
            Op::Unary(Unary::Detach) | Op::CustomGradient { .. } => true,
            &Op::Cast(to) => to == self.program.ty(args[0]).dtype.computed_as(),
            _ => false,
        };
        let values = if is_copy { &args[..1] } else { args };
        self.close_if_chosen(values);
        let args = Vec::from_iter(values.iter().map(|&arg| self.node(arg)));
        let access = match op {
            _ if is_copy => self.store(result, args[0]),
            Op::Constant(number, shape) => {
                let op = Op::Constant(Number { dtype: number.dtype.computed_as(), ..*number }, shape.clone());
                self.constants.insert(result, op.clone());
                self.store_separately(Vec::new(), self.make(result, NodeKind::Op(op, args)))
            }
            _ => self.compute(result, NodeKind::Op(op.clone(), args)),
        };
        self.note_reshape(access.buffer, op, values);
        self.sources[result] = Some(Source::At(access));
    }

    /// Adds a value to the open cell, and stores it.
    fn compute(&mut self, result: ValueId, kind: NodeKind) -> Access {
        let value = self.open.cell.push(self.make(result, kind));
        self.store(result, value)
    }

    fn store(&mut self, result: ValueId, value: NodeId) -> Access {
        self.nodes.insert(result, value);
        let access = self.open.store(value, &mut self.out.buffers);
        self.out.buffers[access.buffer].may_round = self.program.may_round.contains(&result);
        access
    }

    /// Stores a value that has no arguments, in a nest of its own.
    fn store_separately(&mut self, axes: Vec<Axis>, node: Node) -> Access {
        let mut nest = Nest { axes, ..Nest::default() };
        let value = nest.cell.push(node);
        let access = nest.store(value, &mut self.out.buffers);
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

    fn reduction(&mut self, result: ValueId, reduction: &ListReduction, args: &[ValueId]) {
        let (depth, places) = (self.open.axes.len(), reduction.summand.lists());
        let (kept, summed) = self.program.ty(args[0]).lists.split_at(reduction.kept);
        let extents = [kept, places, summed].concat();
        if extents.contains(&Extent::Fixed(0)) {
            let ty = self.program.ty(result);
            let zeros = Op::Constant(Number::of(0.0, ty.dtype), ty.shape.clone());
            let access =
                self.store_separately(Vec::new(), self.make(result, NodeKind::Op(zeros, Vec::new())));
            return self.sources[result] = Some(Source::At(access));
        }
        self.close();
        let mut nest = Nest { axes: self.open.axes.clone(), ..Nest::default() };
        nest.axes.extend(extents.into_iter().map(|extent| self.axis(extent)));
        let reduction = ListReduction { kept: depth + reduction.kept, ..reduction.clone() };
        let past_places = |axis| Affine::axis(if axis < reduction.kept { axis } else { axis + places.len() });
        let reads = args.iter().map(|&arg| {
            nest.cell.push(self.make(
                arg,
                NodeKind::Read(self.with_levels_as_axes(self.source(arg)).substitute(&past_places)),
            ))
        });
        let sum = NodeKind::ListReduction(reduction.clone(), reads.collect());
        let value = nest.cell.push(self.make(result, sum));
        let buffer = nest.store(value, &mut self.out.buffers).buffer;
        self.out.nests.push(nest);
        self.sources[result] = Some(self.whole(buffer, Affine::identity(depth)));
    }

    /// A temporary with room for a tensor or list at each point of the open nest.
    fn temporary_per_point(&mut self, value: ValueId, unnamed: &str) -> BufferId {
        let value = &self.program.values[value];
        let ty = value.ty.with_lists([self.open.extents(), value.ty.lists.clone()].concat());
        self.buffer(value.label.name.as_deref().unwrap_or(unnamed), ty, BufferKind::Temporary)
    }

    /// A source with its list levels as axes after those of the open nest.
    fn with_levels_as_axes(&self, source: &Source) -> Source {
        let depth = self.open.axes.len();
        source.substitute(&|axis| Affine::axis(axis.checked_sub(LEVEL).map_or(axis, |level| depth + level)))
    }

    /// Copies a tensor or list to such a temporary.
    fn fill(&mut self, buffer: BufferId, source: &Source) {
        let (lists, mut axes) = (self.out.buffers[buffer].ty.lists.clone(), self.open.axes.clone());
        axes.extend(lists[axes.len()..].iter().map(|&extent| self.axis(extent)));
        self.copy(
            axes,
            self.with_levels_as_axes(source),
            Access { buffer, index: Affine::identity(lists.len()) },
        );
    }

    fn copy(&mut self, axes: Vec<Axis>, source: Source, target: Access) {
        if axes.iter().all(|axis| axis.extent != Extent::Fixed(0)) {
            let mut nest = Nest { axes, ..Nest::default() };
            let Type { shape, dtype, .. } = self.out.buffers[target.buffer].ty.clone();
            let value =
                nest.cell.push(Node { kind: NodeKind::Read(source), shape, dtype, label: Label::default() });
            nest.writes.push(Write { value, target, only_at: Vec::new() });
            self.out.nests.push(nest);
        }
    }
}
