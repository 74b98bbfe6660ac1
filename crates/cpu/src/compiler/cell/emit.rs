//! Gives each value a slot, and lists the tasks that fill it. A value is used where it lies in memory, and computed
//! where it is to be stored, wherever the kernels' whole vectors allow.

use std::collections::HashMap;

use wavefold_ir::nests::{NodeId, NodeKind, Source, Write};
use wavefold_ir::{Arena, DType, Layout, Op};

use super::code::{
    Action, Binding, Factors, Instruction, Kernel, LONGEST_SUM, MatMuls, Operand, Routine, SlotId, Task,
};
use super::flush::Flushing;
use super::fusion::Form;
use super::phases::Phase;
use super::slots::SlotSpec;
use crate::compiler::address::{AddressMap, FixedAxes};
use crate::compiler::dependences::Loops;
use crate::compiler::storage::Storage;
use crate::kernels::scalar::Operation;
use crate::kernels::{Formula, Packing, RowKernel, StridedCopy};
use crate::subnormals::Underflow;

/// Code whose slots have no memory yet.
#[derive(Default)]
pub(super) struct Draft {
    pub routines: [Routine; 3],
    pub collected: Vec<(AddressMap, SlotId)>,
    pub slots: Arena<SlotId, SlotSpec>,
    pub underflow: Underflow,
}

/// Why a value is copied to scratch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Copied {
    /// So that whole vectors can be read from each row.
    WithRoom,
    /// So that the one number of each row fills a vector.
    Spread,
    /// So that its rows lie end to end.
    Dense,
}

struct Emitter<'a> {
    loops: &'a Loops<'a>,
    storage: &'a Storage<'a>,
    phases: &'a Arena<NodeId, Phase>,
    draft: Draft,
    operands: HashMap<NodeId, Operand>,
    copies: HashMap<(NodeId, Copied), Operand>,
    /// The writes of each value that still need a copy.
    writes: Arena<NodeId, Vec<&'a Write>>,
}

pub(super) fn emit(
    loops: &Loops,
    storage: &Storage,
    phases: &Arena<NodeId, Phase>,
    forms: &Arena<NodeId, Form>,
    flushing: &Flushing,
) -> Draft {
    let (flushed, exact): (Vec<_>, Vec<_>) =
        loops.nest.writes.iter().partition(|write| flushing.values.contains(&write.value));
    let draft = Draft { underflow: flushing.underflow, ..Draft::default() };
    let (operands, copies, writes) = (HashMap::new(), HashMap::new(), forms.map(|_| Vec::new()));
    let mut emitter = Emitter { loops, storage, phases, draft, operands, copies, writes };
    exact.into_iter().for_each(|write| emitter.writes[write.value].push(write));
    for (id, form) in forms.iter() {
        let operand = match form {
            Form::Absorbed => continue,
            Form::Plain => emitter.plain(id),
            Form::MatMuls(terms, addend) => emitter.sum(id, terms, *addend),
            Form::Formula(formula, args) => emitter.formula(id, *formula, args),
        };
        emitter.operands.insert(id, operand);
    }
    // Only what is stored is flushed: the step itself has used the exact values.
    flushed.into_iter().for_each(|write| emitter.writes[write.value].push(write));
    for &id in &flushing.values {
        let operand = emitter.formula(id, Formula::Flush, &[id]);
        emitter.operands.insert(id, operand);
    }
    for write in std::mem::take(&mut emitter.writes).values().flatten() {
        emitter.store(write);
    }
    emitter.draft
}

