//! Finds the reductions of integers that can be done in f32, as that of an argmax can. Tuned kernels reduce nothing else.

use wavefold_ir::nests::{BufferId, Nest, Nests, NodeId};
use wavefold_ir::{Arena, DType, Op, Reduction};

use super::intervals::{ANY, Interval, WHOLE_IN_F32, cell_intervals};

/// What is known of some integers.
#[derive(Clone, Copy)]
struct Known {
    interval: Interval,
    /// Whether an f32 holds each of them.
    fits: bool,
}

/// The first reduction of a row in this cell that a kernel would get wrong if it reduced in f32.
pub(crate) fn reduction_beyond_f32(nests: &Nests, nest: &Nest) -> Option<NodeId> {
    let others = || nest.cell.iter().filter(|(_, node)| node.dtype != DType::F32);
    others().find(|(_, node)| matches!(node.op(), Some(Op::Reduce(_))))?;

    // Constants have been moved out of the cell, into earlier nests.
    let mut buffers = nests.buffers.map(|_| Known { interval: ANY, fits: false });
    for producer in nests.nests.values() {
        let known = analyse(producer, &buffers);
        producer.writes.iter().for_each(|write| buffers[write.target.buffer] = known[write.value]);
    }
    let known = analyse(nest, &buffers);
    others().find_map(|(id, node)| {
        let (Some(Op::Reduce(how)), &[row]) = (node.op(), node.args()) else { return None };
        let is_exact = match how {
            Reduction::Max => known[row].fits,
            Reduction::Sum => {
                known[row].interval.magnitude() * nest.cell[row].shape.width() as f64 <= WHOLE_IN_F32
            }
        };
        (!node.dtype.is_integer() || !is_exact).then_some(id)
    })
}

fn analyse(nest: &Nest, buffers: &Arena<BufferId, Known>) -> Arena<NodeId, Known> {
    let mut known: Arena<NodeId, Known> = Arena::default();
    for (node, &interval) in nest.cell.values().zip(cell_intervals(nest, &|it| buffers[it].interval).values())
    {
        let fits = match (node.op(), node.args(), node.source()) {
            (Some(Op::Select), &[_, yes, no], _) => known[yes].fits && known[no].fits,
            (.., Some(source)) => source.accesses().all(|access| buffers[access.buffer].fits),
            _ => interval.is_whole_in_f32(),
        };
        known.push(Known { interval, fits });
    }
    known
}
