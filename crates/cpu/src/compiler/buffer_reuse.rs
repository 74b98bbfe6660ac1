//! Buffer reuse: puts temporaries in the memory of outputs and of each other, while that holds nothing which is needed.

use std::cmp::Reverse;
use std::ops::Range;

use wavefold_ir::Arena;
use wavefold_ir::nests::BufferId;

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
    words: Range<usize>,
    times: Range<usize>,
}

/// A buffer that has memory of its own.
struct Host {
    buffer: BufferId,
    own: Allocation,
    /// In the order of their starts.
    guests: Vec<Allocation>,
}

impl Host {
    /// The start of the first gap that is free for so long. It is on a cache line if that fits.
    fn gap(&self, length: usize, times: &Range<usize>) -> Option<usize> {
        if overlap(&self.own.times, times) {
            return None;
        }
        let taken = self.guests.iter().filter(|guest| overlap(&guest.times, times));
        let (end, mut free) = (self.own.words.end, 0_usize);
        for next in taken.map(|guest| guest.words.clone()).chain(std::iter::once(end..end)) {
            let mut starts = free.checked_next_multiple_of(LINE).into_iter().chain([free]);
            if let Some(start) = starts.find(|start| start.saturating_add(length) <= next.start) {
                return Some(start);
            }
            free = free.max(next.end);
        }
        None
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// `stages` come in order, each with the time at which it runs. A result must outlast them all.
pub(crate) fn reuse_buffers<'a>(
    stages: impl Iterator<Item = (usize, &'a Dependences<'a>)>,
    storage: &Storage,
    is_result: impl Fn(BufferId) -> bool,
) -> Vec<Alias> {
    let buffers = &storage.schedule.nests.buffers;
    let mut lives: Arena<BufferId, Option<Range<usize>>> = buffers.map(|_| None);
    for (time, loops) in stages.flat_map(|(time, stage)| stage.members.iter().map(move |loops| (time, loops)))
    {
        for buffer in loops.nest.writes.iter().map(|write| storage.aliases.host(write.target.buffer)) {
            lives[buffer].get_or_insert(time..time).end =
                if is_result(buffer) { usize::MAX } else { time + 1 };
        }
        for access in loops.reads() {
            lives[storage.schedule.viewed(access.buffer)]
                .iter_mut()
                .for_each(|life| life.end = life.end.max(time + 1));
        }
    }

    // Rings are small, and need their alignment.
    let whole = lives.iter().filter(|(buffer, _)| storage.schedule.rings[*buffer].is_none());
    let mut waiting: Vec<_> = whole.filter_map(|(buffer, life)| Some((buffer, life.clone()?))).collect();
    waiting.sort_by_cached_key(|(buffer, life)| {
        Reverse((is_result(*buffer), storage.words(*buffer), life.start))
    });
    let (mut hosts, mut aliases) = (Vec::<Host>::new(), Vec::new());
    for (buffer, times) in waiting {
        let length = storage.words(buffer);
        let candidates = if is_result(buffer) { &mut [] } else { &mut hosts[..] };
        match candidates.iter_mut().find_map(|host| Some((host.gap(length, &times)?, host))) {
            Some((start, host)) => {
                aliases.push(Alias { buffer, host: host.buffer, start });
                let position = host.guests.partition_point(|guest| guest.words.start <= start);
                host.guests.insert(position, Allocation { words: start..start + length, times });
            }
            None => {
                hosts.push(Host { buffer, own: Allocation { words: 0..length, times }, guests: Vec::new() })
            }
        }
    }
    aliases
}
