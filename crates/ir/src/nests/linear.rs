//! Splits the parallel work off a recurrence: the products of its inputs or, if its carries are updated elementwise
//! and linearly, all but that update.

use std::collections::{BTreeSet, HashMap};

use super::{Access, Nest, NestId, Nests, Node, NodeId, Source, Write};
use crate::{Affine, Arena, Binary, Op, Unary};

/// A nest of reads, slices and elementwise operations, whose carries and writes all have one shape.
///
/// Each element of a carry becomes `a·h + b`, where `h` is that element and no carry affects `a` or `b`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct LinearScan {
    pub nest: NestId,
    pub time: usize,
    pub carries: Vec<Carry>,
}

/// A value that each step hands to the next.
#[derive(Clone, Debug)]
pub struct Carry {
    /// The read of what the step before left. At the first step it yields the initial value.
    pub read: NodeId,
    /// What this step leaves.
    pub next: NodeId,
    /// Where it leaves it.
    pub kept: Access,
}

/// One of the nests that a recurrence is split into.
pub(crate) enum Piece {
    Parallel(NestId),
    Scan(LinearScan),
    Recurrence(NestId),
}

impl Nests {
    /// Splits a nest into the products that need no carry, and then the rest. It may read its own results as for
    /// [`split_linear`](Self::split_linear).
    pub(crate) fn split_inputs(
        &mut self,
        id: NestId,
        time: usize,
        layer: Option<usize>,
    ) -> Option<Vec<Piece>> {
        let mut nest = self.nests[id].clone();
        let all = carries(&nest, time, layer)?;
        if all.is_empty() {
            return Some(vec![Piece::Parallel(id)]);
        }
        let (uses, writes) = (nest.carries_used(&all), std::mem::take(&mut nest.writes));
        let is_ahead = |value: NodeId| nest.cell[value].op() == Some(&Op::MatMul) && uses[value].is_empty();
        let needed = nest.needed(writes.iter().map(|write| write.value), |value| !is_ahead(value));
        let ahead: Vec<_> = needed.into_iter().filter(|&value| is_ahead(value)).collect();
        let stored: HashMap<_, _> =
            ahead.into_iter().map(|value| (value, nest.keep(value, &mut self.buffers))).collect();
        let before =
            (!stored.is_empty()).then(|| self.nests.push(nest.part(&nest.writes, &[], &HashMap::new()).0));
        self.nests[id] = nest.part(&writes, &[], &stored).0;
        Some(before.map(Piece::Parallel).into_iter().chain([Piece::Recurrence(id)]).collect())
    }

    /// Splits a nest into pieces that run one after another. None, with the nests spoilt, if a carry is not linear.
    ///
    /// The nest may read its own results from the step before, or from any earlier index along `layer`.
    pub(crate) fn split_linear(
        &mut self,
        id: NestId,
        time: usize,
        layer: Option<usize>,
    ) -> Option<Vec<Piece>> {
        let mut pieces = Vec::new();
        // Each turn takes the carries that need no other. Those that needed them then find them in memory.
        loop {
            let mut nest = self.nests[id].clone();
            let all = carries(&nest, time, layer)?;
            if all.is_empty() {
                pieces.push(Piece::Parallel(id));
                return Some(pieces);
            }
            let uses = nest.carries_used(&all);
            let mut chosen: Vec<_> = all.into_iter().filter(|carry| is_linear(&nest, &uses, carry)).collect();
            let shape = nest.cell[chosen.first()?.read].shape.clone();
            chosen.retain(|carry| nest.cell[carry.read].shape == shape);

            let mut follows = nest.cell.map(|_| false);
            for (value, node) in nest.cell.iter() {
                follows[value] = uses[value].is_empty()
                    || chosen.iter().any(|carry| carry.read == value)
                    || node.op().is_some_and(Op::is_elementwise)
                        && node.args().iter().all(|&arg| follows[arg]);
            }
            let (own, rest): (Vec<_>, Vec<_>) =
                std::mem::take(&mut nest.writes).into_iter().partition(|write| {
                    let value = write.value;
                    chosen.iter().any(|carry| carry.next == value)
                        || follows[value] && !uses[value].is_empty() && nest.cell[value].shape == shape
                });

            let roots = || own.iter().map(|write| write.value).chain(chosen.iter().map(|carry| carry.read));
            let needed = nest.needed(roots(), |value| is_local(&nest.cell[value]));
            let ahead: Vec<_> = needed.into_iter().filter(|&value| !is_local(&nest.cell[value])).collect();
            let mut stored: HashMap<_, _> =
                ahead.into_iter().map(|value| (value, nest.keep(value, &mut self.buffers))).collect();
            if !stored.is_empty() {
                let (before, _) = nest.part(&nest.writes, &[], &HashMap::new());
                pieces.push(Piece::Parallel(self.nests.push(before)));
            }

            let (scan, new_ids) = nest.part(&own, &chosen, &stored);
            stored.extend(chosen.iter().map(|carry| (carry.next, carry.kept.clone())));
            let renumbered =
                |carry: Carry| Carry { read: new_ids[&carry.read], next: new_ids[&carry.next], ..carry };
            let carries = chosen.into_iter().map(renumbered).collect();
            if rest.is_empty() {
                self.nests[id] = scan;
                pieces.push(Piece::Scan(LinearScan { nest: id, time, carries }));
                return Some(pieces);
            }
            pieces.push(Piece::Scan(LinearScan { nest: self.nests.push(scan), time, carries }));
            self.nests[id] = nest.part(&rest, &[], &stored).0;
        }
    }
}

