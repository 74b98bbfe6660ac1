//! Carries on fusing nests outside any recurrence, without analysing the whole model after each merge.
//!
//! An unrolled loop is thousands of such nests. The sweep takes pairs in the order of `next_pair`, and hands back to it at
//! the first pair that it cannot judge.

use std::collections::{BTreeMap, BTreeSet};

use super::{has_position, is_conditional, merge};
use crate::nests::{Graph, NestId, Nests};
use crate::{Affine, Arena};

/// What the sweep keeps up to date of a nest.
#[derive(Default)]
struct Links {
    /// For each producer, whether all that is read of it is read plainly, and at the same point.
    producers: BTreeMap<NestId, bool>,
    consumers: BTreeSet<NestId>,
    is_recurrent: bool,
    has_matmul: bool,
    has_position: bool,
    is_list_reduction: bool,
}

enum Verdict {
    Merge,
    Leave,
    Unknown,
}

/// Continues after `consumer` has been merged into `producer`.
pub(super) fn sweep(nests: &mut Nests, producer: NestId, consumer: NestId) {
    if !nests.chunks.is_empty() {
        return;
    }
    let mut links = links(nests);
    let mut pending = BTreeSet::from_iter(nests.nests.ids().filter(|&id| id > consumer || id == producer));
    pending.extend(&links[producer].consumers);
    while let Some(consumer) = pending.pop_first() {
        for producer in Vec::from_iter(links[consumer].producers.keys().rev().copied()) {
            match judge(nests, &links, producer, consumer) {
                Verdict::Leave => {}
                Verdict::Unknown => return,
                Verdict::Merge => {
                    pending.insert(producer);
                    pending.extend(&links[consumer].consumers);
                    merge(nests, producer, consumer);
                    contract(&mut links, producer, consumer);
                    break;
                }
            }
        }
    }
}

fn links(nests: &Nests) -> Arena<NestId, Links> {
    let mut links = nests.nests.map(|nest| Links {
        has_matmul: nest.matmuls().next().is_some(),
        has_position: has_position(nest),
        is_list_reduction: nest.list_reduction().is_some(),
        ..Links::default()
    });
    let dependences = nests.dependences();
    for cycle in Graph::new(nests.nests.ids(), &dependences).cycles().iter().filter(|cycle| cycle.len() > 1) {
        cycle.iter().for_each(|&nest| links[nest].is_recurrent = true);
    }
    for dependence in &dependences {
        let (producer, consumer) = (dependence.producer, dependence.consumer);
        if producer == consumer {
            links[producer].is_recurrent = true;
            continue;
        }
        let is_plain = dependence.point == Affine::identity(nests.nests[producer].axes.len())
            && !is_conditional(nests, dependence);
        *links[consumer].producers.entry(producer).or_insert(true) &= is_plain;
        links[producer].consumers.insert(consumer);
    }
    links
}

fn judge(nests: &Nests, links: &Arena<NestId, Links>, producer: NestId, consumer: NestId) -> Verdict {
    let sides = [&links[producer], &links[consumer]];
    if nests.nests[producer].extents() != nests.nests[consumer].extents()
        || links[producer].has_position
        || sides.iter().any(|side| side.is_list_reduction)
    {
        return Verdict::Leave;
    }
    if sides.iter().any(|side| side.is_recurrent) {
        let stays_large = sides.iter().any(|side| !side.is_recurrent && side.has_matmul);
        return if stays_large { Verdict::Leave } else { Verdict::Unknown };
    }
    let is_legal = links[consumer].producers[&producer] && !needs_indirectly(links, consumer, producer);
    if is_legal { Verdict::Merge } else { Verdict::Leave }
}

fn needs_indirectly(links: &Arena<NestId, Links>, consumer: NestId, producer: NestId) -> bool {
    let mut pending = Vec::from_iter(links[consumer].producers.keys().filter(|&&other| other != producer));
    let mut seen = BTreeSet::new();
    while let Some(&nest) = pending.pop() {
        if nest == producer {
            return true;
        }
        if seen.insert(nest) {
            pending.extend(links[nest].producers.keys());
        }
    }
    false
}

/// Gives `producer` the links of the `consumer` that it has absorbed.
fn contract(links: &mut Arena<NestId, Links>, producer: NestId, consumer: NestId) {
    let gone = std::mem::take(&mut links[consumer]);
    links[producer].has_matmul |= gone.has_matmul;
    links[producer].has_position |= gone.has_position;
    for (other, is_plain) in gone.producers {
        links[other].consumers.remove(&consumer);
        if other != producer {
            links[other].consumers.insert(producer);
            *links[producer].producers.entry(other).or_insert(true) &= is_plain;
        }
    }
    for other in gone.consumers {
        let is_plain = links[other].producers.remove(&consumer) == Some(true);
        *links[other].producers.entry(producer).or_insert(true) &= is_plain;
        links[producer].consumers.insert(other);
    }
}
