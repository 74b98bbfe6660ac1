//! Which head a block has, and where that head's steps lie.

use wavefold_ir::{DType, Decay, Feedback};

use super::scan::{SPAN, SQUARE, Scan};
use crate::cuda::{Expr, exprs, wf};
use crate::emit::{KernelBuilder, split_index};
use crate::matrix::rows::OCTET;

/// One block's head.
pub(super) struct Frame<'a> {
    pub scan: &'a Scan,
    /// Its index in time is 0.
    pub point: Vec<Expr>,
    pub head: Expr,
    /// Among those of all rows.
    pub own_head: Expr,
    /// The block's number among those of its head.
    pub part: Expr,
    /// Sub-steps count as steps.
    pub steps: Expr,
}

impl<'a> Frame<'a> {
    /// For a kernel in which each head has `parts` blocks. Its launches pass the indices of the loops around it first.
    pub fn new(
        code: &mut KernelBuilder,
        scan: &'a Scan,
        parts: impl FnOnce(&mut KernelBuilder) -> Expr,
    ) -> Self {
        let (nest, step) = (&scan.nest, &scan.step);
        let mut point = vec![Expr::Int(0); nest.axes.len()];
        scan.member.bound.iter().for_each(|&axis| point[axis] = code.integer("iteration"));
        let (block, parts) = (Expr::from("blockIdx.x"), parts(code));
        let part = code.typed("int", "part", &block % &parts);
        let own_head = code.index("own head", block / parts);
        let head = code.typed("int", "head", &own_head % step.heads);
        let row = code.index("batch row", &own_head / step.heads);
        split_index(code, nest, &Vec::from_iter(scan.member.free_axes()), row, &mut point);
        let steps = code.extent(nest.axes[scan.time()].extent) * step.sub_steps;
        Self { scan, point, head, own_head, part, steps: code.index("steps", steps) }
    }

    /// Names the step's form for the prelude.
    pub fn form(&self, code: &mut KernelBuilder) -> Expr {
        let step = &self.scan.step;
        let element = wf(if self.scan.element == DType::Bf16 { "Bf16" } else { "F16" });
        let held_decay = if self.scan.has_narrow_decays { element.clone() } else { "float".into() };
        let decay = wf("Decay").scoped(match step.decay {
            Decay::None => "NONE",
            Decay::PerHead => "PER_HEAD",
            Decay::PerKey => "PER_KEY",
        });
        let feedback = wf("Feedback").scoped(match step.feedback {
            Feedback::None => "NONE",
            Feedback::Delta => "DELTA",
            Feedback::LowRank => "LOW_RANK",
        });
        let facts = exprs![
            element,
            held_decay,
            decay,
            step.is_logarithm,
            feedback,
            step.has_strength,
            step.reads_first,
            step.has_resets
        ];
        code.alias("Form", wf("MatrixForm").of(facts))
    }

    /// The head's number among those that the forward pass has saved something for.
    pub fn saved_head(&self, code: &mut KernelBuilder) -> Expr {
        let Some(states) = &self.scan.states else { return 0.into() };
        let mut rows = code.context.schedule.coordinates(states);
        rows.pop();
        let head = code.position(rows, &self.point) * self.scan.step.heads + &self.head;
        code.index("saved head", head)
    }

    /// The words of one state in a checkpoint's format.
    pub fn checkpoint_size(&self) -> usize {
        self.scan.padded_keys() * self.scan.padded_values() / OCTET
    }

    /// The nest's point for a step.
    pub fn point_at(&self, step: &Expr) -> Vec<Expr> {
        let mut point = self.point.clone();
        point[self.scan.time()] = step / self.scan.step.sub_steps;
        point
    }

    /// Which of an operand's rows the head has in a step.
    pub fn row_at(&self, step: &Expr) -> Expr {
        step % self.scan.step.sub_steps * self.scan.step.heads + &self.head
    }

    /// The spans that a head has in this call.
    pub fn spans(&self, code: &mut KernelBuilder) -> Expr {
        code.typed("int", "spans", (&self.steps + (SPAN - 1)) / SPAN)
    }

    pub fn chunks(&self, code: &mut KernelBuilder) -> Expr {
        code.typed("int", "chunks", (&self.steps + (SQUARE - 1)) / SQUARE)
    }
}
