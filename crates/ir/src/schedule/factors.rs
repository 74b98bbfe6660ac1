//! Moves the views that a sum of outer products multiplies into that sum, for a back end that can load through them.
//!
//! The gradient of a convolution's weights then reads the images, which are in memory anyway, and no windows are stored.
//!
//! ```text
//! over t: ws[t] <- windows(pad(xs[t])); ds[t] <- d        over t: ds[t] <- d
//! sum over t of ws[t]ᵀ·ds[t]                         =>   sum over t of windows(pad(xs[t]))ᵀ·ds[t]
//! ```

use std::collections::{BTreeSet, HashMap};

use super::{Schedule, Stage};
use crate::nests::{
    Access, Buffer, BufferId, BufferKind, Cell, Nest, NestId, Node, NodeId, NodeKind, Source, Write,
};
use crate::program::Summand;
use crate::{Affine, Arena, DType, Extent, Op, Type, Verify};

/// Smaller factors cost little to store.
const LARGE_FACTOR: usize = 1024;
/// The tensors that one factor may be made from.
const MOST_PARTS: usize = 8;

/// A read of a list reduction, and the value that fills its buffer.
struct Factor {
    access: Access,
    writer: NestId,
    value: NodeId,
}

/// What it takes to have a value in a sum.
#[derive(Clone, Copy)]
struct Need {
    /// The numbers that must be stored for it, and the tensors that are read.
    stored: usize,
    parts: usize,
    /// Whether the sum has the value's own node, rather than a read of where it is stored.
    is_copied: bool,
}

impl Schedule {
    /// None if no sum has such a factor. Buffers keep their ids, and new ones follow them.
    pub fn with_views_in_sums(&self) -> Option<Self> {
        let is_outer = |&id: &NestId| matches!(self.nests.nests[id].list_reduction(), Some((it, _)) if matches!(it.summand, Summand::Outer(_)));
        let sums = Vec::from_iter(self.nests.nests.ids().filter(is_outer));
        sums.iter()
            .flat_map(|&sum| self.nests.nests[sum].cell.values())
            .find_map(|read| self.factor(read))?;
        let (mut schedule, mut writers) = (self.clone(), BTreeSet::new());
        for sum in sums {
            let (mut cell, mut new_ids) = (Cell::default(), Arena::<NodeId, NodeId>::default());
            for node in self.nests.nests[sum].cell.values() {
                let copy = match schedule.factor(node) {
                    Some(factor) => {
                        writers.insert(factor.writer);
                        schedule.copy(&factor, factor.value, &schedule.needs(&factor), &mut cell)
                    }
                    None => cell.push(node.renumbered(|arg| new_ids[arg])),
                };
                new_ids.push(copy);
            }
            let nest = &mut schedule.nests.nests[sum];
            nest.writes.iter_mut().for_each(|write| write.value = new_ids[write.value]);
            nest.cell = cell;
        }
        writers.into_iter().for_each(|writer| schedule.drop_unread(writer));
        schedule.drop_idle_nests();
        Some(schedule.verified_after("views in sums"))
    }

    /// If a read is of a large view that is better made in the sum.
    fn factor(&self, read: &Node) -> Option<Factor> {
        (read.shape.rows() > 1 && read.shape.elements() >= LARGE_FACTOR && read.dtype == DType::F32)
            .then_some(())?;
        let access = read.source()?.as_access()?;
        let (writer, nest, write) = self.nests.nests.iter().find_map(|(id, nest)| {
            Some((id, nest, nest.writes.iter().find(|write| write.target.buffer == access.buffer)?))
        })?;
        let factor = Factor { access: access.clone(), writer, value: write.value };
        let is_view = !nest.cell[write.value].args().is_empty() && self.needs(&factor)[write.value].is_copied;
        (is_view && is_dense(nest, write)).then_some(factor)
    }

    fn needs(&self, factor: &Factor) -> Arena<NodeId, Need> {
        let (nest, mut needs) = (&self.nests.nests[factor.writer], Arena::<NodeId, Need>::default());
        for (id, node) in nest.cell.iter() {
            let is_kept = self.kept(factor, id).is_some_and(|buffer| buffer != factor.access.buffer);
            let own =
                Need { stored: if is_kept { 0 } else { node.shape.elements() }, parts: 1, is_copied: false };
            let sum = |of: fn(Need) -> usize| node.args().iter().map(|&arg| of(needs[arg])).sum();
            let copied = Need { stored: sum(|it| it.stored), parts: sum(|it| it.parts), is_copied: true };
            // These work along rows, so their results are often a transpose away from the order in which they are computed.
            let is_turned = |arg: &NodeId| {
                matches!(nest.cell[*arg].op(), Some(Op::MatMul | Op::Gather | Op::Scatter { .. }))
            };
            let gains = copied.stored < own.stored
                || copied.stored == own.stored && !node.args().iter().any(is_turned);
            needs.push(match (&node.kind, node.op()) {
                (NodeKind::Read(source), _) if source.accesses().all(|it| self.lasts(it.buffer)) => {
                    Need { parts: 1, ..copied }
                }
                (_, Some(Op::Constant(..))) => copied,
                (_, Some(Op::Rearrange(_) | Op::Slice { .. })) if gains => copied,
                (_, Some(Op::Concat)) if copied.stored < own.stored && copied.parts <= MOST_PARTS => copied,
                _ => own,
            });
        }
        needs
    }

