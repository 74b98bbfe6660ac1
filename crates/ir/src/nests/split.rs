//! Tells the nests of a forward pass from those of its backward pass, in a program that is [split](Split).

use std::collections::BTreeSet;

use super::{BufferId, BufferKind, Nest, NestId, Nests, Node, Source};
use crate::Id;
#[cfg(doc)]
use crate::program::Split;

/// A nest that is in neither set may run with either pass. One that is in both keeps the passes from running apart.
#[derive(Clone, Debug, Default)]
pub struct Sides {
    /// Those that the forward pass needs, for its outputs or to check its inputs.
    pub forward: BTreeSet<NestId>,
    /// Those that need the backward pass's inputs, or write its outputs.
    pub backward: BTreeSet<NestId>,
}

impl Sides {
    /// Whether two nests belong to different passes.
    pub fn separate(&self, a: NestId, b: NestId) -> bool {
        let is_across = |a, b| self.forward.contains(a) && self.backward.contains(b);
        is_across(&a, &b) || is_across(&b, &a)
    }
}

impl Nests {
    /// Both are empty unless the program is split.
    pub fn sides(&self) -> Sides {
        let Some(split) = self.split else { return Sides::default() };
        let is_late = |buffer: BufferId| match self.buffers[buffer].kind {
            BufferKind::Input(input) => input.index() >= split.inputs,
            BufferKind::Output(output) => output.index() >= split.outputs,
            _ => false,
        };
        let touches_late = |_, nest: &Nest| read(nest).into_iter().chain(written(nest)).any(is_late);
        let backward = self.closure(touches_late, written, read);
        let is_result = |it| matches!(self.buffers[it].kind, BufferKind::Output(_)) && !is_late(it);
        let is_needed = |id, nest: &Nest| {
            written(nest).into_iter().any(is_result)
                || !backward.contains(&id) && nest.cell.values().any(Node::can_fail)
        };
        Sides { forward: self.closure(is_needed, read, written), backward }
    }

    /// The nests that `starts` accepts, and all that take a buffer which one of those gives.
    fn closure(
        &self,
        starts: impl Fn(NestId, &Nest) -> bool,
        gives: fn(&Nest) -> Vec<BufferId>,
        takes: fn(&Nest) -> Vec<BufferId>,
    ) -> BTreeSet<NestId> {
        let mut takers = self.buffers.map(|_| Vec::new());
        for (id, nest) in self.nests.iter() {
            takes(nest).into_iter().for_each(|buffer| takers[buffer].push(id));
        }
        let first = self.nests.iter().filter(|&(id, nest)| starts(id, nest));
        let (mut pending, mut found) = (Vec::from_iter(first.map(|(id, _)| id)), BTreeSet::new());
        while let Some(id) = pending.pop() {
            if found.insert(id) {
                gives(&self.nests[id]).into_iter().for_each(|buffer| pending.append(&mut takers[buffer]));
            }
        }
        found
    }
}

pub(crate) fn read(nest: &Nest) -> Vec<BufferId> {
    let sources = nest.cell.values().filter_map(Node::memory);
    sources.flat_map(Source::accesses).map(|access| access.buffer).collect()
}

pub(crate) fn written(nest: &Nest) -> Vec<BufferId> {
    nest.writes.iter().map(|write| write.target.buffer).collect()
}
