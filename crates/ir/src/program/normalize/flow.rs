//! How the values of a loop's body stand to its carries.

use std::collections::{HashMap, HashSet};

use crate::program::{Loop, ValueId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It needs no carry.
    Input,
    /// It lies between two carries.
    Core,
    /// It needs a carry, and no carry needs it.
    Output,
}

pub(super) struct Flow {
    follows_carry: HashSet<ValueId>,
    leads_to_carry: HashSet<ValueId>,
}

impl Flow {
    pub fn new(looped: &Loop) -> Self {
        let follows_carry = followers(looped, looped.carries.iter().map(|carry| carry.current));
        let faces = looped.carries.iter().flat_map(|carry| [carry.current, carry.next]);
        let mut leads_to_carry = HashSet::from_iter(faces);
        for statement in looped.body.iter().rev() {
            if statement.results().iter().any(|value| leads_to_carry.contains(value)) {
                leads_to_carry.extend(statement.uses());
            }
        }
        Self { follows_carry, leads_to_carry }
    }

    pub fn role(&self, value: ValueId) -> Role {
        match (self.follows_carry.contains(&value), self.leads_to_carry(value)) {
            (false, _) => Role::Input,
            (true, true) => Role::Core,
            (true, false) => Role::Output,
        }
    }

    pub fn leads_to_carry(&self, value: ValueId) -> bool {
        self.leads_to_carry.contains(&value)
    }
}

/// Some values, and all that a loop's body computes from them.
pub(super) fn followers(looped: &Loop, starts: impl IntoIterator<Item = ValueId>) -> HashSet<ValueId> {
    let mut found = HashSet::from_iter(starts);
    for statement in &looped.body {
        if statement.uses().iter().any(|value| found.contains(value)) {
            found.extend(statement.results());
        }
    }
    found
}

/// How often each value is named in a loop's body, or leaves it.
pub(super) fn use_counts(looped: &Loop) -> HashMap<ValueId, usize> {
    let mut counts = HashMap::new();
    for value in looped.body.iter().flat_map(|statement| statement.uses()).chain(looped.leaving()) {
        *counts.entry(value).or_default() += 1;
    }
    counts
}

/// Some values, and all that the edges lead to from them.
pub(super) fn reachable(
    edges: &HashMap<ValueId, Vec<ValueId>>,
    starts: impl IntoIterator<Item = ValueId>,
) -> HashSet<ValueId> {
    let (mut found, mut pending) = (HashSet::new(), Vec::from_iter(starts));
    while let Some(value) = pending.pop() {
        if found.insert(value) {
            pending.extend(edges.get(&value).into_iter().flatten());
        }
    }
    found
}
