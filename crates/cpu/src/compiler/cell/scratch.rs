//! Sizes the strips, and gives a place in scratch to each slot that does not lie in a buffer. Slots that are not alive
//! together share their place, so a long cell needs no more memory than a short one.

use std::collections::{BTreeSet, HashMap};

use wavefold_ir::Arena;

use super::code::{Binding, Code, Routine, SlotId, SlotLayout, Task};
use super::emit::Draft;
use super::liveness::{Life, lives};
use super::phases::Phase;
use super::slots::SlotSpec;
use crate::kernels::Vectors;

/// A run of instructions takes so few points at a time that its own values have about this many words, and stay in
/// the first cache.
const STRIP_WORDS: usize = 4096;
/// With fewer points than this, or fewer words in a value, finding the operands would cost more than the second cache does.
const SHORTEST_STRIP: usize = 4;
const FEWEST_WORDS: usize = 512;

pub(super) fn allocate(draft: Draft, vectors: Vectors, points: usize, steps: usize) -> Code {
    let lives = lives(&draft);
    let Draft { mut routines, collected, slots: specs, underflow } = draft;
    let points_in = |phase: Phase| [1, points * steps, points][phase as usize];
    let is_local = |slot: SlotId| lives[slot].is_local && specs[slot].room.is_none();
    // The words of a strip, for each slot that holds only one.
    let mut strips = specs.map(|_| None);
    for (routine, phase) in routines.iter_mut().zip([Phase::Once, Phase::Ahead, Phase::Step]) {
        for task in &mut routine.tasks {
            let local = BTreeSet::from_iter(task.results().into_iter().filter(|&slot| is_local(slot)));
            match task {
                Task::Fused { strip, .. } => {
                    let widest = local.iter().map(|&slot| specs[slot].words()).fold(1, usize::max);
                    let cached = STRIP_WORDS / most_alive(&local, &specs, &lives).max(1);
                    *strip = cached.max(SHORTEST_STRIP).max(FEWEST_WORDS / widest).min(points_in(phase));
                    let held = |slot: SlotId| if specs[slot].is_shared { 1 } else { *strip };
                    local
                        .into_iter()
                        .for_each(|slot| strips[slot] = Some(specs[slot].words().saturating_mul(held(slot))));
                }
                Task::Strips(nest) => {
                    let words = nest.cut(|slot| local.contains(&slot));
                    local.into_iter().for_each(|slot| strips[slot] = Some(words));
                }
                _ => {}
            }
        }
    }

    let lengths = specs.iter().map(|(id, spec)| {
        let all = spec.words().saturating_mul(if spec.is_shared { 1 } else { points_in(spec.phase) });
        // A vector may start at the last number.
        let words = strips[id].unwrap_or(all).saturating_add(vectors.lanes);
        words.checked_next_multiple_of(vectors.lanes).unwrap_or(usize::MAX)
    });
    let (starts, scratch_length) = place(&specs, &lengths.collect(), &lives);
    let slots = Arena::from_iter(specs.iter().map(|(id, spec)| SlotLayout {
        start: starts[id],
        point: if spec.is_shared { 0 } else { spec.words() as isize },
        words: spec.dense().words(),
        is_shared: spec.is_shared,
        is_listed: spec.is_listed,
        is_local: strips[id].is_some(),
    }));

    routines.iter_mut().for_each(|routine| bind_blocks(routine, &specs, &slots));
    Code { routines, once_axes: Vec::new(), collected, slots, scratch_length, underflow }
}

/// The most words that these slots hold at once, for one point.
fn most_alive(
    slots: &BTreeSet<SlotId>,
    specs: &Arena<SlotId, SlotSpec>,
    lives: &Arena<SlotId, Life>,
) -> usize {
    let (mut alive, mut most) = (0_usize, 0);
    for Event { slot, begins, .. } in events(slots.iter().copied(), lives) {
        let words = specs[slot].words();
        alive = if begins { alive.saturating_add(words) } else { alive.saturating_sub(words) };
        most = most.max(alive);
    }
    most
}

/// Where each slot in scratch starts, and the words that all of them take.
fn place(
    specs: &Arena<SlotId, SlotSpec>,
    lengths: &Arena<SlotId, usize>,
    lives: &Arena<SlotId, Life>,
) -> (Arena<SlotId, Option<usize>>, usize) {
    let (mut starts, mut end) = (specs.map(|_| None), 0_usize);
    let mut free = HashMap::<_, Vec<usize>>::new();
    for Event { slot, begins, .. } in events(specs.ids().filter(|&slot| specs[slot].is_in_scratch), lives) {
        // Left in the padding of a row of f32, an integer would be a slow subnormal.
        let free = free.entry((lengths[slot], specs[slot].is_f32)).or_default();
        if begins {
            let fresh = || {
                let start = end;
                end = end.saturating_add(lengths[slot]);
                start
            };
            starts[slot] = Some(free.pop().unwrap_or_else(fresh));
        } else {
            free.extend(starts[slot]);
        }
    }
    (starts, end)
}

/// The beginning or the end of a life. At one time, the ends come first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    time: usize,
    begins: bool,
    slot: SlotId,
}

fn events(slots: impl Iterator<Item = SlotId>, lives: &Arena<SlotId, Life>) -> Vec<Event> {
    let mut events = Vec::from_iter(slots.flat_map(|slot| {
        let times = &lives[slot].times;
        [Event { time: times.start, begins: true, slot }, Event { time: times.end, begins: false, slot }]
    }));
    events.sort_unstable();
    events
}

/// Has each slot that holds a whole block of steps move from step to step.
fn bind_blocks(routine: &mut Routine, specs: &Arena<SlotId, SlotSpec>, slots: &Arena<SlotId, SlotLayout>) {
    let used: BTreeSet<_> = routine.tasks.iter().flat_map(Task::slots).collect();
    let ahead = used.into_iter().filter(|&slot| specs[slot].phase == Phase::Ahead && !slots[slot].is_local);
    routine.bindings.extend(ahead.map(|slot| (slot, Binding::Block)));
}
