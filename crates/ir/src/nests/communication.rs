//! Cuts a cell wherever one thread needs what others computed, given that threads divide each row by columns.
//!
//! ```text
//! v1 = matmul x, w         phase 0:  v1, v2          x is in memory, which every thread can read
//! v2 = tanh v1       =>    -- cut: all columns of v2
//! v3 = matmul v2, u        phase 1:  v3
//! v4 = row_sum v3          -- cut: all columns of v3
//! v5 = div v3, v4          phase 2:  v4, v5
//! ```
//!
//! How values cross a cut is for the back end to say: through memory to a later launch, by an exchange, or by shuffles.

use super::{Nest, NodeId, NodeKind};
use crate::{Arena, Op};

/// One argument of one value of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Use {
    pub user: NodeId,
    pub value: NodeId,
    /// None if each column of the user needs just one of the value, at a fixed offset or the only one.
    pub cut: Option<Cut>,
}

/// Why a thread needs columns of a value that other threads hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// It is the left operand of a matmul, each column of which needs the whole row.
    Operand,
    /// It is the matrix of a matmul.
    Matrix,
    /// Its columns are reduced to one, or summed over points.
    Reduction,
    /// It is a part of a concatenation, so its columns move by the width of the parts before it.
    Concat,
    /// Its elements change places, by a rearrangement or a gather.
    Rearrange,
    /// It is summed along its row, sorted or scattered: each column of the user may need any of the value's.
    Row,
    /// It is the index of a look-up or a gather, which is needed for an address.
    Index,
}

impl Nest {
    /// The uses that one value makes of others.
    pub fn uses_by(&self, user: NodeId) -> impl Iterator<Item = Use> + '_ {
        let node = &self.cell[user];
        let cut = |position: usize| match &node.kind {
            NodeKind::Op(Op::MatMul, _) => Some(if position == 0 { Cut::Operand } else { Cut::Matrix }),
            NodeKind::Op(Op::Reduce(_), _) | NodeKind::ListReduction(..) => Some(Cut::Reduction),
            NodeKind::Op(Op::Concat, _) => Some(Cut::Concat),
            NodeKind::Op(Op::Rearrange(_) | Op::Matrix(..), _) => Some(Cut::Rearrange),
            NodeKind::Op(Op::Gather, _) => Some(if position == 0 { Cut::Rearrange } else { Cut::Index }),
            NodeKind::Op(Op::RunningSum { .. } | Op::ArgSort | Op::Scatter { .. }, _) => Some(Cut::Row),
            NodeKind::Lookup(_) => Some(Cut::Index),
            NodeKind::Op(
                Op::Constant(..)
                | Op::Columns(_)
                | Op::Unary(_)
                | Op::Binary(_)
                | Op::Select
                | Op::Cast(_)
                | Op::Check(_)
                | Op::CustomGradient { .. }
                | Op::Slice { .. },
                _,
            )
            | NodeKind::Read(_)
            | NodeKind::Position => None,
        };
        node.args().iter().enumerate().map(move |(position, &value)| Use { user, value, cut: cut(position) })
    }

    /// Every use in the cell, in the order of their users.
    pub fn uses(&self) -> impl Iterator<Item = Use> + '_ {
        self.cell.ids().flat_map(|user| self.uses_by(user))
    }

    /// The first phase that can compute each value, if each use comes `delay` phases after its value.
    pub fn phases(&self, delay: impl Fn(Use) -> usize) -> Arena<NodeId, usize> {
        let mut phases = self.cell.map(|_| 0);
        for used in self.uses() {
            phases[used.user] = phases[used.user].max(phases[used.value] + delay(used));
        }
        phases
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nests::fixtures::Sketch;
    use crate::{Binary, Reduction, Unary};

    #[test]
    fn a_value_waits_for_the_longest_chain_of_cuts_before_it() {
        let mut sketch = Sketch::new();
        let x = sketch.given(&[4]);
        let v1 = sketch.matmul(x);
        let v2 = sketch.apply(Op::Unary(Unary::Tanh), [v1]);
        let v3 = sketch.matmul(v2);
        let v4 = sketch.apply(Op::Reduce(Reduction::Sum), [v3]);
        let v5 = sketch.apply(Op::Binary(Binary::Div), [v3, v4]);
        let nest = sketch.nest();
        let phases =
            nest.phases(|it| usize::from(it.cut.is_some() && nest.cell[it.value].source().is_none()));
        assert_eq!([v1, v2, v3, v4, v5].map(|value| phases[value]), [0, 0, 1, 2, 2]);
    }

    #[test]
    fn slices_and_elementwise_operations_need_no_cut() {
        let mut sketch = Sketch::new();
        let x = sketch.given(&[4]);
        let gates = sketch.matmul(x);
        let halves = [0, 2].map(|start| sketch.apply(Op::Slice { start, width: 2 }, [gates]));
        let sum = sketch.add(halves[0], halves[1]);
        let joined = sketch.apply(Op::Concat, [sum, x]);
        let cuts = sketch.nest().uses().filter_map(|it| Some((it.user, it.cut?)));
        assert_eq!(
            Vec::from_iter(cuts),
            [(gates, Cut::Operand), (gates, Cut::Matrix), (joined, Cut::Concat), (joined, Cut::Concat)]
        );
    }
}
