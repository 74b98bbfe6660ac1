//! Gives each value a slot, and lists the tasks that fill it. A value is used where it lies in memory, and computed
//! where it is to be stored, wherever the kernels' whole vectors allow.

use std::collections::HashMap;

use wavefold_ir::nests::{NodeId, NodeKind, Source, Write};
use wavefold_ir::{Arena, Op};

use super::code::{Action, Binding, Factors, Instruction, MatMuls, Operand, Routine, SlotId, Task};
use super::flush::Flushing;
use super::fusion::Form;
use super::phases::Phase;
use crate::compiler::address::{AddressMap, FixedAxes};
use crate::compiler::dependences::Loops;
use crate::compiler::storage::Storage;
use crate::kernels::{Formula, Packing};
use crate::subnormals::Underflow;

/// Code whose slots have no memory yet.
#[derive(Default)]
pub(super) struct Draft {
    pub routines: [Routine; 3],
    pub collected: Vec<(AddressMap, SlotId)>,
    pub slots: Arena<SlotId, SlotSpec>,
    pub underflow: Underflow,
}

#[derive(Clone, Copy)]
pub(super) struct SlotSpec {
    pub rows: usize,
    pub width: usize,
    pub phase: Phase,
    pub is_shared: bool,
    /// For a slot in a buffer, the columns that may be touched. Scratch has as many as it takes.
    pub room: Option<usize>,
}

struct Emitter<'a> {
    loops: &'a Loops<'a>,
    storage: &'a Storage<'a>,
    phases: &'a Arena<NodeId, Phase>,
    draft: Draft,
    operands: HashMap<NodeId, Operand>,
    /// Copies that kernels can read: of a row with room to spare, or of a single number across a vector.
    padded: HashMap<NodeId, Operand>,
    /// The writes that still need a copy.
    writes: Vec<&'a Write>,
}

pub(super) fn emit(
    loops: &Loops,
    storage: &Storage,
    phases: &Arena<NodeId, Phase>,
    forms: &Arena<NodeId, Form>,
    flushing: &Flushing,
) -> Draft {
    let (flushed, writes): (Vec<_>, _) =
        loops.nest.writes.iter().partition(|write| flushing.values.contains(&write.value));
    let draft = Draft { underflow: flushing.underflow, ..Draft::default() };
    let (operands, padded) = (HashMap::new(), HashMap::new());
    let mut emitter = Emitter { loops, storage, phases, draft, operands, padded, writes };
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
    emitter.writes.extend(flushed);
    for &id in &flushing.values {
        let operand = emitter.formula(id, Formula::Flush, &[id]);
        emitter.operands.insert(id, operand);
    }
    for write in std::mem::take(&mut emitter.writes) {
        emitter.store(write);
    }
    emitter.draft
}

