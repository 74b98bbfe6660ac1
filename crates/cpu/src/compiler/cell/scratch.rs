//! Sizes the strips, and gives a place in scratch to each slot that does not lie in a buffer.

use std::collections::BTreeSet;

use wavefold_ir::Arena;

use super::code::{Binding, Code, SlotId, SlotLayout, Task};
use super::emit::Draft;
use super::phases::Phase;
use crate::kernels::Vectors;
use crate::memory::LINE;

/// A run of instructions takes so few points at a time that its own values have about this many numbers, and stay in
/// the first cache.
const STRIP_ELEMENTS: usize = 4096;
/// With fewer points, finding the operands would cost more than the second cache does.
const SHORTEST_STRIP: usize = 4;

pub(super) fn allocate(draft: Draft, vectors: Vectors, points: usize, steps: usize) -> Code {
    let Draft { mut routines, collected, slots: specs, underflow } = draft;
    let mut tasks_using = specs.map(|_| 0);
    for task in routines.iter().flat_map(|routine| &routine.tasks) {
        BTreeSet::from_iter(task.slots()).into_iter().for_each(|slot| tasks_using[slot] += 1);
    }
    // A vector may start at any column: that of a slice, or of the last block of a matmul.
    let row = |slot: SlotId| {
        let row = (specs[slot].width + vectors.lanes - 1).next_multiple_of(vectors.lanes);
        // Rows a large power of two apart would fight for the same sets of the cache.
        row + if row.is_multiple_of(16 * LINE) { LINE } else { 0 }
    };

    let mut strips = specs.map(|_| None);
    for (routine, points) in routines.iter_mut().zip([1, points * steps, points]) {
        for task in &mut routine.tasks {
            let Task::Fused { instructions, strip } = task else { continue };
            let results = instructions.iter().map(|instruction| instruction.out.slot);
            let local: Vec<_> =
                results.filter(|&slot| tasks_using[slot] == 1 && specs[slot].room.is_none()).collect();
            let elements = local.iter().map(|&slot| specs[slot].rows.saturating_mul(row(slot)));
            *strip =
                (STRIP_ELEMENTS / elements.fold(1, usize::saturating_add)).max(SHORTEST_STRIP).min(points);
            local.into_iter().for_each(|slot| strips[slot] = Some(*strip));
        }
    }

    let (mut slots, mut scratch_length) = (Arena::<SlotId, SlotLayout>::default(), 0_usize);
    for (id, spec) in specs.iter() {
        let (rows, width, is_shared, is_local) =
            (spec.rows, spec.width, spec.is_shared, strips[id].is_some());
        let mut layout = SlotLayout { start: None, point: 0, row: width, rows, width, is_shared, is_local };
        if spec.room.is_none() {
            layout.row = row(id);
            let tensor = rows.saturating_mul(layout.row);
            let held = strips[id].unwrap_or(if spec.phase == Phase::Ahead { points * steps } else { points });
            layout.point = if is_shared { 0 } else { tensor as isize };
            layout.start = Some(scratch_length);
            scratch_length =
                scratch_length.saturating_add(tensor.saturating_mul(if is_shared { 1 } else { held }));
        }
        slots.push(layout);
    }

    for routine in &mut routines {
        let used: BTreeSet<_> = routine.tasks.iter().flat_map(Task::slots).collect();
        let ahead =
            used.into_iter().filter(|&slot| specs[slot].phase == Phase::Ahead && !slots[slot].is_local);
        routine.bindings.extend(ahead.filter_map(|slot| Some((slot, Binding::Block(slots[slot].start?)))));
    }
    let collected =
        collected.into_iter().filter_map(|(map, slot)| Some((map, slots[slot].start?, slot))).collect();
    Code { routines, collected, slots, scratch_length, underflow }
}
