//! Decides which wavefronts are better taken apart into linear scans and parallel work.

use wavefold_ir::nests::{BufferId, LinearScan};
use wavefold_ir::schedule::{Schedule, Stage};

use crate::fused::Fusion;
use crate::plan::{Draft, Ways, with_lengths};

/// Longer than plans are tuned for: chunks lose a few launches on a short scan, but win without bound on a long one.
const JUDGED_LENGTH: usize = 512;
const LAUNCH_US: f64 = 2.0;
const STEP_US: f64 = 0.1;
const MEMORY_BYTES_PER_US_AND_SM: f64 = 20e3;
/// What passes between the stages is stored for every step. None of it may dwarf what the call stores whole.
const MOST_GROWTH: usize = 32;

/// The draft's schedule with those wavefronts replaced, and its scans. None if there are none.
pub(crate) fn separate(draft: &Draft) -> Option<(Schedule, Vec<LinearScan>)> {
    let mut long = draft.of(draft.schedule);
    long.sizes = with_lengths(draft.schedule, &draft.sizes, JUDGED_LENGTH);
    let draft = &long;
    let (mut best, mut scans) = (None, Vec::new());
    // Backwards, so that the stages still to come keep their positions.
    for (position, stage) in draft.schedule.run.iter().enumerate().rev() {
        let before = best.as_ref().unwrap_or(draft.schedule);
        let (Stage::Wavefront(wavefront), Some(after)) = (stage, before.separate(position)) else { continue };
        if Fusion::find(draft, wavefront).is_some() {
            continue;
        }
        let Some(traffic_us) = traffic_us(draft, before, &after.schedule) else { continue };
        let stages = &after.schedule.run[after.stages];
        let linear_us = traffic_us + estimate_us(&draft.of(&after.schedule), stages);
        if linear_us < Ways::of(draft, wavefront).best_us() {
            scans.extend(after.scans);
            best = Some(after.schedule);
        }
    }
    best.map(|schedule| (schedule, scans))
}

/// Like the other generators' estimates, it leaves out the inputs and outputs, which all of them must move.
fn estimate_us(draft: &Draft, stages: &[Stage]) -> f64 {
    let each = stages.iter().map(|stage| match stage {
        Stage::Loop { extent, body } => extent.get(&draft.sizes) as f64 * estimate_us(draft, body),
        Stage::Wavefront(parallel) if parallel.members[0].sweep.is_none() => {
            Ways::of(draft, parallel).best_us()
        }
        Stage::Wavefront(scan) => {
            // The three kernels each walk about the root of the length.
            let length = scan.steps(&draft.schedule.nests, &draft.sizes) as f64;
            (LAUNCH_US + STEP_US * length).min(3.0 * (LAUNCH_US + STEP_US * length.sqrt()))
        }
    });
    each.sum()
}

/// The time to write and read what no longer stays on chip, or None if that takes too much memory.
pub(crate) fn traffic_us(draft: &Draft, before: &Schedule, after: &Schedule) -> Option<f64> {
    let stored = |schedule: &Schedule, buffer: BufferId| {
        schedule.nests.buffers.get(buffer).map_or(0, |_| schedule.elements(buffer, &draft.sizes))
    };
    let of_the_call =
        draft.constant.iter().filter(|&(id, is_constant)| !is_constant && before.rings[id].is_none());
    let limit = of_the_call.map(|(buffer, _)| stored(before, buffer)).max()?.saturating_mul(MOST_GROWTH);
    let grown = after.nests.buffers.iter().filter(|&(id, _)| stored(after, id) > stored(before, id));
    let elements = grown
        .map(|(id, buffer)| (stored(after, id) <= limit).then(|| buffer.ty.elements(&draft.sizes) as f64));
    let bytes = elements.sum::<Option<f64>>()? * (2 * size_of::<f32>()) as f64;
    Some(bytes / MEMORY_BYTES_PER_US_AND_SM / draft.request.target.sm_count as f64)
}
