//! When each slot holds something that is still needed. Time counts the instructions and other tasks of all routines.

use std::ops::Range;

use wavefold_ir::Arena;

use super::code::{SlotId, Task};
use super::emit::Draft;

const FOREVER: Range<usize> = 0..usize::MAX;

pub(super) struct Life {
    pub times: Range<usize>,
    /// Whether only one task uses it.
    pub is_local: bool,
}

/// The uses of a slot so far.
struct Uses {
    routine: usize,
    /// The times of the instructions, and those of their whole tasks.
    exact: Range<usize>,
    tasks: Range<usize>,
    is_local: bool,
    /// Whether a later strip needs what the first one left.
    outlasts_strip: bool,
}

pub(super) fn lives(draft: &Draft) -> Arena<SlotId, Life> {
    let (mut all, mut time) = (draft.slots.map(|_| None::<Uses>), 0);
    for (routine, task) in
        draft.routines.iter().enumerate().flat_map(|(at, it)| it.tasks.iter().map(move |task| (at, task)))
    {
        let length = match task {
            Task::Fused { instructions, .. } => instructions.len(),
            Task::Strips(strips) => strips.instructions.len(),
            _ => 1,
        };
        let whole = time..time + length;
        let mut note = |slot: SlotId, time: usize, is_in_every_strip: bool| {
            let first = Uses {
                routine,
                exact: time..time,
                tasks: whole.clone(),
                is_local: true,
                outlasts_strip: false,
            };
            let uses = all[slot].get_or_insert(first);
            uses.is_local &= uses.tasks == whole;
            uses.outlasts_strip |= is_in_every_strip && draft.slots[slot].is_shared;
            uses.exact.end = time + 1;
            // Steps repeat, and so go on needing what an earlier routine left.
            uses.tasks.end = if uses.routine == routine { whole.end } else { FOREVER.end };
        };
        if let Task::Fused { instructions, .. } = task {
            for (time, instruction) in whole.clone().zip(instructions) {
                let is_in_every_strip = !draft.slots[instruction.out.slot].is_shared;
                for operand in instruction.action.args().iter().chain([&instruction.out]) {
                    note(operand.slot, time, is_in_every_strip);
                }
            }
        } else if let Task::Strips(strips) = task {
            for (time, instruction) in whole.clone().zip(&strips.instructions) {
                instruction.slots().for_each(|slot| note(slot, time, false));
            }
        } else {
            task.slots().into_iter().for_each(|slot| note(slot, time, false));
        }
        time = whole.end;
    }
    let mut lives = all.map(|uses| match uses {
        Some(uses) if uses.is_local && !uses.outlasts_strip => {
            Life { times: uses.exact.clone(), is_local: true }
        }
        Some(uses) => Life { times: uses.tasks.clone(), is_local: uses.is_local },
        None => Life { times: FOREVER, is_local: false },
    });
    // These are filled before any task runs.
    let bound = draft.routines.iter().flat_map(|routine| &routine.bindings).map(|&(slot, _)| slot);
    for slot in bound.chain(draft.collected.iter().map(|&(_, slot)| slot)) {
        lives[slot] = Life { times: FOREVER, is_local: false };
    }
    lives
}