    /// Whether any later stage can read a buffer. A list of temporaries may never leave the kernel that makes it.
    fn lasts(&self, buffer: BufferId) -> bool {
        let is_list = !self.nests.buffers[buffer].ty.lists.is_empty();
        self.rings[buffer].is_none() && !(is_list && self.nests.is_temporary(buffer))
    }

    /// A buffer that holds a value for as long as the factor's own does.
    fn kept(&self, factor: &Factor, value: NodeId) -> Option<BufferId> {
        let nest = &self.nests.nests[factor.writer];
        let buffers = nest
            .writes
            .iter()
            .filter(|write| write.value == value && is_dense(nest, write))
            .map(|write| write.target.buffer);
        buffers.into_iter().find(|&buffer| {
            !matches!(self.nests.buffers[buffer].kind, BufferKind::Output(_))
                && self.rings[buffer] == self.rings[factor.access.buffer]
        })
    }

    /// Adds a value of a factor's writer to the cell of its sum.
    fn copy(
        &mut self,
        factor: &Factor,
        value: NodeId,
        needs: &Arena<NodeId, Need>,
        cell: &mut Cell,
    ) -> NodeId {
        let node = self.nests.nests[factor.writer].cell[value].clone();
        let kind = match &node.kind {
            _ if !needs[value].is_copied => {
                let buffer = self.kept(factor, value).unwrap_or_else(|| self.keep(factor, value));
                NodeKind::Read(Source::At(Access { buffer, index: factor.access.index.clone() }))
            }
            NodeKind::Op(op, args) => NodeKind::Op(
                op.clone(),
                args.iter().map(|&arg| self.copy(factor, arg, needs, cell)).collect(),
            ),
            _ => NodeKind::Read(
                node.source()
                    .expect("only views and reads are copied")
                    .substitute(&|axis| factor.access.index[axis].clone()),
            ),
        };
        let known =
            cell.iter().find(|(_, other)| other.kind == kind && other.shape == node.shape).map(|(id, _)| id);
        known.unwrap_or_else(|| cell.push(Node { kind, ..node }))
    }

    fn keep(&mut self, factor: &Factor, value: NodeId) -> BufferId {
        let (nest, like) = (&mut self.nests.nests[factor.writer], &self.nests.buffers[factor.access.buffer]);
        let ty = Type { shape: nest.cell[value].shape.clone(), ..like.ty.clone() };
        let name = nest.cell[value].label.name.clone().unwrap_or_else(|| "factor".into());
        let buffer = self.nests.buffers.push(Buffer { name, ty, kind: like.kind.clone(), may_round: false });
        self.rings.push(self.rings[factor.access.buffer].clone());
        nest.writes.push(Write {
            value,
            target: Access { buffer, index: Affine::identity(nest.axes.len()) },
            only_at: Vec::new(),
        });
        buffer
    }

    /// Removes what a nest computes only for buffers that nothing reads. Those become empty.
    fn drop_unread(&mut self, id: NestId) {
        let (readers, nest) = (self.nests.readers(), &mut self.nests.nests[id]);
        let (buffers, cell) = (&mut self.nests.buffers, &nest.cell);
        nest.writes.retain(|write| {
            let buffer = &mut buffers[write.target.buffer];
            let is_needed =
                matches!(buffer.kind, BufferKind::Output(_)) || !readers[write.target.buffer].is_empty();
            let stays = is_needed || cell[write.value].can_fail() || buffer.ty.lists.is_empty();
            if !stays {
                buffer.ty.lists.fill(Extent::Fixed(0));
                self.rings[write.target.buffer] = None;
            }
            stays
        });
        let can_fail = nest.cell.ids().filter(|&value| nest.cell[value].can_fail());
        let (cell, new_ids) =
            nest.excerpt(nest.writes.iter().map(|write| write.value).chain(can_fail), &HashMap::new());
        nest.writes.iter_mut().for_each(|write| write.value = new_ids[&write.value]);
        nest.cell = cell;
        nest.update_carries();
    }

    fn drop_idle_nests(&mut self) {
        let mut new_ids = HashMap::new();
        for (id, nest) in
            std::mem::take(&mut self.nests.nests).iter().filter(|(_, nest)| !nest.cell.is_empty())
        {
            new_ids.insert(id, self.nests.nests.push(nest.clone()));
        }
        renumber(&mut self.prepare, &new_ids);
        renumber(&mut self.run, &new_ids);
    }
}

/// Whether it stores a tensor at each point.
fn is_dense(nest: &Nest, write: &Write) -> bool {
    write.only_at.is_empty() && write.target.index == Affine::identity(nest.axes.len())
}

/// Leaves out the nests that have no new id, and the stages that then have none.
fn renumber(stages: &mut Vec<Stage>, new_ids: &HashMap<NestId, NestId>) {
    stages.retain_mut(|stage| {
        match stage {
            Stage::Wavefront(wavefront) => wavefront
                .members
                .retain_mut(|member| new_ids.get(&member.nest).map(|&id| member.nest = id).is_some()),
            Stage::Loop { body, .. } => renumber(body, new_ids),
        }
        !stage.members().is_empty()
    });
}
