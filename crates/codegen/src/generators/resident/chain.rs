//! Sees a wavefront as a chain of layers, in which each needs only itself and the one below.

use std::collections::BTreeMap;
use std::ops::Range;

use wavefold_ir::nests::{BufferId, Lookup, Nest, NestId, NodeId, NodeKind, Source, Write};
use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Affine, Arena, DType, Extent, Op, ensure, replacing};

use super::heads::HeadView;
use super::mention;
use crate::cell::matmuls::packable;
use crate::context::{Context, reduction_beyond_f32};

#[derive(Clone, Debug)]
pub(super) struct Chain {
    pub cells: Vec<Cell>,
    pub runs: Vec<Run>,
    pub length: Extent,
    /// The extents that span the batch.
    pub batch: Vec<Extent>,
    /// Each has groups of its own.
    pub heads: usize,
}

/// A nest, whose layers follow each other in the chain.
#[derive(Clone, Debug)]
pub(super) struct Cell {
    pub nest: NestId,
    pub view: HeadView,
    pub member: Member,
    /// The writes that something outside the chain reads.
    pub results: Vec<Write>,
    pub time: usize,
    pub layer_axis: Option<usize>,
    pub rows: Vec<usize>,
    pub layers: Range<usize>,
    pub reads: BTreeMap<NodeId, Read>,
    /// A ragged row's length, if it is only compared with positions, so that 32 bits of it are enough.
    pub short_length: Option<NodeId>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Read {
    /// The same for all rows and steps.
    Constant,
    /// What the layer computed as `next` one step earlier.
    Carry { next: NodeId, initial: Source },
    /// The step's position in a ragged row.
    Position,
    /// New at each iteration: from the layer below where its run says so, and otherwise from this memory.
    Stream(Option<Source>),
}

/// Layers of one cell that get their streams in the same way.
#[derive(Clone, Debug)]
pub(super) struct Run {
    pub cell: usize,
    pub layers: Range<usize>,
    /// The streams that come from the layer below, with its cell and value.
    pub feeds: BTreeMap<NodeId, (usize, NodeId)>,
}

/// Where one layer finds a read that is no carry along time.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Memory,
    Below(usize, NodeId),
}

/// The writer of each buffer that the wavefront itself fills.
type Writers = Arena<BufferId, Option<(NestId, NodeId)>>;

impl Chain {
    /// The chain, or what stands in its way.
    pub fn new(context: &Context, wavefront: &Wavefront, heads: usize) -> Result<Self, String> {
        let nests = &context.schedule.nests;
        let writers =
            nests.writers().map(|writer| writer.filter(|(nest, _)| wavefront.member(*nest).is_some()));
        let mut cells: Vec<Cell> = Vec::new();
        for member in &wavefront.members {
            let first_layer = cells.last().map_or(0, |cell| cell.layers.end);
            cells.push(Cell::new(context, wavefront, member, &writers, first_layer, heads)?);
        }
        let extents = |cell: &Cell| {
            let axes = &nests.nests[cell.nest].axes;
            (axes[cell.time].extent, cell.rows.iter().map(|&axis| axes[axis].extent).collect::<Vec<_>>())
        };
        let (length, batch) = extents(&cells[0]);
        ensure!(
            cells.iter().all(|cell| extents(cell) == (length, batch.clone())),
            "its layers differ in length or batch"
        );

        let mut runs: Vec<Run> = Vec::new();
        for index in 0..cells.len() {
            let nest = &nests.nests[cells[index].nest];
            let mut feeds = vec![BTreeMap::new(); cells[index].layers.len()];
            for (id, node) in nest.cell.iter() {
                let Some(source) = node.source().filter(|_| cells[index].view.is_row[id]) else { continue };
                if let Some(carried) = cells[index].carried(nest, id, &writers) {
                    cells[index].reads.insert(id, carried);
                    continue;
                }
                let name = || mention(context, nest, id);
                let unsuitable =
                    || format!("{} comes neither from the previous step nor from the layer below", name());
                let origins =
                    (0..feeds.len()).map(|own_layer| origin(&cells, index, own_layer, source, &writers));
                let origins: Vec<_> = origins.collect::<Option<_>>().ok_or_else(unsuitable)?;
                let read = cells[index].classify(source, &origins, &writers);
                cells[index].reads.insert(id, read);
                for (feeds, origin) in feeds.iter_mut().zip(origins) {
                    if let Origin::Below(cell, value) = origin {
                        ensure!(
                            node.dtype == DType::F32,
                            "{} passes between layers as {}",
                            name(),
                            node.dtype
                        );
                        ensure!(heads == 1, "{} passes between layers that have heads", name());
                        feeds.insert(id, (cell, value));
                    }
                }
            }
            for (layer, feeds) in cells[index].layers.clone().zip(feeds) {
                match runs.last_mut().filter(|run| run.cell == index && run.feeds == feeds) {
                    Some(run) => run.layers.end += 1,
                    None => runs.push(Run { cell: index, layers: layer..layer + 1, feeds }),
                }
            }
        }
        Ok(Self { cells, runs, length, batch, heads })
    }

