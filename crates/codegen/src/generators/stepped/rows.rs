//! The tasks in which a warp or a block works on a whole row.

use wavefold_ir::{Op, Reduction};

use super::variant::THREADS;
use super::writer::Writer;
use crate::cell::lanes::{self, Store, Values};
use crate::cuda::{Expr, exprs, number_type, wf};
use crate::emit::KernelBuilder;

impl Writer<'_> {
    /// The warp computes the row's terms as it goes.
    pub(super) fn reduce_row(&self, code: &mut KernelBuilder, how: Reduction, rows: &Expr) {
        let (output, how, lane) =
            (&self.task.outputs[0], lanes::reduction(how), Expr::from("threadIdx.x") % 32);
        let dtype = self.cuts.nest.cell[output.lane.node].dtype;
        let nothing = how.scoped("nothing").of(exprs![number_type(dtype)]).call(Vec::new());
        let total = code.variable("total", lanes::filled(dtype, nothing));
        code.repeat("int".into(), "unit", [lane.clone(), self.task.width.into(), 32.into()], |code, unit| {
            let term = self.leaves(code, rows, &unit, Values::new(self.cuts.nest)).compute(code, output.lane);
            code.assign(&total, wf("include").of(exprs![&how]).call(exprs![&total, true, term]));
        });
        let value = code.constant("reduced", wf("across_warp").of(exprs![how, 1]).call(exprs![total]));
        let address = self.target(code, &output.target);
        Store { address, condition: true.into(), column: 0.into(), in_row: lane.equals(0), value }
            .write(code, rows);
    }

    /// A running sum, a scatter or a sort, by teams of this many threads. The block is this `part` of its cell's.
    pub(super) fn mix_row(&self, code: &mut KernelBuilder, team: usize, part: Expr) {
        let (cell, id) = (&self.cuts.nest.cell, self.task.outputs[0].lane.node);
        let row = code.index("own row", part * (THREADS / team) + Expr::from("threadIdx.x") / team);
        code.return_if(row.at_least(&self.count));
        let (width, terms) = (self.task.width, cell[cell[id].args()[0]].shape.width());
        let function = match cell[id].op() {
            Some(&Op::RunningSum { is_reversed }) => wf("running_sum").of(exprs![width, is_reversed]),
            Some(&Op::Scatter { how, .. }) => wf("scatter").of(exprs![lanes::reduction(how), width, terms]),
            Some(Op::ArgSort) => wf("argsort").of(exprs![width, team]),
            other => unreachable!("{other:?} does not mix a row"),
        };
        let addresses =
            [&id].into_iter().chain(cell[id].args()).map(|&node| self.row_of(code, node).of_row());
        let args = [row].into_iter().chain(addresses).collect();
        code.run(function.call(args));
    }
}
