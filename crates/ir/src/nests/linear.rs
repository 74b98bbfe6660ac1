//! Splits the parallel work off a recurrence: the matmuls and the like of its inputs and its results or, if its carries
//! are updated linearly, all but that update.

use std::collections::HashMap;

use super::update::Update;
use super::{Access, BufferKind, Carry, Nest, NestId, Nests, Node, NodeId, Write};
use crate::{Affine, Arena, Op};

/// One of the nests that a recurrence is split into.
pub(crate) enum Piece {
    Parallel(NestId),
    /// Its carries become `A·h + b`, where no carry affects `A` or `b`.
    Scan(NestId),
    Recurrence(NestId),
}

/// The work that leaves a recurrence, if it can.
#[derive(Clone, Copy)]
pub(crate) enum Leaving {
    AllThatMixes,
    /// Only the matmuls of input rows. Anything else might need a matrix stored for every step.
    Projections,
}

impl Nests {
    /// Splits a nest into the matmuls and the like that need no carry, its recurrence, and those that no carry needs. It
    /// may read its own results as for [`split_linear`](Self::split_linear).
    pub(crate) fn split_parallel(
        &mut self,
        id: NestId,
        time: usize,
        layer: Option<usize>,
        leaving: Leaving,
    ) -> Option<Vec<Piece>> {
        let mut nest = self.nests[id].clone();
        let all = nest.only_carries_along(time, layer)?;
        if all.is_empty() {
            return Some(vec![Piece::Parallel(id)]);
        }
        let (uses, is_recurrent) = (nest.carries_used(&all), nest.recurrent_values(time));
        let mixes = Arena::<NodeId, bool>::from_iter(nest.cell.iter().map(|(value, node)| match leaving {
            Leaving::AllThatMixes => mixes_columns(node) && !stays_with_its_users(&nest, node),
            Leaving::Projections => {
                node.op() == Some(&Op::MatMul) && node.shape.rows() == 1 && uses[value].is_empty()
            }
        }));
        let can_wait = |write: &Write| {
            let later = nest.needed([write.value], |value| !is_recurrent[value]);
            let is_carried = all.iter().any(|carry| carry.buffer == write.target.buffer);
            !is_carried
                && later
                    .into_iter()
                    .any(|value| mixes[value] && !is_recurrent[value] && !uses[value].is_empty())
        };
        let (late, own): (Vec<_>, Vec<_>) = nest.writes.iter().cloned().partition(can_wait);
        let is_ahead = |value: NodeId| mixes[value] && uses[value].is_empty();
        let ahead = nest.needed(own.iter().map(|write| write.value), |value| !is_ahead(value));
        let left = nest.needed(late.iter().map(|write| write.value), |value| !is_recurrent[value]);

        nest.writes.clear();
        let ahead = ahead.into_iter().filter(|&value| is_ahead(value));
        let mut stored = HashMap::from_iter(ahead.map(|value| (value, nest.store(value, &mut self.buffers))));
        let mut pieces = vec![Piece::Recurrence(id)];
        if !stored.is_empty() {
            pieces.insert(0, Piece::Parallel(self.nests.push(nest.part(&nest.writes, &[], &HashMap::new()))));
        }
        nest.writes = own;
        let left = left.into_iter().filter(|&value| is_recurrent[value]);
        let left = Vec::from_iter(left.map(|value| (value, self.stored_whole(&mut nest, value))));
        self.nests[id] = nest.part(&nest.writes, &[], &stored);
        if !late.is_empty() {
            stored.extend(left);
            pieces.push(Piece::Parallel(self.nests.push(nest.part(&late, &[], &stored))));
        }
        Some(pieces)
    }

    /// Where a later nest finds a value of every point. It is stored anew unless it is exported already.
    fn stored_whole(&mut self, nest: &mut Nest, value: NodeId) -> Access {
        let is_whole = |write: &&Write| {
            let is_export = self.buffers[write.target.buffer].kind == BufferKind::Export;
            write.value == value && is_export && write.target.index == Affine::identity(nest.axes.len())
        };
        let known = nest.writes.iter().find(is_whole).map(|write| write.target.clone());
        known.unwrap_or_else(|| nest.store(value, &mut self.buffers))
    }

