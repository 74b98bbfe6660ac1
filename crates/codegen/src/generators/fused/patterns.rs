//! The parts of a fused cell that have a shorter way than one operation after another.

use std::collections::BTreeMap;

use wavefold_ir::nests::{Carry, NodeId, Write};
use wavefold_ir::{Binary, DType, Op, Reduction};

use super::fusion::Fusion;

impl Fusion {
    /// If a value is a matmul plus something else, and the matmul has no other use: those two.
    pub(super) fn accumulation(&self, id: NodeId) -> Option<(NodeId, NodeId)> {
        let sum = self.accumulations.get(id)?;
        Some((sum.matmuls[0], sum.addend?))
    }

    /// If a value is another times a positive number: those two.
    pub(super) fn unscaled(&self, id: NodeId) -> Option<(NodeId, f32)> {
        let width = |id: NodeId| self.nest.cell[id].shape.width();
        self.sides(id, Binary::Mul).find_map(|(value, factor)| {
            let Some(Op::Constant(factor, _)) = self.nest.cell[factor].op() else { return None };
            // Far from where a further factor would leave the range of f32.
            let is_plain = (1e-30..1e30).contains(&factor.get()) && width(value) == width(id);
            is_plain.then_some((value, factor.get() as f32))
        })
    }

    /// If a value is whole rows less one number each: those two.
    pub(super) fn below_level(&self, id: NodeId) -> Option<(NodeId, NodeId)> {
        let is_wide = |id: NodeId| self.nest.cell[id].shape.width() > 1;
        self.sides(id, Binary::Sub).next().filter(|&(rows, level)| is_wide(rows) && !is_wide(level))
    }

    /// The carries that only gather sums of rows, perhaps fading, and that no step looks at. Each lane can keep its own
    /// part of those to the end. This maps their next values to those sums, given what each step stores.
    pub(super) fn partial_sums(&self, stored: &[&Write]) -> BTreeMap<NodeId, NodeId> {
        let (cell, uses) = (&self.nest.cell, self.nest.use_counts());
        let gathered = |carry: &Carry| {
            let is_affected = {
                let mut is_affected = cell.map(|_| false);
                for (id, node) in cell.iter() {
                    is_affected[id] = id == carry.next || node.args().iter().any(|&arg| is_affected[arg]);
                }
                is_affected
            };
            let others =
                self.nest.carries.iter().filter(|other| other.read != carry.read).map(|other| other.next);
            let is_unseen = others.chain(stored.iter().map(|write| write.value)).all(|id| !is_affected[id]);
            (is_unseen && cell[carry.next].shape.width() == 1 && uses[carry.read] == 1).then_some(())?;
            let is_faded = |id: NodeId| self.sides(id, Binary::Mul).any(|(side, _)| side == carry.read);
            let (sum, _) = self.sides(carry.next, Binary::Add).find(|&(sum, earlier)| {
                cell[sum].op() == Some(&Op::Reduce(Reduction::Sum))
                    && cell[cell[sum].args()[0]].shape.width() > 1
                    && (earlier == carry.read || is_faded(earlier))
                    && uses[sum] == 1
                    && uses[earlier] == 1
            })?;
            Some((carry.next, sum))
        };
        self.nest.carries.iter().filter_map(gathered).collect()
    }

    /// The arguments of a value in f32 that is this operation, in their order and then swapped.
    fn sides(&self, id: NodeId, op: Binary) -> impl Iterator<Item = (NodeId, NodeId)> {
        let node = &self.nest.cell[id];
        let sides = (node.op() == Some(&Op::Binary(op)) && node.dtype == DType::F32)
            .then(|| (node.args()[0], node.args()[1]));
        sides.into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
    }
}
