//! Keeps a decaying state from settling among the subnormals, over which many processors take a hundred times as long.
//!
//! Carries of f32 are flushed to zero and all else is honoured, so `log(p + 1e-45)` is finite. In general that takes an
//! instruction for each carry. But a cell such as an LSTM only gates and adds into its state, so no underflow in it can
//! grow into more than the flush of that state takes anyway. The processor then flushes the whole cell, which costs
//! nothing, and also spares the matmuls of a state that is nearly gone.

use std::collections::BTreeSet;

use wavefold_ir::nests::{Cell, Nest, NodeId};
use wavefold_ir::{Binary, DType, Op, Unary};

use crate::compiler::loops::Loops;
use crate::subnormals::{CAN_FLUSH, Underflow};

/// How one cell flushes its carries.
pub(super) struct Flushing {
    pub underflow: Underflow,
    /// The values that an instruction flushes before they are stored.
    pub values: BTreeSet<NodeId>,
}

pub(super) fn flushing(loops: &Loops) -> Flushing {
    let cell = &loops.nest.cell;
    let carried = loops.nest.writes.iter().filter(|write| loops.carried.contains(&write.target.buffer));
    let carries = BTreeSet::from_iter(
        carried.map(|write| write.value).filter(|&value| cell[value].dtype == DType::F32),
    );
    // The processor would flush f64 too.
    let can_flush = CAN_FLUSH && cell.values().all(|node| node.dtype != DType::F64);
    if can_flush && !carries.is_empty() && hides_underflow(loops.nest, &carries) {
        Flushing { underflow: Underflow::Flush, values: BTreeSet::new() }
    } else {
        Flushing { underflow: Underflow::Gradual, values: carries }
    }
}

/// Whether all that can underflow ends in the carries, and is not magnified on the way.
fn hides_underflow(nest: &Nest, carries: &BTreeSet<NodeId>) -> bool {
    let cell = &nest.cell;
    let mut must_be_exact = cell.map(|_| false);
    nest.writes.iter().for_each(|write| must_be_exact[write.value] = !carries.contains(&write.value));
    for id in Vec::from_iter(cell.ids()).into_iter().rev() {
        let (op, args) = (cell[id].op(), cell[id].args());
        let is_of_integers = cell[*args.first().unwrap_or(&id)].dtype.is_integer();
        if must_be_exact[id] && !is_of_integers && op.is_some_and(can_underflow) {
            return false;
        }
        for (position, &arg) in args.iter().enumerate() {
            must_be_exact[arg] |=
                must_be_exact[id] || op.is_none_or(|op| magnifies(cell, op, args, position));
        }
    }
    true
}

fn can_underflow(op: &Op) -> bool {
    match op {
        Op::Cast(to) => to.is_float(),
        Op::Check(_) | Op::ArgSort | Op::Gather | Op::CustomGradient { .. } => false,
        Op::Constant(number, _) => (number.get() as f32).is_subnormal(),
        Op::Select | Op::Columns(_) | Op::Rearrange(_) | Op::Slice { .. } | Op::Concat => false,
        Op::Unary(op) => *op != Unary::Abs,
        Op::Binary(op) => !matches!(op, Binary::Max | Binary::Min | Binary::Less | Binary::Equal),
        Op::MatMul | Op::Reduce(_) | Op::RunningSum { .. } | Op::Scatter { .. } | Op::Matrix(..) => true,
    }
}

/// Whether a tiny error in this argument can become a larger one in the result. A gate that underflows counts as shut.
fn magnifies(cell: &Cell, op: &Op, args: &[NodeId], position: usize) -> bool {
    match op {
        Op::Unary(op) => !matches!(op, Unary::Neg | Unary::Abs | Unary::Sigmoid | Unary::Tanh),
        Op::Binary(Binary::Mul) => {
            !is_gate(cell, args[position]) && !is_at_most_one(cell, args[1 - position])
        }
        Op::Binary(op) => !matches!(op, Binary::Add | Binary::Sub | Binary::Max | Binary::Min),
        Op::Select => position == 0,
        Op::Rearrange(_) | Op::Slice { .. } | Op::Concat => false,
        _ => true,
    }
}

/// Whether it is a sigmoid, or 1 less a sigmoid.
fn is_gate(cell: &Cell, value: NodeId) -> bool {
    match (cell[value].op(), cell[value].args()) {
        (Some(Op::Unary(Unary::Sigmoid)), _) => true,
        (Some(Op::Slice { .. }), &[whole]) => is_gate(cell, whole),
        (Some(Op::Binary(Binary::Sub)), &[one, gate]) => {
            matches!(cell[one].op(), Some(Op::Constant(number, _)) if number.get() == 1.0)
                && is_gate(cell, gate)
        }
        _ => false,
    }
}

fn is_at_most_one(cell: &Cell, value: NodeId) -> bool {
    match cell[value].op() {
        Some(Op::Unary(Unary::Tanh)) => true,
        Some(Op::Constant(number, _)) => number.get().abs() <= 1.0,
        _ => is_gate(cell, value),
    }
}