    pub fn layers(&self) -> usize {
        self.cells.last().map_or(0, |cell| cell.layers.end)
    }

    /// Whether any layer of a cell gets a stream from the one below.
    pub fn is_fed(&self, cell: usize, stream: NodeId) -> bool {
        self.runs.iter().any(|run| run.cell == cell && run.feeds.contains_key(&stream))
    }

    /// The values that a cell hands to the layer above.
    pub fn handed_over(&self, cell: usize) -> impl Iterator<Item = NodeId> {
        self.fed_by(cell).flat_map(|run| run.feeds.values().map(|&(_, value)| value))
    }

    /// The runs that a cell hands values to.
    pub fn fed_by(&self, cell: usize) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(move |run| run.feeds.values().any(|&(below, _)| below == cell))
    }
}

impl Cell {
    fn new(
        context: &Context,
        wavefront: &Wavefront,
        member: &Member,
        writers: &Writers,
        first_layer: usize,
        heads: usize,
    ) -> Result<Self, String> {
        let nest: &Nest = &context.schedule.nests.nests[member.nest];
        let time = member.sweep.ok_or("a part of it takes no steps")?;
        let (rows, others) = member.rows_and_cells(&context.schedule.nests);
        let layers = match others.iter().map(|&axis| nest.axes[axis].extent).collect::<Vec<_>>()[..] {
            [] => 1,
            [Extent::Fixed(layers)] => layers,
            _ => return Err("its matrices differ between rows, or its depth is not fixed".into()),
        };
        let is_of_layer = |axis: &usize| others.contains(axis) || member.bound.contains(axis);
        for (matmul, _, matrix) in nest.matmuls() {
            let (dtype, name) = (nest.cell[matmul].dtype, || mention(context, nest, matrix));
            ensure!(dtype == DType::F32, "the matrix {} is {dtype}", name());
            let stays = packable(context, nest, matmul).is_some_and(|axes| axes.iter().all(is_of_layer));
            ensure!(stays, "the matrix {} is not a weight of its layer", name());
        }
        for (id, node) in nest.cell.iter() {
            let name = || mention(context, nest, id);
            match &node.kind {
                NodeKind::Lookup(Lookup { source, .. }) => {
                    ensure!(
                        is_outside(source, writers) && source.axes().iter().all(is_of_layer),
                        "{} is looked up in a list that differs by row or by step",
                        name()
                    );
                }
                NodeKind::Op(Op::Gather | Op::Scatter { .. } | Op::RunningSum { .. } | Op::ArgSort, _) => {
                    return Err(format!("{} mixes the columns of a row", name()));
                }
                _ => {}
            }
        }
        if let Some(reduction) = reduction_beyond_f32(&context.schedule.nests, nest) {
            return Err(format!("{} is a reduction that f32 cannot hold", mention(context, nest, reduction)));
        }
        let nests = &context.schedule.nests;
        let is_result = |write: &&Write| {
            let outside = nests.nests.iter().filter(|(id, _)| wavefront.member(*id).is_none());
            let mut read = outside.flat_map(|(_, nest)| nest.sources()).flat_map(Source::accesses);
            let buffer = write.target.buffer;
            !context.buffers.repeats_output(buffer)
                && (!nests.is_temporary(buffer) || read.any(|access| access.buffer == buffer))
        };
        Ok(Self {
            nest: member.nest,
            view: HeadView::new(context, nest, heads)?,
            member: member.clone(),
            results: nest.writes.iter().filter(is_result).cloned().collect(),
            time,
            layer_axis: others.first().copied(),
            rows,
            layers: first_layer..first_layer + layers,
            reads: BTreeMap::new(),
            short_length: None,
        })
    }