    /// Splits a nest into pieces that run one after another. None, with the nests spoilt, if a carry is not linear.
    ///
    /// No sum of a carry may have more than `most_coupled` terms.
    /// The nest may read its own results from the step before, or from any earlier index along `layer`.
    pub(crate) fn split_linear(
        &mut self,
        id: NestId,
        time: usize,
        layer: Option<usize>,
        most_coupled: usize,
    ) -> Option<Vec<Piece>> {
        let mut pieces = Vec::new();
        // Each turn takes the carries that need no other. Those that needed them then find them in memory.
        loop {
            let mut nest = self.nests[id].clone();
            let all = nest.only_carries_along(time, layer)?;
            if all.is_empty() {
                pieces.push(Piece::Parallel(id));
                return Some(pieces);
            }
            let update = Update::first(&nest, &all, most_coupled)?;
            let (own, rest): (Vec<_>, Vec<_>) =
                std::mem::take(&mut nest.writes).into_iter().partition(|write| update.makes(write.value));
            let read = if update.is_delay { &[] } else { &update.carries[..] };
            let roots = own.iter().map(|write| write.value).chain(read.iter().map(|carry| carry.read));
            let ahead =
                nest.needed(roots, |it| update.is_local[it]).into_iter().filter(|&it| !update.is_local[it]);
            let mut stored: HashMap<_, _> =
                ahead.map(|value| (value, nest.store(value, &mut self.buffers))).collect();
            if !stored.is_empty() {
                let before = nest.part(&nest.writes, &[], &HashMap::new());
                pieces.push(Piece::Parallel(self.nests.push(before)));
            }

            let scan = nest.part(&own, read, &stored);
            if rest.is_empty() {
                self.nests[id] = scan;
                pieces.push(Piece::Scan(id));
                return Some(pieces);
            }
            let piece = if update.is_delay { Piece::Parallel } else { Piece::Scan };
            pieces.push(piece(self.nests.push(scan)));
            let here = |buffer| Access { buffer, index: Affine::identity(nest.axes.len()) };
            stored.extend(update.carries.iter().map(|carry| (carry.next, here(carry.buffer))));
            self.nests[id] = nest.part(&rest, &[], &stored);
        }
    }
}

/// Whether one element of a value takes one element of each argument, or one load.
pub(super) fn is_local(node: &Node) -> bool {
    node.source().is_some()
        || node
            .op()
            .is_some_and(|op| op.is_elementwise() || matches!(op, Op::Constant(..) | Op::Slice { .. }))
}

/// Whether a column of a value needs other columns of its arguments than its own, or a row of a table.
fn mixes_columns(node: &Node) -> bool {
    !is_local(node) && !matches!(node.op(), Some(Op::Columns(_) | Op::Concat))
}

/// A reshape costs nothing where it is used. That of a matmul leaves with the matmul, whose result is stored anyway.
fn stays_with_its_users(nest: &Nest, node: &Node) -> bool {
    node.op().is_some_and(|op| op.is_reshape_of(&node.shape))
        && nest.cell[node.args()[0]].op() != Some(&Op::MatMul)
}

impl Nest {
    /// Whether each value lies on a way from a carry along `time` to the next value of one.
    pub fn recurrent_values(&self, time: usize) -> Arena<NodeId, bool> {
        let carries = Vec::from_iter(self.carries.iter().filter(|carry| carry.axis == time).cloned());
        let uses = self.carries_used(&carries);
        let needed = self.needed(carries.iter().flat_map(|carry| [carry.read, carry.next]), |_| true);
        self.cell.ids().map(|value| needed.contains(&value) && !uses[value].is_empty()).collect()
    }

    /// The nest that makes only these writes and reads these carries. It loads the values that are `stored`.
    fn part(&self, writes: &[Write], carries: &[Carry], stored: &HashMap<NodeId, Access>) -> Self {
        let roots = writes.iter().map(|write| write.value).chain(carries.iter().map(|carry| carry.read));
        let (cell, new_ids) = self.excerpt(roots, stored);
        let writes = writes.iter().map(|write| Write { value: new_ids[&write.value], ..write.clone() });
        Self::new(self.axes.clone(), cell, writes.collect())
    }
}
