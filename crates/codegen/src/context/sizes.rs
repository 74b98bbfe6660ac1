//! The sizes at which plans are compared.

use std::collections::BTreeSet;

use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Extent, Sizes};

/// The length that plans are tuned for. They never see the real one, so that it cannot cause a recompilation.
const TYPICAL_LENGTH: usize = 64;
/// A schedule with alternatives has two plans instead: one for calls that cannot fill a chunk, and one for all others.
pub(crate) const FEWEST_STEPS: usize = 16;
const SHORT_LENGTH: usize = 4;
const LONG_LENGTH: usize = 1024;
/// The rows that a plan is tuned for if it must be the same for any.
const TYPICAL_ROWS: usize = 16;

/// The product of some extents; saturates instead of overflowing.
pub(crate) fn points<'e>(extents: impl IntoIterator<Item = &'e Extent>, sizes: &Sizes) -> usize {
    extents.into_iter().map(|extent| extent.get(sizes)).fold(1, usize::saturating_mul)
}

/// The sizes that a plan depends on: these, but with every length of a recurrence a typical one.
pub fn typical_sizes(schedule: &Schedule, sizes: &Sizes) -> Sizes {
    let length = match schedule.alternatives[..] {
        [] => TYPICAL_LENGTH,
        _ if is_long_call(schedule, sizes) => LONG_LENGTH,
        _ => SHORT_LENGTH,
    };
    with_lengths(schedule, sizes, length)
}

/// Sizes that owe nothing to a call.
pub(super) fn for_any_call(schedule: &Schedule) -> Sizes {
    with_lengths(schedule, &schedule.nests.sizes.map(|_| TYPICAL_ROWS), TYPICAL_LENGTH)
}

/// Whether a schedule has alternatives, and a call has enough steps for them.
pub(crate) fn is_long_call(schedule: &Schedule, sizes: &Sizes) -> bool {
    let nests = schedule.alternatives.iter().flat_map(|it| it.nests.nests.values());
    let mut times = nests.filter(|nest| nest.matrix_step().is_some()).filter_map(|nest| nest.axes.last());
    times.any(|time| time.extent.get(sizes) >= FEWEST_STEPS)
}

/// The sizes, with this length for every recurrence. A batch that is only summed over, as for a loss, keeps its size.
pub(super) fn with_lengths(schedule: &Schedule, sizes: &Sizes, length: usize) -> Sizes {
    let (mut typical, formulas) = (sizes.clone(), &schedule.nests.formulas);
    // Each size of each nest, with whether that steps through it, and whether it is a recurrence with matmuls.
    let mut uses = BTreeSet::new();
    for member in schedule.run.iter().flat_map(Stage::members) {
        let nest = &schedule.nests.nests[member.nest];
        let is_heavy = member.sweep.is_some() && nest.matmuls().next().is_some();
        for (axis, about) in nest.axes.iter().enumerate() {
            let Extent::Named(size) = about.extent else { continue };
            let is_stepped = member.normal[axis] != 0 || member.bound.contains(&axis);
            uses.extend(formulas.origins(size).into_iter().map(|origin| (origin, is_stepped, is_heavy)));
        }
    }
    for &(size, is_stepped, is_heavy) in &uses {
        if is_stepped && (is_heavy || !uses.contains(&(size, false, true))) {
            typical[size] = length;
        }
    }
    formulas.apply(&mut typical);
    typical.map(|&size| size.max(1))
}
