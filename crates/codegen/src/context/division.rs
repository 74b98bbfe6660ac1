//! Decides whether a model's divisions must be rounded correctly. The fast one can make 0.99999994 of `41 / 41`.

use wavefold_ir::nests::{Nests, NodeKind};
use wavefold_ir::{Binary, Op, Unary};

/// Whether a quotient may reach a function that jumps at whole numbers.
pub(super) fn must_be_exact(nests: &Nests) -> bool {
    let jumps = |op: &Op| match op {
        Op::Cast(to) => to.is_integer(),
        _ => matches!(op, Op::Unary(Unary::Floor | Unary::Round) | Op::Binary(Binary::Fmod)),
    };
    nests.nests.values().any(|nest| {
        let may_be_quotient = nest.analyse(|node, known| match &node.kind {
            _ if node.dtype.is_integer() => false,
            NodeKind::Op(Op::Binary(Binary::Div), _) => true,
            NodeKind::Op(Op::Binary(op), _) if op.is_comparison() => false,
            NodeKind::Op(_, args) => args.iter().any(|&arg| known[arg]),
            _ => {
                node.memory().is_some_and(|it| it.accesses().any(|access| nests.is_temporary(access.buffer)))
            }
        });
        let mut steps = nest.cell.values().filter(|node| node.op().is_some_and(jumps));
        steps.any(|node| node.args().iter().any(|&arg| may_be_quotient[arg]))
    })
}
