//! How one call lays its buffers out.

use wavefold_ir::nests::{Access, BufferId, Node};
use wavefold_ir::schedule::{Aliases, Place, Stage};
use wavefold_ir::{Affine, Arena, Sizes, Type, dot};

use super::adapt::{Adapted, View};
use super::packing::Formats;
use crate::kernels::{Format, Packing, Vectors};
use crate::memory::LINE;

pub(crate) struct Storage<'a> {
    pub schedule: &'a Adapted,
    pub sizes: &'a Sizes,
    pub vectors: Vectors,
    pub formats: &'a Formats,
    /// The hyperplanes that each ring keeps, which may be more than the schedule needs.
    pub windows: Arena<BufferId, usize>,
    pub aliases: Aliases,
}

/// Where a tensor starts, in words.
pub(crate) struct Address {
    pub buffer: BufferId,
    pub offset: Affine,
    /// For a ring, its hyperplane, its window, and the distance between its slots.
    pub ring: Option<(Affine, i64, i64)>,
    /// The words from there on that may be touched, in each piece if it has several.
    pub length: usize,
    pub pieces: Option<Pieces>,
}

/// The parts of a tensor that does not lie in one.
#[derive(Clone, Copy)]
pub(crate) struct Pieces {
    pub count: usize,
    /// In words.
    pub distance: i64,
}

impl<'a> Storage<'a> {
    pub fn new(schedule: &'a Adapted, sizes: &'a Sizes, vectors: Vectors, formats: &'a Formats) -> Self {
        let windows = schedule.rings.map(|ring| ring.as_ref().map_or(1, |ring| ring.window));
        Self { schedule, sizes, vectors, formats, windows, aliases: Aliases::default() }
    }

    /// If all that a stage does is to join whole temporaries into an output, puts them there instead, and says so.
    pub fn elide_concat(&mut self, stage: &Stage, is_written: impl Fn(BufferId) -> bool) -> bool {
        let [member] = stage.members()[..] else { return false };
        let is_whole = |buffer: BufferId| {
            is_written(buffer)
                && self.schedule.rings[buffer].is_none()
                && self.schedule.views.hosts().all(|host| host != buffer)
        };
        self.aliases.elide_copy(&self.schedule.nests, member.nest, is_whole)
    }

    pub fn holds_packed(&self, node: &Node) -> bool {
        node.source()
            .is_some_and(|source| source.accesses().any(|access| self.formats[access.buffer].is_some()))
    }

    /// That of a matrix, packed or not.
    pub fn format(&self, node: &Node) -> Format {
        let first = node.source().and_then(|source| source.accesses().next());
        first.and_then(|access| self.formats[access.buffer]).unwrap_or(Format::Floats)
    }

    /// The words in a buffer that is not packed; saturates instead of overflowing.
    pub fn words(&self, buffer: BufferId) -> usize {
        let Some(ring) = &self.schedule.rings[buffer] else { return self.schedule.words(buffer, self.sizes) };
        let least = self.schedule.elements(buffer, self.sizes);
        let tensors = least / ring.window / self.schedule.nests.buffers[buffer].ty.shape.elements().max(1);
        tensors.saturating_mul(self.windows[buffer]).saturating_mul(self.tensor_length(buffer))
    }

    /// The words that a tensor takes up. In a ring that is whole cache lines, so that threads share none.
    pub fn tensor_length(&self, buffer: BufferId) -> usize {
        let Type { shape, dtype, .. } = &self.schedule.nests.buffers[buffer].ty;
        let words = shape.elements() * dtype.words();
        match shape.as_matrix().zip(self.formats[buffer]) {
            Some(([blocks, k, n], format)) => blocks * Packing::new(k, n, self.vectors).length_as(format),
            None if self.schedule.rings[buffer].is_some() => words.next_multiple_of(LINE),
            None => words,
        }
    }

    pub fn address(&self, access: &Access) -> Address {
        if let Some(view) = self.schedule.views.get(access.buffer) {
            return self.address_in(view, &access.index);
        }
        let Place { tensor, column } = self.aliases.locate(access);
        let column = column * self.schedule.nests.buffers[access.buffer].ty.dtype.words();
        let (buffer, mut coordinates) = (tensor.buffer, self.schedule.coordinates(&tensor));
        // Each track's slots lie together, since a thread takes several steps of one track.
        if let Some(ring) = &self.schedule.rings[buffer] {
            coordinates[..ring.normal.iter().filter(|&&slope| slope != 0).count()].rotate_left(1);
        }
        let (mut offset, mut ring, mut distance) =
            (Affine::from(column as i64), None, self.tensor_length(buffer) as i64);
        for coordinate in coordinates.into_iter().rev() {
            if coordinate.wraps {
                let window = self.windows[buffer] as i64;
                ring = Some((coordinate.index, window, distance));
                distance = distance.wrapping_mul(window);
            } else {
                offset = offset + coordinate.index * distance;
                distance = distance.wrapping_mul(coordinate.extent.get(self.sizes) as i64);
            }
        }
        Address { buffer, offset, ring, length: self.tensor_length(access.buffer), pieces: None }
    }

    fn address_in(&self, view: &View, index: &[Affine]) -> Address {
        let ty = &self.schedule.nests.buffers[view.host].ty;
        let inside = |level: usize| ty.with_lists(ty.lists[level + 1..].into()).words(self.sizes) as i64;
        let strides = Vec::from_iter((0..index.len() - 1).map(inside).chain([ty.dtype.words() as i64]));
        let distance = view
            .step
            .iter()
            .zip(&strides)
            .fold(0_i64, |sum, (step, &stride)| sum.wrapping_add(step.wrapping_mul(stride)));
        Address {
            buffer: view.host,
            offset: dot(&strides, index),
            ring: None,
            length: view.width * ty.dtype.words(),
            pieces: (view.pieces > 1).then_some(Pieces { count: view.pieces, distance }),
        }
    }
}
