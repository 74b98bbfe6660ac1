//! Gives each value a slot, and lists the tasks that fill it.
//!
//! | Module | Emits |
//! |---|---|
//! | `memory` | reads and writes. A value is used where it lies, and computed where it is to be stored. |
//! | `rows` | instructions on small values, which take all the points of a strip together |
//! | `matmuls` | sums of matmuls |
//! | `taps` | long sums of rows, and reads that are only listed |
//! | `tensors`, `evaluate` | views, and loop nests over the large values of one point |

mod evaluate;
mod matmuls;
mod memory;
mod rows;
mod taps;
mod tensors;

use std::collections::{HashMap, HashSet};

use wavefold_ir::nests::{Cell, NodeId, NodeKind, Write};
use wavefold_ir::{Arena, Op};

use super::code::{Action, Instruction, Operand, Routine, SlotId, Task};
use super::expression::{Expression, Function, Strided};
use super::flush::Flushing;
use super::fusion::Form;
use super::nest::{self, Pending};
use super::phases::Phase;
use super::slots::{SlotSpec, is_large};
use crate::compiler::address::AddressMap;
use crate::compiler::loops::Loops;
use crate::compiler::storage::Storage;
use crate::kernels::Formula;
use crate::subnormals::Underflow;

/// Code whose slots have no memory yet.
#[derive(Default)]
pub(super) struct Draft {
    pub routines: [Routine; 3],
    pub collected: Vec<(AddressMap, SlotId)>,
    pub slots: Arena<SlotId, SlotSpec>,
    pub underflow: Underflow,
}

struct Emitter<'a> {
    loops: &'a Loops<'a>,
    cell: &'a Cell,
    storage: &'a Storage<'a>,
    phases: &'a Arena<NodeId, Phase>,
    uses: Arena<NodeId, usize>,
    draft: Draft,
    /// For each phase.
    pending: [Vec<Pending>; 3],
    /// Each value that has been reached is in one of these, or in both.
    operands: HashMap<NodeId, Operand>,
    expressions: HashMap<NodeId, Expression>,
    /// Copies of values, from each of whose rows whole vectors can be read.
    roomy: HashMap<NodeId, Operand>,
    /// Copies of views, by the view, the phase, and whether the points of a tile share it.
    dense: HashMap<(Strided, Phase, bool), SlotId>,
    listable: HashSet<NodeId>,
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
    let writes =
        loops.nest.writes.iter().filter(|write| loops.folds.iter().all(|fold| fold.next != write.value));
    let (flushed, exact): (Vec<_>, Vec<_>) = writes.partition(|write| flushing.values.contains(&write.value));
    let mut emitter = Emitter {
        loops,
        cell: &loops.nest.cell,
        storage,
        phases,
        uses: loops.nest.use_counts(),
        draft: Draft { underflow: flushing.underflow, ..Draft::default() },
        pending: Default::default(),
        operands: HashMap::new(),
        expressions: HashMap::new(),
        roomy: HashMap::new(),
        dense: HashMap::new(),
        listable: HashSet::new(),
        writes: forms.map(|_| Vec::new()),
    };
    exact.into_iter().for_each(|write| emitter.writes[write.value].push(write));
    emitter.find_listable(forms);
    forms.iter().for_each(|(id, form)| emitter.value(id, form));
    // Only what is stored is flushed: the step itself has used the exact values.
    for &id in &flushing.values {
        emitter.operand(id);
        emitter.writes[id].extend(flushed.iter().filter(|write| write.value == id));
        emitter.value(id, &Form::Formula(Formula::Flush, vec![id]));
    }
    for write in std::mem::take(&mut emitter.writes).values().flatten() {
        emitter.store(write);
    }
    loops.folds.iter().for_each(|fold| emitter.fold(fold));

    let Emitter { mut draft, pending, .. } = emitter;
    for (routine, pending) in draft.routines.iter_mut().zip(pending) {
        routine.tasks = nest::tasks(pending, &draft.slots, storage.vectors);
    }
    draft
}

impl Emitter<'_> {
    fn value(&mut self, id: NodeId, form: &Form) {
        let (node, args) = (&self.cell[id], self.cell[id].args());
        let expression = match (form, &node.kind) {
            (Form::Absorbed, _) => return,
            (Form::MatMuls(terms, addend), _) => {
                return self.in_rows(id, |this| this.sum(id, terms, *addend));
            }
            (&Form::Taps { op, first, ref terms }, _) => {
                return self.in_rows(id, |this| this.taps(id, op, first, terms));
            }
            (Form::Dots, _) => return self.in_rows(id, |this| this.dots(id)),
            (Form::Contraction, _) => self.contraction(id),
            (&Form::Formula(formula, ref args), _) if is_large(node) => {
                self.apply(id, Function::Formula(formula), args)
            }
            (&Form::Formula(formula, ref args), _) => {
                return self.in_rows(id, |this| this.formula(id, formula, args));
            }
            (&Form::Reduce(how, ref factors), _) if is_large(&self.cell[args[0]]) => {
                self.reduce_rows(id, how, factors)
            }
            (&Form::Reduce(how, ref factors), _) => {
                return self.in_rows(id, |this| this.reduce(id, how, factors));
            }
            (_, NodeKind::Op(Op::Rearrange(_) | Op::Slice { .. }, _)) if node.shape.elements() > 0 => {
                self.rearranged(id)
            }
            (_, &NodeKind::Op(Op::Constant(number, _), _)) if node.shape.elements() > 0 => {
                self.constant(id, number)
            }
            _ => match self.typed_function(id) {
                Some(function) => self.apply(id, function, args),
                None => return self.in_rows(id, |this| this.plain(id)),
            },
        };
        self.define(id, expression);
    }

    fn in_rows(&mut self, id: NodeId, emit: impl FnOnce(&mut Self) -> Operand) {
        let operand = emit(self);
        self.expressions.remove(&id);
        self.operands.insert(id, operand);
    }

    /// What a slot for this value in scratch needs.
    fn spec(&self, id: NodeId) -> SlotSpec {
        let is_shared = self.phases[id] == Phase::Once || self.loops.is_shared(id);
        SlotSpec::new(&self.cell[id], self.phases[id], is_shared, self.storage.vectors)
    }

    fn slot(&mut self, spec: SlotSpec) -> Operand {
        Operand {
            slot: self.draft.slots.push(spec),
            column: 0,
            width: spec.width,
            rows: spec.rows,
            row: spec.row,
        }
    }

    fn task(&mut self, phase: Phase, task: Task) {
        self.pending[phase as usize].push(Pending::Task(task));
    }

    fn instruction(&mut self, phase: Phase, action: Action, out: Operand) -> Operand {
        self.task(phase, Task::Fused { instructions: vec![Instruction { action, out }], strip: 1 });
        out
    }

    fn whole_vectors(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.storage.vectors.lanes)
    }

    /// Whether whole vectors may be read from each row, or be stored there in order.
    fn has_room(&self, operand: Operand) -> bool {
        let end =
            operand.column + operand.rows.saturating_sub(1) * operand.row + self.whole_vectors(operand.width);
        self.draft.slots[operand.slot].room.is_none_or(|room| end <= room)
    }
}
