//! Finds the recurrences that only add up their terms or take the largest, such as a mean over a signal. Their steps can
//! be the rows of a tile, which one kernel then combines in order.

use wavefold_ir::nests::{Access, Carry, Nest, NodeId, Source, Write};
use wavefold_ir::schedule::{Member, Schedule};
use wavefold_ir::{Affine, Binary, DType, Op};

/// A carry that only meets one term at each step, and of which only the end is stored.
pub(crate) struct Fold<'a> {
    pub read: NodeId,
    pub next: NodeId,
    pub op: Binary,
    pub term: NodeId,
    pub initial: &'a Source,
    pub target: &'a Access,
}

/// The folds of a member, if those are all that it carries.
pub(super) fn folds<'a>(member: &Member, schedule: &'a Schedule) -> Option<Vec<Fold<'a>>> {
    let (nest, sweep) = (&schedule.nests.nests[member.nest], member.sweep?);
    let is_own = |access: &Access| nest.writes.iter().any(|write| write.target.buffer == access.buffer);
    let own_reads = nest.sources().flat_map(Source::accesses).filter(|access| is_own(access));
    let rings = nest.writes.iter().filter(|write| schedule.rings[write.target.buffer].is_some());
    let count = nest.carries.len();
    (member.normal.iter().sum::<i64>() == 1 && own_reads.count() == count && rings.count() == count)
        .then_some(())?;
    nest.carries.iter().map(|carry| fold(nest, carry, sweep)).collect()
}

fn fold<'a>(nest: &'a Nest, carry: &'a Carry, sweep: usize) -> Option<Fold<'a>> {
    let (&Carry { read, next, ref initial, .. }, node) = (carry, &nest.cell[carry.next]);
    let &Op::Binary(op @ (Binary::Add | Binary::Max | Binary::Min)) = node.op()? else { return None };
    let term = node.args()[1 - node.args().iter().position(|&arg| arg == read)?];
    let uses = |value| {
        let args = nest.cell.values().flat_map(|node| node.args().iter().copied());
        args.chain(nest.writes.iter().map(|write| write.value)).filter(|&used| used == value).count()
    };
    let last = [(sweep, Affine::from(nest.axes[sweep].extent) - 1)];
    let is_end = |write: &&Write| write.value == next && write.only_at == last;
    let target = &nest.writes.iter().find(is_end)?.target;
    let is_row = node.dtype == DType::F32 && node.shape.rows() == 1 && node.shape.width() > 0;
    let is_alone = (carry.axis, carry.distance) == (sweep, 1) && (uses(read), uses(next)) == (1, 2);
    let stays = target.index.iter().all(|index| index.axes().all(|axis| axis != sweep));
    (is_row && is_alone && stays && nest.cell[term].shape.width() == node.shape.width()).then_some(Fold {
        read,
        next,
        op,
        term,
        initial,
        target,
    })
}
