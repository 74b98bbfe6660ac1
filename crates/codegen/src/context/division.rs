//! Decides whether a model's divisions must be rounded correctly. The fast one can make 0.99999994 of `41 / 41`.

use wavefold_ir::nests::{BufferId, Nest, Nests, NodeId, NodeKind};
use wavefold_ir::{Arena, Binary, Op, Unary};

/// Whether a quotient or a power may reach a function that jumps, as at whole numbers.
pub(super) fn must_be_exact(nests: &Nests) -> bool {
    let mut buffers = nests.buffers.map(|_| false);
    loop {
        let before = buffers.clone();
        for nest in nests.nests.values() {
            let follows = follows_quotient(nest, &buffers);
            let mut steps = nest.cell.values().filter(|node| node.op().is_some_and(jumps));
            if steps.any(|node| node.args().iter().any(|&arg| follows[arg])) {
                return true;
            }
            nest.writes.iter().for_each(|write| buffers[write.target.buffer] |= follows[write.value]);
        }
        if buffers == before {
            return false;
        }
    }
}

fn jumps(op: &Op) -> bool {
    match op {
        Op::Cast(to) => to.is_integer(),
        Op::Binary(op) => op.is_comparison() || *op == Binary::Fmod,
        _ => matches!(op, Op::Unary(Unary::Floor | Unary::Round)),
    }
}

/// Whether each value has the rounding error of a quotient in it, given the buffers that have.
fn follows_quotient(nest: &Nest, buffers: &Arena<BufferId, bool>) -> Arena<NodeId, bool> {
    nest.analyse(|node, follows| match &node.kind {
        _ if node.dtype.is_integer() => false,
        NodeKind::Op(Op::Binary(Binary::Div | Binary::Pow), _) => true,
        NodeKind::Op(Op::Binary(op), _) if op.is_comparison() => false,
        NodeKind::Op(_, args) | NodeKind::ListReduction(_, args) => args.iter().any(|&arg| follows[arg]),
        _ => node.memory().is_some_and(|source| source.accesses().any(|access| buffers[access.buffer])),
    })
}
