//! Has cells read numbers where they lie, in place of copies that only cut tensors apart or join them.
//!
//! ```text
//! a[i] <- slice 0..8 v1                       whole[i] <- v1
//! b[i] <- slice 8..16 v1              =>
//! v0 = (a[i] if j = 0, else b[i])             v0 = 8 numbers of whole, from 16 * i + 8 * j on
//!
//! v2 = concat x[i], x[i + 1]          =>      v2 = 16 numbers of x, from 8 * i on
//! ```
//!
//! That is how a program moves an axis between its lists and its rows, and how it takes the windows of a signal.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use wavefold_ir::nests::{
    Access, Buffer, BufferId, BufferKind, NestId, Node, NodeId, NodeKind, Source, Write,
};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Affine, Arena, Extent, Layout, Op};

use super::views::{Views, Window, undivided};
use crate::compiler::ranges::range;

struct Forwarder<'a> {
    schedule: &'a mut Schedule,
    views: &'a mut Views,
    /// How many accesses read each buffer.
    reads: HashMap<BufferId, usize>,
    /// The buffers that a look-up or a list reduction reads, which take only whole tensors.
    must_exist: HashSet<BufferId>,
    /// The buffers of carries.
    states: HashSet<BufferId>,
    /// Where the tensors of a buffer are read instead, with its indices as the axes.
    forwarded: HashMap<BufferId, Source>,
}

/// Some consecutive numbers of a value.
#[derive(Clone, Copy)]
struct Part {
    of: NodeId,
    start: usize,
}

/// Leaves the copies in place, with no readers.
pub(super) fn forward(schedule: &mut Schedule, views: &mut Views) {
    let (mut reads, mut must_exist, mut order) = (HashMap::new(), HashSet::new(), Vec::new());
    for stage in &schedule.run {
        for member in stage.members() {
            let nest = &schedule.nests.nests[member.nest];
            order.push((member.nest, matches!(stage, Stage::Wavefront(_))));
            for node in nest.cell.values() {
                for access in node.memory().into_iter().flat_map(Source::accesses) {
                    *reads.entry(access.buffer).or_default() += 1;
                    if node.source().is_none() || nest.list_reduction().is_some() {
                        must_exist.insert(access.buffer);
                    }
                }
            }
        }
    }
    let states =
        schedule.nests.nests.values().flat_map(|nest| &nest.carries).map(|carry| carry.buffer).collect();
    let mut forwarder = Forwarder { schedule, views, reads, must_exist, states, forwarded: HashMap::new() };
    for (nest, runs_once) in order {
        if forwarder.schedule.nests.nests[nest].list_reduction().is_none() {
            let sources = forwarder.resolve(nest);
            if runs_once {
                forwarder.forward_writes(nest, &sources);
            }
        }
    }
}

