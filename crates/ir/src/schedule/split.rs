//! Where a schedule's forward pass ends, and what it leaves for its backward pass.

use std::collections::BTreeSet;

use super::{Schedule, Stage};
use crate::nests::split::{read, written};
use crate::nests::{BufferId, Nest};

impl Schedule {
    /// How many of a call's stages are the forward pass, if its program is split and the passes can run apart.
    pub fn forward_stages(&self) -> Option<usize> {
        self.nests.split?;
        let sides = self.nests.sides();
        let has_any =
            |stage: &Stage, nests: &BTreeSet<_>| stage.members().iter().any(|it| nests.contains(&it.nest));
        let count =
            self.run.iter().rposition(|stage| has_any(stage, &sides.forward)).map_or(0, |last| last + 1);
        self.run[..count].iter().all(|stage| !has_any(stage, &sides.backward)).then_some(count)
    }

    /// The buffers that those stages fill for the others.
    pub fn saved_buffers(&self) -> BTreeSet<BufferId> {
        let (forward, backward) = self.run.split_at(self.forward_stages().unwrap_or(0));
        let buffers = |stages: &[Stage], of: fn(&Nest) -> Vec<BufferId>| -> BTreeSet<_> {
            stages.iter().flat_map(Stage::members).flat_map(|it| of(&self.nests.nests[it.nest])).collect()
        };
        &buffers(forward, written) & &buffers(backward, read)
    }
}