impl Emitter<'_> {
    /// What a slot for this value in scratch needs.
    fn spec(&self, id: NodeId) -> SlotSpec {
        let is_shared = self.phases[id] == Phase::Once || self.loops.is_shared(id);
        SlotSpec::new(&self.loops.nest.cell[id], self.phases[id], is_shared, self.storage.vectors)
    }

    fn slot(&mut self, spec: SlotSpec) -> Operand {
        Operand { slot: self.draft.slots.push(spec), column: 0, width: spec.width }
    }

    fn bind(&mut self, spec: SlotSpec, map: AddressMap, only_at: FixedAxes) -> Operand {
        let operand = self.slot(SlotSpec { room: Some(map.room()), ..spec.dense() });
        self.draft.routines[spec.phase as usize]
            .bindings
            .push((operand.slot, Binding::Memory(map.into(), only_at)));
        operand
    }

    fn task(&mut self, phase: Phase, task: Task) {
        self.draft.routines[phase as usize].tasks.push(task);
    }

    fn instruction(&mut self, phase: Phase, action: Action, out: Operand) -> Operand {
        let instruction = Instruction { action, out };
        match self.draft.routines[phase as usize].tasks.last_mut() {
            Some(Task::Fused { instructions, .. }) => instructions.push(instruction),
            _ => self.task(phase, Task::Fused { instructions: vec![instruction], strip: 1 }),
        }
        out
    }

    /// The slot for a value of which this many columns are written: one of its targets, or else scratch.
    fn result(&mut self, id: NodeId, spec: SlotSpec, columns: usize) -> Operand {
        let candidates = self.writes[id]
            .iter()
            .enumerate()
            .filter(|(_, write)| write.only_at.is_empty() && spec.phase == Phase::Step && !spec.is_shared);
        let maps = candidates.map(|(index, write)| {
            let is_in_ring = self.storage.schedule.rings[write.target.buffer].is_some();
            (is_in_ring, index, AddressMap::to(&write.target, self.loops, self.storage))
        });
        // A ring is aligned, and read again soon.
        let best = maps.filter(|(.., map)| map.is_strided() && columns <= map.room());
        match best.max_by_key(|&(is_in_ring, ..)| is_in_ring) {
            Some((_, index, map)) => {
                self.writes[id].remove(index);
                self.bind(spec, map, FixedAxes::new())
            }
            None => self.slot(spec),
        }
    }

    fn whole_vectors(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.storage.vectors.lanes)
    }

    /// Whether an argument is one number for a whole row of its user, or for several of its rows.
    fn repeats(&self, arg: NodeId, user: NodeId) -> bool {
        let (cell, [own, users]) = (&self.loops.nest.cell, [arg, user].map(|id| self.spec(id)));
        let spans_rows = own.rows == 1 && (users.rows > 1 || own.is_shared && !users.is_shared);
        cell[arg].shape.width() == 1 && (cell[user].shape.width() > 1 || spans_rows)
    }

    /// A value from each of whose rows a kernel can read whole vectors.
    fn readable(&mut self, id: NodeId) -> Operand {
        let operand = self.operands[&id];
        let end = operand.column + self.whole_vectors(operand.width);
        let has_room = self.draft.slots[operand.slot].room.is_none_or(|room| end <= room);
        if has_room { operand } else { self.copy(id, Copied::WithRoom) }
    }

    fn copy(&mut self, id: NodeId, why: Copied) -> Operand {
        if let Some(&copy) = self.copies.get(&(id, why)) {
            return copy;
        }
        let (operand, spec) = (self.operands[&id], self.spec(id));
        let (action, spec) = match why {
            Copied::WithRoom => (Action::Copy(operand), spec),
            Copied::Dense => (Action::Copy(operand), spec.dense()),
            Copied::Spread => {
                let spread = kernel(self.row_kernel(Formula::Spread), &[operand], &[false], 1);
                (Action::Kernel(spread), spec.padded(self.storage.vectors))
            }
        };
        let copy = self.slot(spec);
        self.copies.insert((id, why), copy);
        self.instruction(spec.phase, action, copy)
    }

    fn row_kernel(&self, formula: Formula) -> RowKernel {
        (self.storage.vectors.row_kernel)(formula).expect("fusion keeps to formulas with kernels")
    }

    fn formula(&mut self, id: NodeId, formula: Formula, args: &[NodeId]) -> Operand {
        let (spec, is_reduction) = (self.spec(id), matches!(formula, Formula::Reduce(_) | Formula::Dot));
        let width = if is_reduction { self.spec(args[0]).width } else { spec.width };
        let repeats = Vec::from_iter(args.iter().map(|&arg| !is_reduction && self.repeats(arg, id)));
        let operands = Vec::from_iter(args.iter().zip(&repeats).map(|(&arg, &repeats)| match repeats {
            true => self.copy(arg, Copied::Spread),
            false if is_reduction => self.operands[&arg],
            false => self.readable(arg),
        }));
        let joins_rows = !is_reduction && width < self.storage.vectors.lanes;
        let kernel = Kernel { joins_rows, ..kernel(self.row_kernel(formula), &operands, &repeats, width) };
        let out = self.result(id, spec, self.whole_vectors(spec.width));
        self.instruction(spec.phase, Action::Kernel(kernel), out)
    }

    fn sum(&mut self, id: NodeId, terms: &[NodeId], addend: Option<NodeId>) -> Operand {
        let (cell, storage, phases) = (&self.loops.nest.cell, self.storage, self.phases);
        let dimensions = |term: NodeId| {
            cell[cell[term].args()[1]].shape.as_matrix().expect("verified matmuls have a matrix")
        };
        let [blocks, _, n] = dimensions(terms[0]);
        let mut sum = addend.map(|addend| self.readable(addend));
        // What is computed ahead is the addend of the rest.
        for group in terms.chunk_by(|&a, &b| phases[a] == phases[b]) {
            let factors = group.iter().map(|&term| {
                let (left, matrix, [_, k, _]) =
                    (cell[term].args()[0], cell[term].args()[1], dimensions(term));
                let panel =
                    storage.holds_packed(&cell[matrix]).then(|| Packing::new(k, n, storage.vectors).panel);
                let right = if panel.is_some() { self.operands[&matrix] } else { self.readable(matrix) };
                Factors { left: self.operands[&left], right, k, panel }
            });
            let (factors, phase) = (factors.collect(), phases[group[0]]);
            let is_own = |&term: &NodeId| self.loops.rows > 1 && !self.spec(cell[term].args()[1]).is_shared;
            let has_own_matrices = group.iter().any(is_own);
            // Sums that are stored in several passes must not spill into other rows.
            let is_one_pass = blocks == 1 && dimensions(group[0])[1] <= LONGEST_SUM;
            let spec = if is_one_pass { self.spec(id) } else { self.spec(id).padded(storage.vectors) };
            let out = match group.last() == terms.last() {
                true => self.result(id, spec, blocks.saturating_sub(1) * n + self.whole_vectors(n)),
                false => self.slot(self.spec(group[0])),
            };
            self.task(
                phase,
                Task::MatMuls(MatMuls {
                    terms: factors,
                    addend: sum.replace(out),
                    blocks,
                    n,
                    has_own_matrices,
                    out,
                }),
            );
        }
        sum.expect("a sum has a term")
    }

    fn plain(&mut self, id: NodeId) -> Operand {
        let (node, spec, storage) = (&self.loops.nest.cell[id], self.spec(id), self.storage);
        let args: Vec<_> = node.args().iter().map(|arg| self.operands[arg]).collect();
        match &node.kind {
            NodeKind::Read(source) => self.read(spec, source),
            &NodeKind::Op(Op::Slice { start, .. }, _) => {
                Operand { column: args[0].column + start * node.dtype.words(), width: spec.width, ..args[0] }
            }
            &NodeKind::Op(Op::Check(fault), _) => {
                let fault = storage.schedule.nests.faults[fault].clone();
                self.task(spec.phase, Task::Check { value: args[0], fault });
                args[0]
            }
            NodeKind::Op(Op::Rearrange(layout), args) => self.rearrange(id, layout, args[0]),
            NodeKind::Op(op, _) => {
                let dtype = node.args().first().map_or(node.dtype, |&arg| self.loops.nest.cell[arg].dtype);
                let action = match self.typed_kernel(id, op, &args) {
                    Some(kernel) => Action::Kernel(kernel),
                    None => Action::Other(Operation { op: op.clone(), dtype }.into(), args),
                };
                let out = self.result(id, spec, spec.width);
                self.instruction(spec.phase, action, out)
            }
            NodeKind::ListReduction(..) => unreachable!("a reduction is no cell"),
            NodeKind::Position => {
                let out = self.slot(spec);
                self.task(spec.phase, Task::Position { out });
                out
            }
            NodeKind::Lookup(lookup) => {
                let (map, out) = (AddressMap::new(&lookup.source, self.loops, storage), self.slot(spec));
                let (length, fault) =
                    (lookup.length.get(storage.sizes), &storage.schedule.nests.faults[lookup.fault]);
                self.task(
                    spec.phase,
                    Task::Lookup { index: args[0], map, length, fault: fault.clone(), out },
                );
                out
            }
        }
    }

    fn typed_kernel(&self, id: NodeId, op: &Op, operands: &[Operand]) -> Option<Kernel> {
        let (cell, args) = (&self.loops.nest.cell, self.loops.nest.cell[id].args());
        let (dtype, joins_rows) = (cell[*args.last()?].dtype, op.is_elementwise());
        let width = cell[if joins_rows { id } else { args[0] }].shape.width();
        let run = (self.storage.vectors.typed_kernel)(op, dtype).filter(|_| width > 0)?;
        let repeats = Vec::from_iter(args.iter().map(|&arg| joins_rows && self.repeats(arg, id)));
        let dtype = if let &Op::Cast(to) = op { to } else { dtype };
        Some(Kernel { dtype, joins_rows, ..kernel(run, operands, &repeats, width) })
    }

    fn rearrange(&mut self, id: NodeId, layout: &Layout, arg: NodeId) -> Operand {
        let (node, spec, operand) = (&self.loops.nest.cell[arg], self.spec(id), self.operands[&arg]);
        if spec.rows == 0 || spec.width == 0 {
            return self.slot(spec);
        }
        let pitch = self.draft.slots[operand.slot].row / node.dtype.words();
        let rows = Layout { start: 0, dimensions: vec![(node.shape.rows(), pitch), (node.shape.width(), 1)] };
        let (layout, from) = match layout.after(&rows) {
            Some(composed) => (composed, operand),
            None => (layout.clone(), self.copy(arg, Copied::Dense)),
        };
        let out = self.result(id, spec, spec.width);
        let copy = StridedCopy::new(&layout, node.dtype, self.draft.slots[out.slot].row);
        self.instruction(spec.phase, Action::Rearrange(copy.into(), from), out)
    }

    fn read(&mut self, spec: SlotSpec, source: &Source) -> Operand {
        let map = AddressMap::new(source, self.loops, self.storage);
        if spec.phase != Phase::Ahead && map.is_strided() {
            return self.bind(spec, map, FixedAxes::new());
        }
        let out = self.slot(spec);
        match spec.phase {
            Phase::Ahead => self.draft.collected.push((map, out.slot)),
            phase => self.task(phase, Task::Gather { map, out }),
        }
        out
    }

    fn store(&mut self, write: &Write) {
        let (value, map) =
            (self.operands[&write.value], AddressMap::to(&write.target, self.loops, self.storage));
        let only_at: FixedAxes =
            write.only_at.iter().map(|(axis, at)| (*axis, at.at(&[], self.storage.sizes))).collect();
        if map.is_strided() && only_at.iter().all(|(axis, _)| Some(*axis) != self.loops.along) {
            let spec = SlotSpec { phase: Phase::Step, is_shared: false, ..self.spec(write.value) };
            let target = self.bind(spec, map, only_at);
            self.instruction(Phase::Step, Action::Copy(value), target);
        } else {
            self.task(Phase::Step, Task::Scatter { value, map, only_at });
        }
    }
}

/// A call on f32 that takes each row by itself.
fn kernel(run: RowKernel, args: &[Operand], repeats: &[bool], width: usize) -> Kernel {
    let taken = [0, 1, 2].map(|index| if index < args.len() { index } else { 0 });
    let (args, steps) = (taken.map(|index| args[index]), taken.map(|index| u8::from(!repeats[index])));
    Kernel { run, args, steps, width, dtype: DType::F32, joins_rows: false }
}
