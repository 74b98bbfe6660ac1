//! The producer warps of the columns kernel. Each stores the results that its slot holds, and then loads and prepares
//! the slot's next chunk.

use wavefold_ir::{Feedback, MatrixOperand};

use super::frame::Frame;
use super::layout::{Columns, WARP};
use super::memory::Memory;
use super::scan::SQUARE;
use super::tiles::{Octet, Phase, Window, key_tile};
use super::turns::{Steps, Turns};
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;
use crate::matrix::rows::{OCTET, Side};

pub(super) struct Producers<'a> {
    pub frame: &'a Frame<'a>,
    pub memory: &'a Memory,
    pub layout: &'a Columns,
    pub turns: &'a Turns,
    /// Whether the block only finds what a piece does to any state.
    pub summarises: bool,
    pub chunk_type: &'a Expr,
    pub ring: &'a Expr,
    pub saved_head: &'a Expr,
    pub first_column: &'a Expr,
}

impl Producers<'_> {
    pub fn write(&self, code: &mut KernelBuilder) {
        let (Turns { begin, first_own, end, .. }, slots) = (self.turns, self.layout.slots);
        let range = [begin + self.ring.dot("slot"), end + slots, slots.into()];
        code.repeat("int".into(), "turn", range, |code, turn| {
            let chunk = code.constant("chunk", self.ring.dot("await_used").call(Vec::new()));
            code.when(Expr::from(!self.summarises).and(turn.at_least(first_own + slots)), |code| {
                let steps = self.turns.steps_at(code, self.frame, &(&turn - slots));
                let by = self.frame.scan.octet_loop();
                self.each_octet(code, by, Side::Values, &steps, |code, octet| {
                    self.store(code, &chunk, octet)
                });
            });
            code.when(turn.less(end), |code| {
                let steps = self.turns.steps_at(code, self.frame, &turn);
                self.load(code, &chunk, &steps);
            });
        });
    }

    fn each_octet(
        &self,
        code: &mut KernelBuilder,
        by: &'static str,
        side: Side,
        steps: &Steps,
        visit: impl Fn(&mut KernelBuilder, &Octet),
    ) {
        let scan = self.frame.scan;
        let (tile, width, first_column, is_padded) = match side {
            Side::Keys => ("KeyTile", scan.padded_keys(), 0.into(), scan.padded_keys() > scan.step.keys),
            _ => {
                let is_padded = self.summarises || scan.padded_values() > scan.step.values;
                ("ValueTile", self.layout.columns, self.first_column.clone(), is_padded)
            }
        };
        let window = Window {
            side,
            first_step: steps.first.clone(),
            end_step: steps.end.clone(),
            first_column,
            is_padded,
        };
        code.looped(by, "i", exprs![SQUARE * width / OCTET / WARP], |code, index| {
            let place = self.chunk_type.scoped(tile).scoped("octet").of(exprs![WARP]).call(vec![index]);
            let octet = self.frame.octet(code, place, &window);
            visit(code, &octet);
        });
    }

    fn store(&self, code: &mut KernelBuilder, chunk: &Expr, octet: &Octet) {
        let (frame, tile) = (self.frame, |number: usize| chunk.dot("value").call(exprs![number]));
        frame.empty(code, Side::Values, octet, &|_| tile(0));
        let (scratch, head, number) = match frame.scan.is_adjoint() {
            true => (
                self.memory.feedback_gradients,
                &frame.own_head,
                frame.scan.step.feedback == Feedback::LowRank,
            ),
            false => (self.memory.feedback, self.saved_head, true),
        };
        if let Some(scratch) = scratch {
            let address = frame.in_scratch(code, scratch, head, octet);
            let copy = tile(number.into()).dot("copy_octet").call(exprs![&octet.place, address]);
            code.when(octet.exists.clone(), |code| code.run(copy));
        }
    }

    fn load(&self, code: &mut KernelBuilder, chunk: &Expr, steps: &Steps) {
        let (frame, scan) = (self.frame, self.frame.scan);
        let mut keys = scan.along_keys();
        keys.retain(|&(operand, _)| operand != MatrixOperand::Query || scan.is_adjoint() || !self.summarises);
        let values = vec![(MatrixOperand::Value, scan.seed.unwrap_or(scan.operands[&MatrixOperand::Value]))];
        let fill = |code: &mut KernelBuilder, phase, by| {
            for (side, operands) in [(Side::Keys, &keys), (Side::Values, &values)] {
                if phase == Phase::Compute
                    && !operands.iter().any(|&(it, node)| scan.is_computed(code.context, it, node))
                {
                    continue;
                }
                code.when((phase == Phase::Compute).into(), |code| {
                    code.run(wf("await_own_fetches").call(Vec::new()))
                });
                self.each_octet(code, by, side, steps, |code, octet| {
                    for &operand in operands {
                        let tile = if side == Side::Keys {
                            key_tile(chunk, operand.0)
                        } else {
                            chunk.dot("value").call(exprs![0])
                        };
                        frame.fill(code, phase, &tile, operand, octet);
                    }
                });
            }
        };
        fill(code, Phase::Fetch, "WF_UNROLLED");
        let step = code.index("own step", &steps.first + wf("lane").call(Vec::new()) % SQUARE);
        let scalars = frame.scalars(code, &step, &step.less(&steps.end));
        fill(code, Phase::Compute, scan.octet_loop());
        code.run(chunk.dot("prepare").call(scalars));
        code.run(self.ring.dot("mark_ready").call(Vec::new()));
    }
}
