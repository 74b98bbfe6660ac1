//! A fused loop nest as the executor takes it. Its kernels take the two innermost loops, as rows and columns.

use wavefold_ir::Layout;

use super::code::{Fill, SlotId};
use crate::kernels::RowKernel;

/// The numbers of each value in a strip. A few such fit in the first cache, beside what streams through it.
pub(super) const STRIP_ELEMENTS: usize = 2048;

pub(crate) struct Strips {
    /// The outermost first. There are at least two.
    pub loops: Vec<Loop>,
    /// The results of reductions, which start from a number.
    pub fills: Vec<Fill>,
    pub instructions: Vec<StridedInstruction>,
}

#[derive(Clone, Copy)]
pub(crate) struct Loop {
    pub length: usize,
    /// How much of it one strip takes.
    pub step: usize,
}

pub(crate) struct StridedInstruction {
    pub run: RowKernel,
    pub args: Vec<StridedOperand>,
    pub out: StridedOperand,
    pub is_elementwise: bool,
}

#[derive(Clone)]
pub(crate) struct StridedOperand {
    pub slot: SlotId,
    pub start: usize,
    /// One for each loop. The last is 0 or 1.
    pub strides: Vec<usize>,
    /// Whether its slot holds only the current strip.
    pub is_local: bool,
}

impl Strips {
    /// Whether no strip of these loops would end within a row.
    pub(super) fn takes_whole_rows(loops: &Layout) -> bool {
        loops.shape().width() <= STRIP_ELEMENTS
    }

    /// Sizes its strips, and has the slots that `is_local` accepts hold only one. Returns the numbers in a strip.
    pub(super) fn cut(&mut self, is_local: impl Fn(SlotId) -> bool) -> usize {
        let [.., rows, columns] = &mut self.loops[..] else { unreachable!("it has two loops") };
        (rows.step, columns.step) = (rows.length, columns.length);
        if self.instructions.len() > 1 {
            columns.step = columns.length.min(STRIP_ELEMENTS);
            rows.step = rows.length.min(STRIP_ELEMENTS / columns.step);
        }
        let operands = self.instructions.iter_mut().flat_map(|it| it.args.iter_mut().chain([&mut it.out]));
        for operand in operands.filter(|operand| is_local(operand.slot)) {
            let rows = operand.strides.len() - 2;
            (operand.is_local, operand.strides[rows]) = (true, columns.step);
        }
        rows.step * columns.step
    }
}

impl StridedInstruction {
    pub(super) fn slots(&self) -> impl Iterator<Item = SlotId> {
        self.args.iter().chain([&self.out]).map(|operand| operand.slot)
    }
}
