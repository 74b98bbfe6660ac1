//! Sizes the strips, and gives memory to each slot that does not lie in a buffer.

use std::collections::BTreeSet;
use std::ptr::null_mut;

use wavefold_ir::Arena;

use super::emit::Draft;
use super::{Binding, Code, Phase, Slot, SlotId, Task};
use crate::Result;
use crate::kernels::Vectors;
use crate::memory::{Aligned, LINE, View};
use crate::route::Motion;

/// A run of instructions takes so few points at a time that its own values have about this many numbers, and stay in
/// the first cache.
const STRIP_ELEMENTS: usize = 4096;
/// With fewer points, finding the operands would cost more than the second cache does.
const SHORTEST_STRIP: usize = 4;

pub(super) fn allocate(draft: Draft, vectors: Vectors, points: usize, steps: usize) -> Result<Code> {
    let Draft { mut routines, collected, slots: needs, underflow } = draft;
    let mut tasks_using = needs.map(|_| 0);
    for task in routines.iter().flat_map(|routine| &routine.tasks) {
        BTreeSet::from_iter(task.slots()).into_iter().for_each(|slot| tasks_using[slot] += 1);
    }
    // A vector may start at any column: that of a slice, or of the last block of a product.
    let row = |slot: SlotId| {
        let row = (needs[slot].width + vectors.lanes - 1).next_multiple_of(vectors.lanes);
        // Rows a large power of two apart would fight for the same sets of the cache.
        row + if row.is_multiple_of(16 * LINE) { LINE } else { 0 }
    };

    let mut strips = needs.map(|_| None);
    for (routine, points) in routines.iter_mut().zip([1, points * steps, points]) {
        for task in &mut routine.tasks {
            let Task::Fused { instructions, strip } = task else { continue };
            let results = instructions.iter().map(|instruction| instruction.out.slot);
            let local: Vec<_> =
                results.filter(|&slot| tasks_using[slot] == 1 && needs[slot].room.is_none()).collect();
            let elements = local.iter().map(|&slot| needs[slot].rows.saturating_mul(row(slot)));
            *strip =
                (STRIP_ELEMENTS / elements.fold(1, usize::saturating_add)).max(SHORTEST_STRIP).min(points);
            local.into_iter().for_each(|slot| strips[slot] = Some(*strip));
        }
    }

    let (mut starts, mut total) = (needs.map(|_| None), 0_usize);
    let mut slots: Arena<SlotId, Slot> = Arena::default();
    for (id, need) in needs.iter() {
        let mut view =
            View { data: null_mut(), point: 0, row: need.width, rows: need.rows, width: need.width };
        if need.room.is_none() {
            view.row = row(id);
            let tensor = view.rows.saturating_mul(view.row);
            let held = strips[id].unwrap_or(if need.phase == Phase::Ahead { points * steps } else { points });
            view.point = if need.is_shared { 0 } else { tensor as isize };
            starts[id] = Some(total);
            total = total.saturating_add(tensor.saturating_mul(if need.is_shared { 1 } else { held }));
        }
        let (is_shared, is_local) = (need.is_shared, strips[id].is_some());
        slots.push(Slot { view, motion: Motion::by(0), is_shared, is_local, is_idle: false });
    }
    let mut scratch = Aligned::zeros(total)?;
    for (id, start) in starts.iter().filter_map(|(id, start)| Some((id, (*start)?))) {
        slots[id].view.data = scratch.address(start);
    }

    for routine in &mut routines {
        let used: BTreeSet<_> = routine.tasks.iter().flat_map(Task::slots).collect();
        let ahead =
            used.into_iter().filter(|&slot| needs[slot].phase == Phase::Ahead && !slots[slot].is_local);
        routine.bindings.extend(ahead.filter_map(|slot| Some((slot, Binding::Block(starts[slot]?)))));
    }
    let collected =
        collected.into_iter().filter_map(|(route, slot)| Some((route, starts[slot]?, slot))).collect();
    Ok(Code { routines, collected, slots, scratch, underflow })
}
