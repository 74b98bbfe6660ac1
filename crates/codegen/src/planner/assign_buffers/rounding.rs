//! Decides which buffers lose nothing that matters if they are rounded like the operands of matmuls.

use wavefold_ir::nests::{BufferId, Nest, Nests, NodeId, NodeKind, Reader};
use wavefold_ir::program::Summand;
use wavefold_ir::{Binary, DType, Op, Reduction, Unary};

pub(super) fn may_be_narrow(nests: &Nests, buffer: BufferId, readers: &[Reader]) -> bool {
    let summand =
        |reader: &Reader| nests.nests[reader.nest].list_reduction().map(|(reduction, _)| &reduction.summand);
    let is_multiplied = |reader: &_| match summand(reader) {
        Some(Summand::Outer(shape)) => {
            shape.as_matrix().is_some_and(|[blocks, k, n]| blocks == 1 || k % 8 + n % 8 == 0)
        }
        _ => false,
    };
    // The gradient of a bias may share the rounding of its matrix's.
    let is_operand = readers.iter().any(is_multiplied)
        && readers.iter().all(|reader| is_multiplied(reader) || summand(reader) == Some(&Summand::Plain));
    let is_smooth =
        |reader: &Reader| is_multiplied(reader) || is_used_smoothly(&nests.nests[reader.nest], reader.node);
    nests.buffers[buffer].ty.dtype == DType::F32
        && (is_operand || nests.buffers[buffer].may_round && readers.iter().all(is_smooth))
}

/// Whether threads load a read's columns one by one, and nothing that follows from it decides anything or magnifies its error,
/// as dividing by `1 - p` would.
fn is_used_smoothly(nest: &Nest, read: NodeId) -> bool {
    let (mut is_loaded, mut follows) = (nest.cell.map(|_| false), nest.cell.map(|_| false));
    (is_loaded[read], follows[read]) = (true, true);
    let is_plain = nest.cell[read].source().is_some_and(|source| source.as_access().is_some());
    is_plain
        && nest.cell.iter().filter(|&(id, _)| id > read).all(|(id, node)| {
            let loads = node.args().iter().any(|&arg| is_loaded[arg]);
            follows[id] = node.args().iter().any(|&arg| follows[arg]);
            let NodeKind::Op(op, args) = &node.kind else { return !follows[id] };
            match op {
                Op::Slice { width, .. } => {
                    is_loaded[id] = loads;
                    !loads || *width > 1
                }
                Op::MatMul
                | Op::Rearrange(_)
                | Op::Gather
                | Op::RunningSum { .. }
                | Op::Scatter { how: Reduction::Sum, .. } => !loads,
                Op::Select => !follows[args[0]],
                Op::Binary(Binary::Div) => !follows[args[1]],
                Op::Unary(unary) => !follows[id] || !magnifies_errors(*unary),
                Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Max | Binary::Min)
                | Op::Cast(DType::F16 | DType::Bf16 | DType::F32)
                | Op::Reduce(Reduction::Sum)
                | Op::Concat => true,
                _ => !follows[id],
            }
        })
}

/// Any function does, unless it is listed here.
fn magnifies_errors(unary: Unary) -> bool {
    use Unary::*;
    !matches!(unary, Neg | Abs | Sigmoid | Tanh | Sqrt | Erf | Atan | Asinh | Detach)
}
