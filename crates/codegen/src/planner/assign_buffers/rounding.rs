//! Decides which buffers lose nothing that matters if they are rounded like the operands of matmuls.

use wavefold_ir::nests::{Access, BufferId, Nest, Nests, NodeId, NodeKind, Reader};
use wavefold_ir::program::Summand;
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Binary, DType, MatrixResult, Op, Reduction, Unary};

pub(super) fn may_be_narrow(schedule: &Schedule, buffer: BufferId, readers: &[Reader]) -> bool {
    let nests = &schedule.nests;
    // The gradient of a bias may share the rounding of its matrix's.
    let is_operand = readers.iter().any(|it| is_multiplied(nests, it))
        && readers.iter().all(|it| {
            is_multiplied(nests, it)
                || summand(nests, it) == Some(&Summand::Plain)
                || is_left_operand(schedule, it)
        });
    nests.buffers[buffer].ty.dtype == DType::F32
        && (is_operand
            || (nests.buffers[buffer].may_round || is_reading(nests, buffer))
                && readers.iter().all(|it| can_read_narrow(nests, it)))
}

pub(super) fn can_read_narrow(nests: &Nests, reader: &Reader) -> bool {
    let nest = &nests.nests[reader.nest];
    match nest.matrix_step() {
        Some(_) => plain_read(nest, reader.node).is_some(),
        None => is_multiplied(nests, reader) || is_used_smoothly(nest, reader.node),
    }
}

/// Whether it holds the readings of a matrix step, which leave the tensor cores' warps in 16 bits anyway.
fn is_reading(nests: &Nests, buffer: BufferId) -> bool {
    nests.nests.values().any(|nest| {
        let mut own = nest.writes.iter().filter(|write| write.target.buffer == buffer);
        own.any(|write| matches!(nest.cell[write.value].op(), Some(Op::Matrix(_, MatrixResult::Reading))))
    })
}

fn summand<'n>(nests: &'n Nests, reader: &Reader) -> Option<&'n Summand> {
    nests.nests[reader.nest].list_reduction().map(|(reduction, _)| &reduction.summand)
}

fn is_multiplied(nests: &Nests, reader: &Reader) -> bool {
    let Some(Summand::Outer(shape)) = summand(nests, reader) else { return false };
    shape.as_matrix().is_some_and(|[blocks, k, n]| blocks == 1 || k % 8 + n % 8 == 0)
}

/// Whether a stage of parallel work only multiplies the read, or whole octets of it, by plain matrices of weights.
fn is_left_operand(schedule: &Schedule, reader: &Reader) -> bool {
    let is_parallel =
        |stage: &Stage| stage.members().iter().all(|it| it.nest == reader.nest && it.sweep.is_none());
    let nest = &schedule.nests.nests[reader.nest];
    schedule.run.iter().any(is_parallel)
        && plain_read(nest, reader.node).is_some()
        && only_meets_weights(&schedule.nests, nest, reader.node)
}

fn only_meets_weights(nests: &Nests, nest: &Nest, value: NodeId) -> bool {
    let is_weights = |matrix: NodeId| {
        nest.cell[matrix].shape.0.len() == 2
            && plain_read(nest, matrix).is_some_and(|it| nests.constant_buffers()[it.buffer])
    };
    let mut users = nest.cell.iter().filter(|(_, node)| node.args().contains(&value));
    nest.writes.iter().all(|write| write.value != value)
        && users.all(|(user, node)| match node.op() {
            Some(Op::MatMul) => is_weights(node.args()[1]),
            Some(Op::Slice { start, width }) => {
                start % 8 + width % 8 == 0 && only_meets_weights(nests, nest, user)
            }
            _ => false,
        })
}

fn plain_read(nest: &Nest, value: NodeId) -> Option<&Access> {
    nest.cell[value].source()?.as_access()
}

/// Whether threads load a read's columns one by one, and nothing that follows from it decides anything or magnifies its error,
/// as dividing by `1 - p` would.
fn is_used_smoothly(nest: &Nest, read: NodeId) -> bool {
    let (mut is_loaded, mut follows) = (nest.cell.map(|_| false), nest.cell.map(|_| false));
    (is_loaded[read], follows[read]) = (true, true);
    plain_read(nest, read).is_some()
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