    /// The size in memory of each number of a stream.
    pub fn element_bytes(&self, context: &Context, stream: NodeId) -> usize {
        let (nests, node) = (&context.schedule.nests, &context.schedule.nests.nests[self.nest].cell[stream]);
        let access = node.source().and_then(Source::as_access);
        access.map_or(node.dtype.held_as().bytes(), |access| {
            context.buffers.element_bytes(nests, access.buffer)
        })
    }

    /// Whether an axis has one index throughout a layer.
    pub fn is_fixed(&self, axis: usize) -> bool {
        Some(axis) == self.layer_axis || self.member.bound.contains(&axis)
    }

    /// Whether a layer makes a write at every step and in every row, or else not at all.
    pub fn stores_throughout(&self, write: &Write) -> bool {
        write.only_at.iter().all(|(axis, value)| self.is_fixed(*axis) && value.axes().count() == 0)
    }

    /// This cell's point at a layer, in the axes of `reader`, at the reader's step.
    fn point_seen_from(&self, reader: &Self, own_layer: usize) -> Vec<Affine> {
        let mut point = vec![Affine::from(own_layer as i64); self.member.normal.len()];
        point[self.time] = Affine::axis(reader.time);
        let shared =
            self.rows.iter().zip(&reader.rows).chain(self.member.bound.iter().zip(&reader.member.bound));
        shared.for_each(|(&own, &other)| point[own] = Affine::axis(other));
        point
    }

    /// A carry that can stay on chip: from each step to the next, and starting from what the wavefront does not write.
    fn carried(&self, nest: &Nest, read: NodeId, writers: &Writers) -> Option<Read> {
        let carry = nest.carry(read)?;
        (carry.axis == self.time && carry.distance == 1 && is_outside(&carry.initial, writers))
            .then(|| Read::Carry { next: carry.next, initial: carry.initial.clone() })
    }

    fn classify(&self, source: &Source, origins: &[Origin], writers: &Writers) -> Read {
        let is_constant = origins.iter().all(|origin| *origin == Origin::Memory)
            && source.axes().iter().all(|&axis| self.is_fixed(axis));
        if is_constant { Read::Constant } else { Read::Stream(in_memory(source, writers)) }
    }
}

fn is_outside(source: &Source, writers: &Writers) -> bool {
    source.accesses().all(|access| writers[access.buffer].is_none())
}

fn origin(
    cells: &[Cell],
    index: usize,
    own_layer: usize,
    source: &Source,
    writers: &Writers,
) -> Option<Origin> {
    let cell = &cells[index];
    let source = cell
        .layer_axis
        .map_or_else(|| source.clone(), |axis| source.substitute(&replacing(axis, own_layer as i64)));
    if is_outside(&source, writers) {
        return Some(Origin::Memory);
    }
    let access = source.as_access()?;
    let (nest, value) = writers[access.buffer]?;
    let below = if own_layer > 0 { index } else { index.checked_sub(1)? };
    let point =
        cells[below].point_seen_from(cell, cell.layers.start + own_layer - 1 - cells[below].layers.start);
    (nest == cells[below].nest && access.index == point).then_some(Origin::Below(below, value))
}

/// A source without the cases that the wavefront writes, for points that pick none of them.
fn in_memory(source: &Source, writers: &Writers) -> Option<Source> {
    let any = source.accesses().find(|access| writers[access.buffer].is_none())?;
    Some(source.redirect(&mut |access| {
        Source::At(if writers[access.buffer].is_none() { access } else { any }.clone())
    }))
}
