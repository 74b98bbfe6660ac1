//! Where the buffers that a forward pass saves lie, in the memory that its caller holds for the backward pass.

use std::collections::BTreeMap;

use wavefold_ir::Sizes;
use wavefold_ir::nests::BufferId;
use wavefold_ir::schedule::Schedule;

use super::adapt::Adapted;
use crate::memory::LINE;

#[derive(Default)]
pub(crate) struct SavedLayout {
    pub starts: BTreeMap<BufferId, usize>,
    pub words: usize,
}

impl SavedLayout {
    pub fn new(schedule: &Schedule, sizes: &Sizes) -> Self {
        let mut layout = Self::default();
        for buffer in schedule.saved_buffers() {
            layout.starts.insert(buffer, layout.words);
            let lines = schedule.words(buffer, sizes).div_ceil(LINE);
            layout.words = layout.words.saturating_add(lines.saturating_mul(LINE));
        }
        layout
    }
}

/// How much the forward pass of a schedule saves, if that is split.
pub fn saved_words(schedule: &Schedule, sizes: &Sizes) -> Option<usize> {
    schedule.nests.split?;
    let schedule = Adapted::new(schedule);
    schedule.forward_stages().map(|_| SavedLayout::new(&schedule, sizes).words)
}