/// None if the nest reads its own results in any other way.
pub(super) fn carries(nest: &Nest, time: usize, layer: Option<usize>) -> Option<Vec<Carry>> {
    let own_write = |access: &Access| {
        let write = nest.writes.iter().find(|write| write.target.buffer == access.buffer)?;
        let is_below = layer.is_some_and(|layer| {
            access.index[layer].as_shifted_axis().is_some_and(|(axis, shift)| axis == layer && shift < 0)
        });
        (!is_below).then_some(write)
    };
    let is_ready = |source: &Source| source.accesses().all(|access| own_write(access).is_none());
    let mut previous = Affine::identity(nest.axes.len());
    previous[time] = Affine::axis(time) - 1;
    let recurrent =
        nest.cell.iter().filter(|(_, node)| node.memory().is_some_and(|source| !is_ready(source)));
    let carries = recurrent.map(|(read, node)| {
        let Source::Pick { index, options, otherwise } = node.source()? else { return None };
        let write = own_write(otherwise.as_access().filter(|access| access.index == previous)?)?;
        (index.as_axis() == Some(time) && matches!(&options[..], [initial] if is_ready(initial)))
            .then(|| Carry { read, next: write.value, kept: write.target.clone() })
    });
    carries.collect()
}

/// The reads of carries that each value is computed from.
type Uses = Arena<NodeId, BTreeSet<NodeId>>;

fn is_linear(nest: &Nest, uses: &Uses, carry: &Carry) -> bool {
    let is_free = |value: NodeId| uses[value].is_empty();
    let between = nest.needed([carry.next], |value| !is_free(value));
    between.into_iter().filter(|&value| !is_free(value) && value != carry.read).all(|value| {
        match (nest.cell[value].op(), nest.cell[value].args()) {
            (Some(Op::Binary(Binary::Add | Binary::Sub) | Op::Unary(Unary::Neg)), _) => true,
            (Some(Op::Binary(Binary::Mul)), &[a, b]) => is_free(a) || is_free(b),
            (Some(Op::Binary(Binary::Div)), &[_, divisor]) => is_free(divisor),
            (Some(Op::Select), &[mask, ..]) => is_free(mask),
            _ => false,
        }
    })
}

/// Whether one element of a value takes one element of each argument, or one load.
fn is_local(node: &Node) -> bool {
    node.source().is_some()
        || node
            .op()
            .is_some_and(|op| op.is_elementwise() || matches!(op, Op::Constant(..) | Op::Slice { .. }))
}

impl Nest {
    fn carries_used(&self, carries: &[Carry]) -> Uses {
        let mut uses: Uses = self.cell.map(|_| BTreeSet::new());
        carries.iter().for_each(|carry| uses[carry.read] = [carry.read].into());
        for (value, node) in self.cell.iter() {
            let inherited: Vec<_> = node.args().iter().flat_map(|&arg| &uses[arg]).copied().collect();
            uses[value].extend(inherited);
        }
        uses
    }

    /// The nest that makes only these writes and reads these carries, with the new id of each value in it.
    /// It loads the values that are `stored`.
    fn part(
        &self,
        writes: &[Write],
        carries: &[Carry],
        stored: &HashMap<NodeId, Access>,
    ) -> (Self, HashMap<NodeId, NodeId>) {
        let roots = writes.iter().map(|write| write.value).chain(carries.iter().map(|carry| carry.read));
        let (cell, new_ids) = self.excerpt(roots, stored);
        let writes = writes.iter().map(|write| Write { value: new_ids[&write.value], ..write.clone() });
        (Self { axes: self.axes.clone(), cell, writes: writes.collect() }, new_ids)
    }
}
