//! Lets temporaries lodge in the memory of outputs and of each other, while that holds nothing which is needed.

use std::cmp::Reverse;
use std::ops::Range;

use wavefold_ir::Arena;
use wavefold_ir::nests::{BufferId, BufferKind};

use crate::memory::LINE;
use crate::order::Freedom;
use crate::storage::Storage;

/// A temporary that has no memory of its own.
pub(crate) struct Lodger {
    pub buffer: BufferId,
    pub host: BufferId,
    pub start: usize,
}

/// Part of a host's memory, for some of the shifts.
struct Stay {
    numbers: Range<usize>,
    shifts: Range<usize>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// `stages` come in order, each with the shift in which it runs.
pub(crate) fn lodge<'a>(
    stages: impl Iterator<Item = (usize, &'a Freedom<'a>)>,
    storage: &Storage,
) -> Vec<Lodger> {
    let buffers = &storage.schedule.nests.buffers;
    let is_output = |buffer: BufferId| matches!(buffers[buffer].kind, BufferKind::Output(_));
    let mut lives: Arena<BufferId, Option<Range<usize>>> = buffers.map(|_| None);
    for (shift, loops) in
        stages.flat_map(|(shift, stage)| stage.members.iter().map(move |loops| (shift, loops)))
    {
        for buffer in loops.nest.writes.iter().map(|write| storage.host(write.target.buffer)) {
            lives[buffer].get_or_insert(shift..shift).end =
                if is_output(buffer) { usize::MAX } else { shift + 1 };
        }
        for access in loops.reads() {
            lives[access.buffer].iter_mut().for_each(|life| life.end = shift + 1);
        }
    }

    // Rings are small, and need their alignment.
    let whole = lives.iter().filter(|(buffer, _)| storage.schedule.rings[*buffer].is_none());
    let mut waiting: Vec<_> = whole.filter_map(|(buffer, life)| Some((buffer, life.clone()?))).collect();
    waiting
        .sort_by_key(|(buffer, life)| Reverse((is_output(*buffer), storage.elements(*buffer), life.start)));
    let (mut hosts, mut lodgers) = (Vec::<(BufferId, Vec<Stay>)>::new(), Vec::new());
    for (buffer, shifts) in waiting {
        let length = storage.elements(buffer);
        let vacancy = hosts.iter_mut().filter(|_| !is_output(buffer)).find_map(|(host, stays)| {
            let taken =
                || stays.iter().filter(|stay| overlap(&stay.shifts, &shifts)).map(|stay| &stay.numbers);
            let ends =
                taken().flat_map(|numbers| [numbers.end.checked_next_multiple_of(LINE), Some(numbers.end)]);
            let numbers =
                [0].into_iter().chain(ends.flatten()).map(|start| start..start.saturating_add(length)).find(
                    |numbers| {
                        numbers.end <= stays[0].numbers.end && !taken().any(|other| overlap(other, numbers))
                    },
                )?;
            Some((*host, stays, numbers))
        });
        match vacancy {
            Some((host, stays, numbers)) => {
                lodgers.push(Lodger { buffer, host, start: numbers.start });
                stays.push(Stay { numbers, shifts });
            }
            None => hosts.push((buffer, vec![Stay { numbers: 0..length, shifts }])),
        }
    }
    lodgers
}
