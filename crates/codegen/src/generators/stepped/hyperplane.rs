//! The points that a member has on one hyperplane: its active cells, each with all its rows.

use wavefold_ir::nests::{Nests, NodeId};
use wavefold_ir::schedule::Member;

use crate::cell::lanes;
use crate::emit::PlanBuilder;
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

/// The number of points that some of a member's axes span.
pub(super) fn spanned(nests: &Nests, member: &Member, axes: &[usize]) -> Formula {
    Formula::product(axes.iter().map(|&axis| nests.nests[member.nest].axes[axis].extent))
}

/// The hyperplane of a member's far corner.
pub(super) fn last_step(nests: &Nests, member: &Member) -> Formula {
    let axes = member.normal.iter().zip(&nests.nests[member.nest].axes).filter(|(slope, _)| **slope != 0);
    axes.fold(member.offset.into(), |step, (&slope, axis)| step + (Formula::from(axis.extent) - 1) * slope)
}

/// The first and the end of the cells that may have a point on a hyperplane; all that can, if the step is not known.
pub(super) fn active_cells(nests: &Nests, member: &Member, step: Option<Formula>) -> [Formula; 2] {
    let (_, cells) = member.rows_and_cells(nests);
    let all = spanned(nests, member, &cells);
    let Some(step) = step else { return [0.into(), all] };
    let active = match (member.sweep, &cells[..]) {
        (Some(sweep), &[axis]) if member.normal[axis] > 0 => {
            let (reach, slope) = (&step - member.offset, member.normal[axis]);
            let finished = (&reach + 1 - spanned(nests, member, &[sweep])).max(0).div_ceil(slope);
            [finished, all.min(reach / slope + 1)]
        }
        _ => [0.into(), all],
    };
    let is_outside = step.less(member.offset).or(step.greater(last_step(nests, member)));
    active.map(|cell| is_outside.select(0, cell))
}

/// Memory for one value at every point of a hyperplane, with this pointer to numbers of so many bytes.
pub(super) fn scratch(
    plan: &mut PlanBuilder,
    member: &Member,
    node: NodeId,
    suffix: &str,
    (pointer, bytes): (&'static str, usize),
) -> ScratchId {
    let nests = &plan.context.schedule.nests;
    let (nest, points) =
        (&nests.nests[member.nest], spanned(nests, member, &Vec::from_iter(member.free_axes())));
    let name = format!("{} {suffix}", lanes::name(plan.context, nest, node));
    plan.scratch(Scratch::workspace(name, pointer, points * nest.cell[node].shape.elements() * bytes))
}
