//! Tiles in shared memory, padded so that a warp's lanes use different banks.

use std::collections::BTreeSet;

use wavefold_ir::DType;

use super::layout::{Layout, WARP};
use crate::cuda::{Expr, exprs, held_type, wf};
use crate::emit::KernelBuilder;
use crate::tile::Axis;

const BANKS: usize = 32;
/// A shorter chunk has no room to spare, so its last step loads the inputs of its first again.
pub(super) const SHORTEST_PADDED_CHUNK: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dimension {
    /// One is filled while the other is read.
    Side,
    /// Within a chunk.
    Step,
    /// The same with room for one more, which the last step loads early and never uses.
    InputStep,
    /// Within the block, as are all that follow.
    Row,
    Element(Axis),
    /// Which of an axis's threads.
    Thread(Axis),
    /// Which of the warps that those lie in.
    Warp(Axis),
}

pub(super) struct Shape {
    pub dimensions: Vec<Dimension>,
    pub dtype: DType,
    /// The room that its last dimension takes, if that is settled.
    pub pitch: Option<usize>,
}

/// A tile that has its place.
#[derive(Clone)]
pub(super) struct SharedTile {
    pointer: Expr,
    strides: Vec<(Dimension, usize)>,
}

/// Hands out a block's shared memory.
pub(super) struct Allocator {
    pub used_bytes: usize,
    /// What padding may still take.
    pub spare_bytes: usize,
}

impl Dimension {
    pub fn length(self, layout: &Layout, chunk: usize) -> usize {
        match self {
            Self::Side => 2,
            Self::Step => chunk,
            Self::InputStep => chunk + usize::from(chunk >= SHORTEST_PADDED_CHUNK),
            Self::Row => layout.choice.rows,
            Self::Element(axis) => layout.of(axis).span(),
            Self::Thread(axis) => layout.of(axis).threads,
            Self::Warp(axis) => layout.of(axis).threads / layout.of(axis).lanes(),
        }
    }

    /// Where along it a lane of the first warp has its first register.
    fn of_lane(self, layout: &Layout, lane: usize) -> usize {
        let digit = |axis| lane / layout.of(axis).apart % layout.of(axis).lanes();
        match self {
            Self::Side | Self::Step | Self::InputStep | Self::Warp(_) => 0,
            Self::Row => lane / layout.owner_threads(),
            Self::Element(axis) => digit(axis) * layout.of(axis).run,
            Self::Thread(axis) => digit(axis),
        }
    }
}

impl Shape {
    pub const ALIGNMENT: usize = 16;

    /// Without the padding that it could do without.
    pub fn bytes(&self, layout: &Layout, chunk: usize) -> usize {
        let lengths = self.dimensions.iter().map(|&dimension| self.room(dimension, layout, chunk));
        lengths.fold(self.dtype.held_as().bytes(), usize::saturating_mul)
    }

    fn room(&self, dimension: Dimension, layout: &Layout, chunk: usize) -> usize {
        let pitch = self.pitch.filter(|_| self.dimensions.last() == Some(&dimension));
        pitch.unwrap_or_else(|| dimension.length(layout, chunk))
    }

    /// The stride of each dimension, and the numbers in all. Padding keeps runs of four aligned.
    fn strides(&self, layout: &Layout, chunk: usize, may_pad: bool) -> (Vec<(Dimension, usize)>, usize) {
        let (run, grain) = match self.dimensions.last() {
            Some(&Dimension::Element(axis)) => {
                (layout.of(axis).run, 1 << (layout.of(axis).span() | 4).trailing_zeros())
            }
            _ => (1, 1),
        };
        let (mut strides, mut size, mut places) = (Vec::new(), 1, [0; WARP]);
        for &dimension in self.dimensions.iter().rev() {
            let moved = |stride: usize| {
                std::array::from_fn(|lane| places[lane] + dimension.of_lane(layout, lane) * stride)
            };
            let varies = may_pad && !strides.is_empty() && dimension.of_lane(layout, WARP - 1) > 0;
            let options = (size..size + if varies { BANKS } else { 1 }).step_by(grain);
            let stride = options.min_by_key(|&stride| turns(&moved(stride), run)).unwrap_or(size);
            (places, size) = (moved(stride), stride * self.room(dimension, layout, chunk));
            strides.insert(0, (dimension, stride));
        }
        (strides, size)
    }
}

/// How many turns a warp takes to reach runs at these places. As many lanes go together as fill the banks.
fn turns(places: &[usize; WARP], run: usize) -> usize {
    let each = places.chunks(BANKS / run).map(|lanes| {
        let mut counts = [0; BANKS];
        BTreeSet::from_iter(lanes).into_iter().for_each(|place| counts[place % BANKS] += 1);
        counts.into_iter().max().unwrap_or(0)
    });
    each.sum()
}

impl Allocator {
    pub fn place(
        &mut self,
        code: &mut KernelBuilder,
        name: &str,
        shape: &Shape,
        layout: &Layout,
        chunk: usize,
    ) -> SharedTile {
        let (plain_bytes, number_bytes) = (shape.bytes(layout, chunk), shape.dtype.held_as().bytes());
        let fits = |(_, size): &(_, usize)| size * number_bytes - plain_bytes <= self.spare_bytes;
        let padded = Some(shape.strides(layout, chunk, shape.pitch.is_none())).filter(fits);
        let (strides, size) = padded.unwrap_or_else(|| shape.strides(layout, chunk, false));
        let pointer = wf("tile").of(exprs![held_type(shape.dtype)]).call(exprs![self.used_bytes]);
        self.spare_bytes -= size * number_bytes - plain_bytes;
        self.used_bytes += (size * number_bytes).next_multiple_of(Shape::ALIGNMENT);
        SharedTile { pointer: code.constant(&format!("{name} tile"), pointer), strides }
    }
}

impl SharedTile {
    fn offset(&self, mut index: impl FnMut(Dimension) -> Expr) -> Expr {
        self.strides.iter().fold(Expr::Int(0), |sum, &(dimension, stride)| sum + index(dimension) * stride)
    }

    pub fn at(&self, index: impl FnMut(Dimension) -> Expr) -> Expr {
        self.pointer.at(self.offset(index))
    }

    pub fn address(&self, index: impl FnMut(Dimension) -> Expr) -> Expr {
        &self.pointer + self.offset(index)
    }

    pub fn dimensions(&self) -> impl Iterator<Item = Dimension> + '_ {
        self.strides.iter().map(|&(dimension, _)| dimension)
    }
}
