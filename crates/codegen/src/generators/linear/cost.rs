//! Roughly how long a linear scan takes.

use crate::hardware::costs::LAUNCH_US;
use crate::hardware::costs::linear::STEP_US;

/// Longer than plans are tuned for: chunks lose a few launches on a short scan, but win without bound on a long one.
pub(super) const JUDGED_LENGTH: usize = 512;

pub(super) fn estimate_us(length: usize) -> f64 {
    let length = length as f64;
    // The three kernels each walk about the root of the length.
    (LAUNCH_US + STEP_US * length).min(3.0 * (LAUNCH_US + STEP_US * length.sqrt()))
}
