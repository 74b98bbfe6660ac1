//! Buffer reuse: puts temporaries in the memory of outputs and of each other, while that holds nothing which is needed.

use std::cmp::Reverse;
use std::ops::Range;

use wavefold_ir::Arena;
use wavefold_ir::nests::{BufferId, BufferKind};

use super::dependences::Dependences;
use super::storage::Storage;
use crate::memory::LINE;

/// A temporary that has no memory of its own.
pub(crate) struct Alias {
    pub buffer: BufferId,
    pub host: BufferId,
    pub start: usize,
}

/// Part of a host's memory, for some time.
struct Allocation {
    numbers: Range<usize>,
    times: Range<usize>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// `stages` come in order, each with the time at which it runs.
pub(crate) fn reuse_buffers<'a>(
    stages: impl Iterator<Item = (usize, &'a Dependences<'a>)>,
    storage: &Storage,
) -> Vec<Alias> {
    let buffers = &storage.schedule.nests.buffers;
    let is_output = |buffer: BufferId| matches!(buffers[buffer].kind, BufferKind::Output(_));
    let mut lives: Arena<BufferId, Option<Range<usize>>> = buffers.map(|_| None);
    for (time, loops) in stages.flat_map(|(time, stage)| stage.members.iter().map(move |loops| (time, loops)))
    {
        for buffer in loops.nest.writes.iter().map(|write| storage.aliases.host(write.target.buffer)) {
            lives[buffer].get_or_insert(time..time).end =
                if is_output(buffer) { usize::MAX } else { time + 1 };
        }
        for access in loops.reads() {
            lives[access.buffer].iter_mut().for_each(|life| life.end = time + 1);
        }
    }

    // Rings are small, and need their alignment.
    let whole = lives.iter().filter(|(buffer, _)| storage.schedule.rings[*buffer].is_none());
    let mut waiting: Vec<_> = whole.filter_map(|(buffer, life)| Some((buffer, life.clone()?))).collect();
    waiting.sort_by_key(|(buffer, life)| Reverse((is_output(*buffer), storage.words(*buffer), life.start)));
    let (mut hosts, mut aliases) = (Vec::<(BufferId, Vec<Allocation>)>::new(), Vec::new());
    for (buffer, times) in waiting {
        let length = storage.words(buffer);
        let gap = hosts.iter_mut().filter(|_| !is_output(buffer)).find_map(|(host, allocations)| {
            let taken = || {
                allocations
                    .iter()
                    .filter(|allocation| overlap(&allocation.times, &times))
                    .map(|allocation| &allocation.numbers)
            };
            let ends =
                taken().flat_map(|numbers| [numbers.end.checked_next_multiple_of(LINE), Some(numbers.end)]);
            let numbers = [0]
                .into_iter()
                .chain(ends.flatten())
                .map(|start| start..start.saturating_add(length))
                .find(|numbers| {
                    numbers.end <= allocations[0].numbers.end && !taken().any(|other| overlap(other, numbers))
                })?;
            Some((*host, allocations, numbers))
        });
        match gap {
            Some((host, allocations, numbers)) => {
                aliases.push(Alias { buffer, host, start: numbers.start });
                allocations.push(Allocation { numbers, times });
            }
            None => hosts.push((buffer, vec![Allocation { numbers: 0..length, times }])),
        }
    }
    aliases
}
