//! Decides where f16 operands with one fixed scale are as good as wider ones.
//!
//! They must not overflow, which interval analysis proves. Their error is absolute for tiny values, about
//! 2^-39, so the matmul must also be added to a bias beside which that is nothing.
//!
//! Once a runner's weights have changed, no bias is relied on. A GRU's state mixes in its initial value, so it is bounded
//! only if that is.

use wavefold_ir::nests::{BufferId, BufferKind, Nest, NestId, Nests, NodeId, NodeKind};
use wavefold_ir::program::InputId;
use wavefold_ir::{Arena, Binary, DType, Op};

use super::intervals::{Interval, intervals};

/// The fixed scale leaves room for values this large.
const LARGEST_BOUND: f64 = 2.0;
/// A bias counts from this fraction of the largest weight on.
const SIGNIFICANT: f32 = 1.0 / (1 << 20) as f32;

/// What is known of a model's values whatever its inputs are.
#[derive(Clone, Debug)]
pub struct Ranges {
    intervals: Arena<NestId, Arena<NodeId, Interval>>,
    /// Whether nearly all of a buffer's values are significant.
    is_significant: Arena<BufferId, bool>,
}

impl Ranges {
    /// Analyses nests with these weights.
    pub fn new<'w>(nests: &Nests, weights: &dyn Fn(InputId) -> &'w [f32]) -> Self {
        let held = |buffer: BufferId| match &nests.buffers[buffer].kind {
            BufferKind::Weights(inputs) if nests.buffers[buffer].ty.dtype == DType::F32 => {
                inputs.iter().map(|&input| weights(input)).collect()
            }
            _ => Vec::new(),
        };
        let all = nests.buffers.ids().flat_map(held);
        let largest =
            all.map(|values| values.iter().fold(0f32, |most, x| most.max(x.abs()))).fold(0f32, f32::max);
        let is_significant = nests.buffers.iter().map(|(id, buffer)| {
            let shape = &buffer.ty.shape;
            let values = if shape.rows() == 1 {
                summed(nests, id, &|buffer| held(buffer).concat())
            } else {
                Vec::new()
            };
            let negligible = |row: &[f32]| row.iter().filter(|x| x.abs() <= largest * SIGNIFICANT).count();
            !values.is_empty() && values.chunks(shape.width()).all(|row| negligible(row) <= row.len() / 64)
        });
        Self { intervals: intervals(nests), is_significant: is_significant.collect() }
    }

    /// Keeps only what holds for any weights, and says whether that is less than before.
    pub fn forget_weights(&mut self) -> bool {
        let nothing = self.is_significant.map(|_| false);
        std::mem::replace(&mut self.is_significant, nothing).values().any(|&was| was)
    }

    /// The same for nests that were derived from those, and keep their buffers.
    pub(crate) fn of(&self, nests: &Nests) -> Self {
        let is_significant = nests.buffers.ids().map(|id| self.is_significant.get(id) == Some(&true));
        Self { intervals: intervals(nests), is_significant: is_significant.collect() }
    }

    pub(crate) fn is_bounded(&self, nest: NestId, node: NodeId) -> bool {
        self.intervals[nest][node].is_within(-LARGEST_BOUND, LARGEST_BOUND)
    }

    pub(crate) fn is_within_one(&self, nest: NestId, node: NodeId) -> bool {
        self.intervals[nest][node].is_within(-1.0, 1.0)
    }

    /// Whether a value meets a significant bias before anything but sums, slices and choices use it.
    pub(crate) fn meets_bias(&self, nest: &Nest, value: NodeId) -> bool {
        let is_bias = nest.analyse(|node, is_bias| match &node.kind {
            NodeKind::Read(source) => source.accesses().all(|access| self.is_significant[access.buffer]),
            NodeKind::Op(op, args) => matches!(op, Op::Slice { .. }) && is_bias[args[0]],
            NodeKind::Lookup(_) | NodeKind::ListReduction(..) | NodeKind::Position => false,
        });
        let mut is_safe = nest.cell.map(|_| true);
        nest.writes.iter().for_each(|write| is_safe[write.value] = false);
        for (id, node) in nest.cell.iter().rev() {
            let passes = match node.op() {
                Some(Op::Binary(Binary::Add | Binary::Sub)) => {
                    is_safe[id] || node.args().iter().any(|&arg| is_bias[arg])
                }
                Some(Op::Slice { .. }) => is_safe[id],
                Some(Op::Select) => {
                    is_safe[node.args()[0]] = false;
                    is_safe[id]
                }
                _ => false,
            };
            node.args().iter().for_each(|&arg| is_safe[arg] &= passes);
        }
        is_safe[value]
    }
}

/// The values of a buffer of weights, or of the sum of two. Empty for any other buffer.
fn summed(nests: &Nests, buffer: BufferId, held: &dyn Fn(BufferId) -> Vec<f32>) -> Vec<f32> {
    let sum = || {
        let nest = nests
            .nests
            .values()
            .find(|nest| nest.writes.iter().any(|write| write.target.buffer == buffer))?;
        let node = &nest.cell[nest.writes.iter().find(|write| write.target.buffer == buffer)?.value];
        (node.op() == Some(&Op::Binary(Binary::Add))).then_some(())?;
        let [a, b] =
            [0, 1].map(|side| nest.cell[node.args()[side]].source().and_then(|source| source.as_access()));
        let (a, b) = (a?, b?);
        let are_aligned = a.index == b.index && nests.buffers[a.buffer].ty == nests.buffers[b.buffer].ty;
        are_aligned.then(|| held(a.buffer).iter().zip(held(b.buffer)).map(|(a, b)| a + b).collect())
    };
    sum().unwrap_or_else(|| held(buffer))
}