impl Emitter<'_> {
    /// What a slot for this value in scratch needs.
    fn spec(&self, id: NodeId) -> SlotSpec {
        let (shape, phase) = (&self.loops.nest.cell[id].shape, self.phases[id]);
        let is_shared = phase == Phase::Once || self.loops.is_shared(id);
        SlotSpec { rows: shape.rows(), width: shape.width(), phase, is_shared, room: None }
    }

    fn slot(&mut self, spec: SlotSpec) -> Operand {
        Operand { slot: self.draft.slots.push(spec), column: 0, width: spec.width }
    }

    fn bind(&mut self, spec: SlotSpec, map: AddressMap, only_at: FixedAxes) -> Operand {
        let operand = self.slot(SlotSpec { room: Some(map.room()), ..spec });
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
    fn result(&mut self, id: NodeId, columns: usize) -> Operand {
        let spec = self.spec(id);
        let candidates = self.writes.iter().enumerate().filter(|(_, write)| {
            write.value == id && write.only_at.is_empty() && spec.phase == Phase::Step && !spec.is_shared
        });
        let maps = candidates.map(|(index, write)| {
            let is_in_ring = self.storage.schedule.rings[write.target.buffer].is_some();
            (is_in_ring, index, AddressMap::to(&write.target, self.loops, self.storage))
        });
        // A ring is aligned, and read again soon.
        let best = maps.filter(|(.., map)| map.is_strided() && columns <= map.room());
        match best.max_by_key(|&(is_in_ring, ..)| is_in_ring) {
            Some((_, index, map)) => {
                self.writes.remove(index);
                self.bind(spec, map, FixedAxes::new())
            }
            None => self.slot(spec),
        }
    }

    fn whole_vectors(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.storage.vectors.lanes)
    }

    /// A value as a kernel can read it for a result of this width.
    fn readable(&mut self, id: NodeId, width: usize) -> Operand {
        let (operand, spec) = (self.operands[&id], self.spec(id));
        let end = operand.column + self.whole_vectors(operand.width);
        if operand.width == width && self.draft.slots[operand.slot].room.is_none_or(|room| end <= room) {
            return operand;
        }
        if !self.padded.contains_key(&id) {
            let action = if spec.width == 1 {
                self.kernel(Formula::Spread, &[operand], 1)
            } else {
                Action::Copy(operand)
            };
            let copy = self.slot(spec);
            self.instruction(spec.phase, action, copy);
            self.padded.insert(id, copy);
        }
        self.padded[&id]
    }

    fn kernel(&self, formula: Formula, args: &[Operand], width: usize) -> Action {
        let run = (self.storage.vectors.row_kernel)(formula).expect("fusion keeps to formulas with kernels");
        let args = [0, 1, 2].map(|index| *args.get(index).unwrap_or(&args[0]));
        Action::Kernel { run, args, steps: args.map(|arg| u8::from(arg.width == width)), width }
    }

    fn formula(&mut self, id: NodeId, formula: Formula, args: &[NodeId]) -> Operand {
        let (cell, is_reduction) =
            (&self.loops.nest.cell, matches!(formula, Formula::Reduce(_) | Formula::Dot));
        let width = cell[if is_reduction { args[0] } else { id }].shape.width();
        let args: Vec<_> = args
            .iter()
            .map(|arg| if is_reduction { self.operands[arg] } else { self.readable(*arg, width) })
            .collect();
        let out = self.result(id, self.whole_vectors(cell[id].shape.width()));
        self.instruction(self.phases[id], self.kernel(formula, &args, width), out)
    }

    fn sum(&mut self, id: NodeId, terms: &[NodeId], addend: Option<NodeId>) -> Operand {
        let (cell, storage, phases) = (&self.loops.nest.cell, self.storage, self.phases);
        let dimensions = |term: NodeId| {
            cell[cell[term].args()[1]].shape.as_matrix().expect("verified matmuls have a matrix")
        };
        let [blocks, _, n] = dimensions(terms[0]);
        let mut sum = addend.map(|addend| self.readable(addend, n));
        // What is computed ahead is the addend of the rest.
        for group in terms.chunk_by(|&a, &b| phases[a] == phases[b]) {
            let factors = group.iter().map(|&term| {
                let (left, matrix, [_, k, _]) =
                    (cell[term].args()[0], cell[term].args()[1], dimensions(term));
                let panel =
                    storage.holds_packed(&cell[matrix]).then(|| Packing::new(k, n, storage.vectors).panel);
                let right = if panel.is_some() { self.operands[&matrix] } else { self.readable(matrix, n) };
                Factors { left: self.operands[&left], right, k, panel }
            });
            let (factors, phase) = (factors.collect(), phases[group[0]]);
            let out = match group.last() == terms.last() {
                true => self.result(id, blocks.saturating_sub(1) * n + self.whole_vectors(n)),
                false => self.slot(self.spec(group[0])),
            };
            self.task(
                phase,
                Task::MatMuls(MatMuls { terms: factors, addend: sum.replace(out), blocks, n, out }),
            );
        }
        sum.expect("a sum has a term")
    }

    fn plain(&mut self, id: NodeId) -> Operand {
        let (node, spec, storage) = (&self.loops.nest.cell[id], self.spec(id), self.storage);
        let args: Vec<_> = node.args().iter().map(|arg| self.operands[arg]).collect();
        match &node.kind {
            NodeKind::Read(source) => self.read(spec, source),
            &NodeKind::Op(Op::Slice { start, width }, _) => {
                Operand { column: args[0].column + start, width, ..args[0] }
            }
            NodeKind::Op(op, _) => {
                let out = self.result(id, spec.width);
                self.instruction(spec.phase, Action::Other(op.clone(), args), out)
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