impl Forwarder<'_> {
    /// Rewrites the reads and joins of a cell, and returns the source that holds each value, if one does.
    fn resolve(&mut self, nest: NestId) -> Arena<NodeId, Option<Source>> {
        let (mut cell, extents) =
            (self.schedule.nests.nests[nest].cell.clone(), self.schedule.nests.nests[nest].extents());
        let mut sources: Arena<NodeId, Option<Source>> = Arena::default();
        for id in cell.ids() {
            let args: Option<Vec<_>> = cell[id].args().iter().map(|&arg| sources[arg].as_ref()).collect();
            let nests = &mut self.schedule.nests;
            let source = match (&cell[id].kind, part(&cell, id), args) {
                (NodeKind::Read(source), ..) => Some(self.redirected(source, &extents)),
                (_, Some(Part { start, .. }), Some(args)) => {
                    let width = cell[id].shape.elements();
                    self.views.combine(&args, nests, &|mut whole| whole.pop()?.slice(start, width))
                }
                (NodeKind::Op(Op::Concat, _), _, Some(args)) if cell[id].shape.rows() == 1 => {
                    self.views.combine(&args, nests, &Window::concat)
                }
                _ => None,
            };
            // A slice costs nothing where it is.
            if let Some(source) = source.as_ref().filter(|_| part(&cell, id).is_none()) {
                cell[id].kind = NodeKind::Read(source.clone());
            }
            sources.push(source.filter(|source| cell[id].shape.elements() > 0 && self.is_whole(source)));
        }
        let nest = &mut self.schedule.nests.nests[nest];
        nest.cell = cell;
        nest.update_carries();
        sources
    }

    /// Whether all that it reads is complete before its stage, and lasts.
    fn is_whole(&self, source: &Source) -> bool {
        let is_ring = |buffer| self.schedule.rings.get(buffer).is_some_and(Option::is_some);
        source.accesses().all(|access| !is_ring(access.buffer) && !self.states.contains(&access.buffer))
    }

    fn redirected(&mut self, source: &Source, extents: &[Extent]) -> Source {
        if source.accesses().all(|access| !self.forwarded.contains_key(&access.buffer)) {
            return source.clone();
        }
        let source = source.redirect(&mut |access| match self.forwarded.get(&access.buffer) {
            Some(source) => source.substitute(&|axis| access.index[axis].clone()),
            None => Source::At(access.clone()),
        });
        self.without_even_choices(source, extents)
    }

    fn without_even_choices(&mut self, source: Source, extents: &[Extent]) -> Source {
        match source {
            Source::At(Access { buffer, index }) => {
                Source::At(Access { buffer, index: index.into_iter().map(undivided).collect() })
            }
            Source::Pick { index, mut options, otherwise } => {
                options.push(*otherwise);
                let mut options =
                    Vec::from_iter(options.into_iter().map(|it| self.without_even_choices(it, extents)));
                let is_within =
                    |range: RangeInclusive<i64>| *range.start() >= 0 && *range.end() < options.len() as i64;
                let can_merge = range(&index, extents, None).is_some_and(is_within)
                    && options.iter().all(|it| self.is_whole(it));
                let merged = can_merge.then(|| {
                    let (options, nests) = (Vec::from_iter(&options), &mut self.schedule.nests);
                    self.views.combine(&options, nests, &|windows| Window::choice(windows, &index))
                });
                merged.flatten().unwrap_or_else(|| {
                    let otherwise = options.pop().expect("it has just been added");
                    Source::pick(index, options, otherwise)
                })
            }
        }
    }

    fn forward_writes(&mut self, id: NestId, sources: &Arena<NodeId, Option<Source>>) {
        let nest = self.schedule.nests.nests[id].clone();
        let point = Affine::identity(nest.axes.len());
        let is_plain = |write: &&Write| {
            let buffer = write.target.buffer;
            write.only_at.is_empty()
                && write.target.index == point
                && self.is_whole(&Source::At(write.target.clone()))
                && matches!(
                    self.schedule.nests.buffers[buffer].kind,
                    BufferKind::Temporary | BufferKind::Export
                )
        };
        let plain = Vec::from_iter(nest.writes.iter().filter(is_plain));
        let mut parts = BTreeMap::<NodeId, Vec<(usize, &Write)>>::new();
        for &write in plain.iter().filter(|write| !self.must_exist.contains(&write.target.buffer)) {
            let buffer = write.target.buffer;
            // Gathering or choosing is done once, by the copy, if several reads would repeat it.
            let is_cheap = |source: &&Source| {
                self.reads.get(&buffer) == Some(&1) || source.complexity() == 0 && self.views.is_dense(source)
            };
            if let Some(source) = sources[write.value].as_ref().filter(is_cheap) {
                self.forwarded.insert(buffer, source.clone());
            } else if let Some(Part { of, start }) = outermost(&nest.cell, write.value) {
                parts.entry(of).or_default().push((start, write));
            }
        }
        for (value, parts) in parts {
            let elements = |value: NodeId| nest.cell[value].shape.elements();
            let covered: usize = parts.iter().map(|(_, write)| elements(write.value)).sum();
            let stored =
                plain.iter().find(|it| it.value == value && !self.forwarded.contains_key(&it.target.buffer));
            let whole = match stored {
                Some(write) => write.target.clone(),
                None if parts.len() > 1 && 2 * covered >= elements(value) => {
                    self.store(id, value, parts[0].1)
                }
                None => continue,
            };
            for (start, write) in parts {
                let slice = |mut whole: Vec<Window>| whole.pop()?.slice(start, elements(write.value));
                let source =
                    self.views.combine(&[&Source::At(whole.clone())], &mut self.schedule.nests, &slice);
                self.forwarded.extend(source.map(|source| (write.target.buffer, source)));
            }
        }
    }

    /// Stores a value in a new buffer, as a part of it is.
    fn store(&mut self, nest: NestId, value: NodeId, part: &Write) -> Access {
        let nests = &mut self.schedule.nests;
        let mut buffer = Buffer { kind: BufferKind::Export, ..nests.buffers[part.target.buffer].clone() };
        buffer.ty.shape = nests.nests[nest].cell[value].shape.clone();
        let target = Access { buffer: nests.buffers.push(buffer), index: part.target.index.clone() };
        nests.nests[nest].writes.push(Write { value, target: target.clone(), only_at: Vec::new() });
        target
    }
}

/// The numbers of its argument that a value is, if it is only a slice or a reshape.
fn part(cell: &Arena<NodeId, Node>, value: NodeId) -> Option<Part> {
    let node = &cell[value];
    let start = match node.op()? {
        &Op::Slice { start, .. } if node.shape.rows() == 1 => start,
        Op::Rearrange(layout)
            if layout.takes_same(&Layout { start: layout.start, ..Layout::dense(&node.shape) }) =>
        {
            layout.start
        }
        _ => return None,
    };
    Some(Part { of: node.args()[0], start })
}

/// The same through any number of those.
fn outermost(cell: &Arena<NodeId, Node>, value: NodeId) -> Option<Part> {
    let mut found = part(cell, value)?;
    while let Some(Part { of, start }) = part(cell, found.of) {
        found = Part { of, start: start + found.start };
    }
    Some(found)
}
