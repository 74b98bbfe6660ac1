//! Moves the norms of a step's small inputs and results out of a recurrence with a large state.
//!
//! A norm mixes a whole row, which the state's own columns may never do. Without it they can run apart.
//!
//! ```text
//! over t: S = f(S, v / norm(v)); y = g(S); out <- y / norm(y)   =>   for all t: n <- norm(v)
//!                                                                    over t: S = f(S, v / n); ys <- g(S)
//!                                                                    for all t: out <- ys / norm(ys)
//! ```

use std::collections::{BTreeSet, HashMap};

use super::hoist::move_out;
use super::{Graph, Nest, NestId, Nests, NodeId, Write};
use crate::scale::{LARGE_STATE, SMALL_PART};
use crate::{Arena, Op};

pub(super) fn peel(nests: &mut Nests) {
    let graph = Graph::new(nests.nests.ids(), &nests.dependences());
    for cycle in graph.cycles() {
        let [id] = cycle[..] else { continue };
        if let Some(facts) = Facts::new(&nests.nests[id]) {
            facts.peel(nests, id);
        }
    }
}

struct Facts {
    is_small: Arena<NodeId, bool>,
    follows_state: Arena<NodeId, bool>,
    /// What the next step needs.
    carried: BTreeSet<NodeId>,
}

impl Facts {
    /// None unless it is a plain recurrence with a large state.
    fn new(nest: &Nest) -> Option<Self> {
        let carries = nest.only_carries_along(nest.carries.first()?.axis, None)?;
        let states = carries.iter().map(|carry| &nest.cell[carry.read].shape);
        let largest =
            states.filter(|shape| shape.rows() >= SMALL_PART).map(|shape| shape.elements()).max()?;
        (largest >= LARGE_STATE).then_some(())?;
        let is_given =
            nest.reads_only(|buffer| nest.writes.iter().all(|write| write.target.buffer != buffer));
        Some(Self {
            is_small: nest.cell.map(|node| node.shape.elements() <= largest / SMALL_PART),
            follows_state: is_given.map(|is| !is),
            carried: nest.needed(carries.iter().map(|carry| carry.next), |_| true),
        })
    }

    fn peel(&self, nests: &mut Nests, id: NestId) {
        let nest = &nests.nests[id];
        let (mut before, mut after) = (Vec::new(), BTreeSet::new());
        for (value, node) in nest.cell.iter() {
            let (Some(Op::Reduce(_)), &[row]) = (node.op(), node.args()) else { continue };
            let sources = nest.needed([row], |value| self.is_small[value]);
            let followers = followers(nest, value);
            if !self.is_small[row] || !meets_its_row(nest, row, &sources, &followers) {
                continue;
            }
            if !self.follows_state[value] && sources.iter().all(|&it| self.is_small[it]) {
                before.push(value);
            } else if followers.iter().all(|it| self.is_small[*it] && !self.carried.contains(it)) {
                after.extend(followers);
            }
        }
        let varying = nest.varying_axes();
        for value in before {
            move_out(nests, id, value, &Vec::from_iter(varying[value].iter().copied()));
        }
        self.move_after(nests, id, &after);
    }

    /// Gives the writes of some values to a new nest. The recurrence stores the small values that it alone can compute.
    fn move_after(&self, nests: &mut Nests, id: NestId, values: &BTreeSet<NodeId>) {
        let nest = &mut nests.nests[id];
        let (leaving, staying): (Vec<_>, Vec<_>) =
            nest.writes.iter().cloned().partition(|write| values.contains(&write.value));
        let can_leave = |value: NodeId| {
            let args = nest.cell[value].args();
            !self.follows_state[value]
                || !args.is_empty()
                    && !self.carried.contains(&value)
                    && args.iter().all(|&arg| self.is_small[arg])
        };
        let roots = || leaving.iter().map(|write| write.value);
        let border = Vec::from_iter(nest.needed(roots(), can_leave).into_iter().filter(|&it| !can_leave(it)));
        if leaving.is_empty() || border.iter().any(|it| values.contains(it) || !self.is_small[*it]) {
            return;
        }
        nest.writes = staying;
        let stored =
            HashMap::from_iter(border.into_iter().map(|it| (it, nest.store(it, &mut nests.buffers))));
        let (cell, new_ids) = nest.excerpt(roots(), &stored);
        let writes = leaving.iter().map(|write| Write { value: new_ids[&write.value], ..write.clone() });
        let later = Nest::new(nest.axes.clone(), cell, writes.collect());
        nests.nests.push(later);
    }
}

/// A value and all that is computed from it.
fn followers(nest: &Nest, first: NodeId) -> BTreeSet<NodeId> {
    let mut found = BTreeSet::from([first]);
    for (value, node) in nest.cell.iter() {
        if node.args().iter().any(|arg| found.contains(arg)) {
            found.insert(value);
        }
    }
    found
}

/// Whether what follows from the reduction of a row is applied to that row again, or to one of its `sources`.
fn meets_its_row(nest: &Nest, row: NodeId, sources: &BTreeSet<NodeId>, followers: &BTreeSet<NodeId>) -> bool {
    let is_source = |mut value: NodeId| {
        while let (Some(Op::Rearrange(_)), false) = (nest.cell[value].op(), sources.contains(&value)) {
            value = nest.cell[value].args()[0];
        }
        sources.contains(&value) && nest.cell[value].shape.elements() == nest.cell[row].shape.elements()
    };
    let users = followers.iter().skip(1).map(|&user| &nest.cell[user]);
    users.flat_map(|user| user.args()).any(|&arg| !followers.contains(&arg) && is_source(arg))
}
