//! Index maps with the sizes of a call filled in, so that finding a tensor takes a few multiplications.

use wavefold_ir::nests::{Access, BufferId, Source};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Affine, Arena, Sizes, Var};

use super::memory::{LINE, Memory};
use super::product::packed_length;

/// How one call stores its buffers.
pub(super) struct Storage<'a> {
    pub schedule: &'a Schedule,
    pub sizes: &'a Sizes,
    /// The hyperplanes that each ring keeps, which may be more than the schedule needs.
    pub windows: Arena<BufferId, usize>,
    /// The rings whose tracks run on different threads. Each track's slots lie together, on cache lines of their own.
    pub is_spread: Arena<BufferId, bool>,
    pub is_packed: &'a Arena<BufferId, bool>,
    pub panel: usize,
}

impl Storage<'_> {
    /// The numbers in a buffer that is not packed; saturates instead of overflowing.
    pub fn elements(&self, buffer: BufferId) -> usize {
        let least = self.schedule.elements(buffer, self.sizes);
        let Some(ring) = &self.schedule.rings[buffer] else { return least };
        let tensors = least / ring.window / self.tensor_length(buffer).max(1);
        tensors.saturating_mul(self.windows[buffer]).saturating_mul(self.pitch(buffer))
    }

    /// The distance between neighbouring tensors. Processors fetch cache lines in pairs.
    fn pitch(&self, buffer: BufferId) -> usize {
        self.tensor_length(buffer).next_multiple_of(if self.is_spread[buffer] { 2 * LINE } else { 1 })
    }

    fn tensor_length(&self, buffer: BufferId) -> usize {
        let shape = &self.schedule.nests.buffers[buffer].ty.shape;
        let packed = shape.as_matrix().filter(|_| self.is_packed[buffer]);
        packed.map_or(shape.elements(), |matrix| packed_length(matrix, self.panel))
    }
}

/// A function of a point.
pub(super) struct Function {
    constant: i64,
    axes: Vec<(usize, i64)>,
    /// The divisions and look-ups, if there are any.
    rest: Option<Affine>,
}

impl Function {
    fn new(function: &Affine, sizes: &Sizes) -> Self {
        let (mut fixed, mut axes, mut rest) = (Affine::from(function.offset()), Vec::new(), None);
        for (var, factor) in function.terms() {
            let term = Affine::from(var.clone()) * factor;
            match var {
                Var::Axis(axis) => axes.push((*axis, factor)),
                _ if term.is_uniform() => fixed = fixed + term,
                _ => rest = Some(term + rest.unwrap_or_default()),
            }
        }
        Self { constant: fixed.at(&[], sizes), axes, rest }
    }

    #[inline(always)]
    fn at(&self, point: &[i64], sizes: &Sizes) -> i64 {
        let start = self.constant.wrapping_add(self.rest.as_ref().map_or(0, |rest| rest.at(point, sizes)));
        self.axes
            .iter()
            .fold(start, |sum, &(axis, factor)| sum.wrapping_add(factor.wrapping_mul(point[axis])))
    }

    /// What a step along an axis adds, if that is always the same.
    fn slope(&self, along: Option<usize>) -> Option<i64> {
        let is_linear = self.rest.iter().flat_map(Affine::axes).all(|axis| Some(axis) != along);
        let factor = self.axes.iter().find(|(axis, _)| Some(*axis) == along).map_or(0, |&(_, factor)| factor);
        is_linear.then_some(factor)
    }
}

/// Where the tensor of each point lies.
pub(super) enum Route {
    At(Place),
    Pick { index: Function, options: Vec<Route>, otherwise: Box<Route> },
}

pub(super) struct Place {
    buffer: BufferId,
    length: usize,
    offset: Function,
    /// A ring's hyperplane, its window, and the distance between its slots.
    ring: Option<(Function, i64, i64)>,
    /// The distance between the points of a tile, if it is constant.
    stride: Option<i64>,
}

impl Route {
    /// `along` is the axis of the tiles.
    pub fn new(source: &Source, along: Option<usize>, storage: &Storage) -> Self {
        let route = |source| Self::new(source, along, storage);
        match source {
            Source::At(access) => Self::to(access, along, storage),
            Source::Pick { index, options, otherwise } => Self::Pick {
                index: Function::new(index, storage.sizes),
                options: options.iter().map(route).collect(),
                otherwise: Box::new(route(otherwise)),
            },
        }
    }

    pub fn to(access: &Access, along: Option<usize>, storage: &Storage) -> Self {
        let (buffer, sizes, length) = (access.buffer, storage.sizes, storage.tensor_length(access.buffer));
        let (mut offset, mut ring, mut distance) = (Affine::default(), None, storage.pitch(buffer) as i64);
        let mut coordinates = storage.schedule.coordinates(access);
        coordinates.rotate_left(usize::from(storage.is_spread[buffer]));
        for coordinate in coordinates.into_iter().rev() {
            if coordinate.wraps {
                let window = storage.windows[buffer] as i64;
                ring = Some((Function::new(&coordinate.index, sizes), window, distance));
                distance = distance.wrapping_mul(window);
            } else {
                offset = offset + coordinate.index * distance;
                distance = distance.wrapping_mul(coordinate.extent.get(sizes) as i64);
            }
        }
        let offset = Function::new(&offset, sizes);
        let is_in_one_slot = ring.as_ref().is_none_or(|(slot, ..)| slot.slope(along) == Some(0));
        let stride = offset.slope(along).filter(|_| is_in_one_slot);
        Self::At(Place { buffer, length, offset, ring, stride })
    }

    /// Whether the tensors of a tile always lie one stride apart.
    pub fn is_strided(&self, along: Option<usize>) -> bool {
        match self {
            Self::At(place) => place.stride.is_some(),
            Self::Pick { index, options, otherwise } => {
                index.slope(along) == Some(0)
                    && options.iter().chain([&**otherwise]).all(|route| route.is_strided(along))
            }
        }
    }

    /// The address and the stride of the tensors of `count` points. More than one needs a strided route.
    #[inline(always)]
    pub fn find(&self, point: &[i64], count: usize, sizes: &Sizes, memory: &Memory) -> (*mut f32, isize) {
        let mut route = self;
        let place = loop {
            match route {
                Self::At(place) => break place,
                Self::Pick { index, options, otherwise } => {
                    let chosen = usize::try_from(index.at(point, sizes)).ok().and_then(|at| options.get(at));
                    route = chosen.unwrap_or(otherwise);
                }
            }
        };
        let mut start = place.offset.at(point, sizes);
        if let Some((hyperplane, window, distance)) = &place.ring {
            let hyperplane = hyperplane.at(point, sizes);
            start += distance * if *window == 2 { hyperplane & 1 } else { hyperplane.rem_euclid(*window) };
        }
        let stride = place.stride.filter(|_| count > 1).unwrap_or(0);
        (memory[place.buffer].tensors(start, stride, count, place.length), stride as isize)
    }
}
