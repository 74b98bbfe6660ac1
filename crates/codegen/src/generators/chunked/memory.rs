//! What a scan's kernels leave for each other.

use wavefold_ir::nests::Access;
use wavefold_ir::{DType, Feedback};

use super::layout::KeyRows;
use super::scan::{SPAN, Scan, Store};
use super::tiles::copied;
use crate::emit::PlanBuilder;
use crate::matrix::rows::Side;
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

/// The memory through which the kernels of a scan and of its adjoint pass values on. Each head has a part of each.
pub(super) struct Memory {
    /// Of all rows.
    pub heads: Formula,
    /// Sub-steps count as steps.
    pub steps: Formula,
    /// From the forward pass: a state for each span, and what each step fed back.
    pub checkpoints: Option<ScratchId>,
    pub feedback: Option<ScratchId>,
    /// For the keys kernel: the gradient of the state at the end of each segment, and that of each step's feedback.
    pub ends: Option<ScratchId>,
    pub feedback_gradients: Option<ScratchId>,
    /// With the delta rule those are the gradients of the values, so this store may have them already.
    pub value_gradients: Option<Access>,
    pub segments: usize,
}

impl Memory {
    pub fn new(plan: &mut PlanBuilder, scan: &Scan, key_rows: Option<&KeyRows>) -> Self {
        let (context, nest) = (plan.context, &scan.nest);
        let heads =
            Formula::product(scan.member.free_axes().map(|axis| nest.axes[axis].extent)) * scan.step.heads;
        let steps = Formula::product([nest.axes[scan.time()].extent]) * scan.step.sub_steps;
        let pointer = if scan.element == DType::Bf16 { "wf::Bf16*" } else { "wf::F16*" };
        let state_bytes = 2 * scan.padded_keys() * scan.padded_values();
        let (has_feedback, row_bytes) =
            (scan.step.feedback != Feedback::None, &steps * (2 * scan.step.values));
        let mut saved = |name, pointer, bytes: Formula| {
            let buffer = scan.states.as_ref()?.buffer;
            let (_, rows) = context.schedule.nests.buffers[buffer].ty.lists.split_last()?;
            let bytes = bytes * Formula::product(rows.iter().copied()) * scan.step.heads;
            Some(plan.in_place_of(buffer, Scratch::overwritten(name, pointer, bytes)))
        };
        let checkpoints = saved("checkpoints", "uint4*", steps.div_ceil(SPAN) * state_bytes);
        let feedback = has_feedback.then(|| saved("feedback", pointer, row_bytes.clone())).flatten();

        let segments = key_rows.map_or(0, |layout| layout.segments);
        let mut own = |name, pointer, bytes: Formula| {
            plan.scratch(Scratch::overwritten(name, pointer, bytes * heads.clone()))
        };
        let ends = key_rows.map(|_| own("segment ends", "uint4*", (segments * state_bytes).into()));
        let is_whole = |store: &&Store| store.side == Side::Values && store.write.only_at.is_empty();
        let mut copies =
            scan.stores.iter().filter(is_whole).filter(|store| copied(context, scan, store).is_some());
        let value_gradients = copies.next().filter(|_| scan.step.feedback == Feedback::Delta);
        let value_gradients = value_gradients.map(|store| store.write.target.clone());
        let is_stored_apart = key_rows.is_some() && has_feedback && value_gradients.is_none();
        let feedback_gradients = is_stored_apart.then(|| own("feedback gradients", pointer, row_bytes));
        Self { heads, steps, checkpoints, feedback, ends, feedback_gradients, value_gradients, segments }
    }
}
