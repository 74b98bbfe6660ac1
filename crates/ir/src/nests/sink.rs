//! Moves a matmul that no later step needs out of a wide recurrence, if its operand is stored anyway.
//! That is the gradient of a layer's input, whose weights would crowd the recurrence's own off the chip.
//!
//! ```text
//! over t: d = f(dh); dh = d·Uᵀ; dx[t] <- d·Wᵀ; ds[t] <- d   =>   over t: d = f(dh); dh = d·Uᵀ; ds[t] <- d
//!                                                                for all t: dx[t] <- ds[t]·Wᵀ
//! ```

use std::collections::HashMap;

use super::{
    BufferId, Cell, Dependence, Graph, Nest, NestId, Nests, Node, NodeId, NodeKind, Reader, Source, Write,
};
use crate::scale::{NARROWEST_OPERAND, NARROWEST_RESULT};
use crate::{Arena, Binary, Op};

pub(super) fn sink(nests: &mut Nests) {
    let dependences = nests.dependences();
    let graph = Graph::new(nests.nests.ids(), &dependences);
    let (readers, constant) = (nests.readers(), nests.constant_buffers());
    let facts =
        Facts { nests, dependences: &dependences, graph: &graph, readers: &readers, constant: &constant };
    let recurrences = nests.nests.ids().filter(|&id| graph.is_recurrent(id));
    let moved = Vec::from_iter(recurrences.filter_map(|id| Some((id, facts.sunk(id)?))));
    for (id, later) in moved {
        let is_moved = |write: &Write| later.writes.iter().any(|it| it.target == write.target);
        nests.nests[id].writes.retain(|write| !is_moved(write));
        nests.nests.push(later);
    }
}

/// Where a value lies within one that is written.
struct Stored<'a> {
    write: &'a Write,
    start: usize,
}

struct Facts<'a> {
    nests: &'a Nests,
    dependences: &'a [Dependence],
    graph: &'a Graph,
    readers: &'a Arena<BufferId, Vec<Reader>>,
    constant: &'a Arena<BufferId, bool>,
}

impl Facts<'_> {
    /// The nest that takes over some of a recurrence's writes, if any can leave it.
    fn sunk(&self, id: NestId) -> Option<Nest> {
        let nest = &self.nests.nests[id];
        let (operands, is_fixed) =
            (self.stored_operands(nest), nest.fixed_values(|buffer| self.constant[buffer]));
        // The matmuls of those, with their slices and sums.
        let is_product = nest.analyse(|node, is_product| match (node.op(), node.args()) {
            (Some(Op::MatMul), &[left, matrix]) => operands.contains_key(&left) && is_fixed[matrix],
            (Some(Op::Slice { .. } | Op::Binary(Binary::Add)), args) => {
                args.iter().all(|&arg| is_product[arg])
            }
            _ => false,
        });
        let can_wait = |write: &Write| {
            let readers = &self.readers[write.target.buffer];
            is_product[write.value]
                && nest.cell[write.value].shape.width() >= NARROWEST_RESULT
                && readers.iter().all(|reader| !self.follows(reader.nest, id))
        };
        let staying =
            nest.needed(nest.writes.iter().filter(|write| !can_wait(write)).map(|it| it.value), |_| true);
        let products = |write: &Write| {
            let needed = nest.needed([write.value], |value| !operands.contains_key(&value));
            Vec::from_iter(needed.into_iter().filter(|&value| is_product[value]))
        };
        let can_leave =
            |write: &&Write| can_wait(write) && products(write).iter().all(|it| !staying.contains(it));
        let leaving = Vec::from_iter(nest.writes.iter().filter(can_leave));
        (!leaving.is_empty()).then_some(())?;

        // A copy of the cell, of which pruning will leave what these writes need.
        let (mut cell, mut new_ids) = (Cell::default(), Arena::<NodeId, NodeId>::default());
        for (value, node) in nest.cell.iter() {
            let Some(&Stored { write, start }) = operands.get(&value) else {
                new_ids.push(cell.push(node.renumbered(|arg| new_ids[arg])));
                continue;
            };
            let (whole, width) = (&nest.cell[write.value], node.shape.width());
            let read =
                cell.push(Node { kind: NodeKind::Read(Source::At(write.target.clone())), ..whole.clone() });
            let slice = NodeKind::Op(Op::Slice { start, width }, vec![read]);
            new_ids.push(if value == write.value {
                read
            } else {
                cell.push(Node { kind: slice, ..node.clone() })
            });
        }
        let writes = leaving.into_iter().map(|write| Write { value: new_ids[write.value], ..write.clone() });
        Some(Nest { axes: nest.axes.clone(), cell, writes: writes.collect(), ..Nest::default() })
    }

    /// The wide values that are stored for list reductions, and the parts that they are joined from.
    fn stored_operands<'n>(&self, nest: &'n Nest) -> HashMap<NodeId, Stored<'n>> {
        let is_summed = |reader: &Reader| self.nests.nests[reader.nest].list_reduction().is_some();
        let mut found = HashMap::new();
        for write in &nest.writes {
            let node = &nest.cell[write.value];
            if node.shape.width() < NARROWEST_OPERAND
                || !self.readers[write.target.buffer].iter().any(is_summed)
            {
                continue;
            }
            let (parts, mut start) = (if node.op() == Some(&Op::Concat) { node.args() } else { &[] }, 0);
            for &part in parts {
                found.entry(part).or_insert(Stored { write, start });
                start += nest.cell[part].shape.width();
            }
            found.insert(write.value, Stored { write, start: 0 });
        }
        found
    }

    /// Whether a nest is, or leads to, a recurrence that could run in step with its producer.
    fn follows(&self, consumer: NestId, producer: NestId) -> bool {
        let mut between =
            self.dependences.iter().filter(|it| (it.producer, it.consumer) == (producer, consumer));
        let mut onward = self.dependences.iter().filter(|it| it.producer == consumer);
        self.graph.needs(producer, consumer)
            || between.all(Dependence::is_in_step)
                && (self.graph.is_recurrent(consumer) || onward.any(|it| self.follows(it.consumer, consumer)))
    }
}
