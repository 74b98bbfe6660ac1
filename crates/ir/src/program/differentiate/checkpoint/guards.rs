//! Takes the guards of the last stretch back to the stretches before it.
//!
//! A `select` that discards a sequence after its last step is only in the last stretch. The chunks would get a gradient
//! of 0 from there, and multiply it by whatever that sequence holds, such as NaN. So the guards that wait outside a loop
//! of the last stretch are saved, and wait outside that loop's earlier copies too.

use std::collections::{BTreeMap, HashMap};

use crate::program::differentiate::Backward;
use crate::program::{Loop, ValueId};

/// A loop of the program before it was cut, known by the first value that leaves it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Origin(ValueId);

impl Origin {
    pub fn of(looped: &Loop) -> Option<Self> {
        leaving(looped).next().map(Self)
    }
}

fn leaving(looped: &Loop) -> impl Iterator<Item = ValueId> {
    looped.results.iter().map(|result| result.list).chain(looped.carries.iter().map(|carry| carry.last))
}

/// Which loops are copies of one, and the guards that they share. Empty without checkpoints.
#[derive(Default)]
pub(in crate::program::differentiate) struct SharedGuards {
    /// The loops of the last stretch, each by the first value that leaves it.
    last_copies: HashMap<ValueId, Origin>,
    /// Those of the other stretches.
    earlier_copies: HashMap<ValueId, Origin>,
    /// The innermost lists of initial states, each with the scan that starts from it.
    initial_states: HashMap<ValueId, Origin>,
    guards: HashMap<Origin, Vec<ValueId>>,
    /// Each of those guards, with a level for each loop that it has left.
    pub saved: BTreeMap<ValueId, ValueId>,
}

impl SharedGuards {
    pub(super) fn note_copy(&mut self, old: &Loop, new: &Loop, is_last: bool) {
        let copies = if is_last { &mut self.last_copies } else { &mut self.earlier_copies };
        copies.extend(leaving(new).next().zip(Origin::of(old)));
    }

    pub(super) fn note_initial_states(&mut self, list: ValueId, scan: Origin) {
        self.initial_states.insert(list, scan);
    }

    /// Follows a chunk's loops to the names under which they run again.
    pub(super) fn note_renaming(&mut self, names: &HashMap<ValueId, ValueId>) {
        let renamed =
            self.earlier_copies.iter().filter_map(|(old, &origin)| Some((*names.get(old)?, origin)));
        self.earlier_copies.extend(Vec::from_iter(renamed));
    }
}

impl Backward {
    /// Saves the guards of a loop in the last stretch, or adds the saved ones to those of an earlier copy.
    pub(in crate::program::differentiate) fn share_guards(
        &mut self,
        forward: &Loop,
        guards: &mut Vec<ValueId>,
    ) {
        let Some(key) = leaving(forward).next() else { return };
        if let Some(&origin) = self.shared.last_copies.get(&key) {
            self.shared.guards.insert(origin, guards.clone());
            guards.iter().for_each(|&guard| _ = self.shared.saved.entry(guard).or_insert(guard));
        } else if let Some(&origin) = self.shared.earlier_copies.get(&key) {
            let mut saved = self.saved_guards(origin);
            saved.retain(|guard| !guards.contains(guard));
            guards.extend(saved);
        }
    }

    /// The guards of the scan that starts from the elements of this list, if one does.
    pub(in crate::program::differentiate) fn guards_of_initial_states(
        &mut self,
        list: ValueId,
    ) -> Vec<ValueId> {
        let scan = self.shared.initial_states.get(&list).copied();
        scan.map(|scan| self.saved_guards(scan)).unwrap_or_default()
    }

    /// As the open adjoint loops read them. Every copy of a loop lies within loops of the same extents.
    fn saved_guards(&mut self, origin: Origin) -> Vec<ValueId> {
        let guards = self.shared.guards.get(&origin).cloned().unwrap_or_default();
        let read = |guard| {
            let lists = self.shared.saved[&guard];
            let levels = self.out.ty(lists).lists.len();
            let loops = self.adjoint_loops[..levels].iter_mut();
            loops.fold(lists, |list, adjoint| adjoint.element_of(&mut self.out, list))
        };
        guards.into_iter().map(read).collect()
    }
}
