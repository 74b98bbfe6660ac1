//! Index maps with the sizes of a call filled in, so that finding a tensor takes a few multiplications, and finding
//! that of the next step one addition.

use std::ptr::null_mut;

use wavefold_ir::nests::{Access, BufferId, Source};
use wavefold_ir::{Affine, Sizes, Var};

use crate::memory::Memory;
use crate::order::Loops;
use crate::storage::{Address, Storage};

/// A function of a point.
pub(crate) struct Function {
    constant: i64,
    axes: Vec<(usize, i64)>,
    /// The divisions and look-ups, if there are any.
    rest: Option<Affine>,
    /// What the next row of a tile adds and what the next step does, where that is always the same.
    by_row: Option<i64>,
    by_step: Option<i64>,
}

impl Function {
    fn new(function: &Affine, loops: &Loops, sizes: &Sizes) -> Self {
        let (mut fixed, mut axes, mut rest) = (Affine::from(function.offset()), Vec::new(), None);
        for (var, factor) in function.terms() {
            let term = Affine::from(var.clone()) * factor;
            match var {
                Var::Axis(axis) => axes.push((*axis, factor)),
                _ if term.is_uniform() => fixed = fixed + term,
                _ => rest = Some(term + rest.unwrap_or_default()),
            }
        }
        let [by_row, by_step] = [loops.along, loops.member.sweep].map(|along| {
            let is_linear = rest.iter().flat_map(Affine::axes).all(|axis| Some(axis) != along);
            is_linear
                .then(|| axes.iter().find(|(axis, _)| Some(*axis) == along).map_or(0, |&(_, factor)| factor))
        });
        Self { constant: fixed.at(&[], sizes), axes, rest, by_row, by_step }
    }

    #[inline(always)]
    fn at(&self, point: &[i64], sizes: &Sizes) -> i64 {
        let start = self.constant.wrapping_add(self.rest.as_ref().map_or(0, |rest| rest.at(point, sizes)));
        self.axes
            .iter()
            .fold(start, |sum, &(axis, factor)| sum.wrapping_add(factor.wrapping_mul(point[axis])))
    }
}

/// Where the tensor of each point lies.
pub(crate) enum Route {
    At(Place),
    Pick { index: Function, options: Vec<Route>, otherwise: Box<Route> },
}

pub(crate) struct Place {
    buffer: BufferId,
    /// The numbers from the start of a tensor that may be touched, and the columns of a row that are among them.
    length: usize,
    room: usize,
    offset: Function,
    /// A ring's hyperplane, its window, and the distance between its slots.
    ring: Option<(Function, i64, i64)>,
}

/// The tensors of a tile at one step, and how they move.
pub(crate) struct Found {
    pub data: *mut f32,
    /// What the next row adds.
    pub point: isize,
    pub motion: Motion,
    /// For how many steps that holds.
    pub steps: i64,
}

// SAFETY: it holds only addresses in buffers of the current call.
unsafe impl Send for Found {}

/// How an address changes from one step to the next.
#[derive(Clone, Copy)]
pub(crate) struct Motion {
    step: isize,
    /// The address past the end of a ring, and the one that follows instead.
    wrap: [*mut f32; 2],
}

impl Motion {
    pub fn by(step: isize) -> Self {
        Self { step, wrap: [null_mut(); 2] }
    }

    #[inline(always)]
    pub fn advance(&self, data: &mut *mut f32) {
        let next = data.wrapping_offset(self.step);
        *data = if next == self.wrap[0] { self.wrap[1] } else { next };
    }
}

impl Route {
    pub fn new(source: &Source, loops: &Loops, storage: &Storage) -> Self {
        let route = |source| Self::new(source, loops, storage);
        match source {
            Source::At(access) => Self::to(access, loops, storage),
            Source::Pick { index, options, otherwise } => Self::Pick {
                index: Function::new(index, loops, storage.sizes),
                options: options.iter().map(route).collect(),
                otherwise: Box::new(route(otherwise)),
            },
        }
    }

    pub fn to(access: &Access, loops: &Loops, storage: &Storage) -> Self {
        let Address { buffer, offset, ring } = storage.address(access);
        let function = |function| Function::new(&function, loops, storage.sizes);
        let ring = ring.map(|(hyperplane, window, distance)| (function(hyperplane), window, distance));
        let (length, room) = (storage.tensor_length(access.buffer), storage.room(access.buffer));
        Self::At(Place { buffer, length, room, offset: function(offset), ring })
    }

    /// Whether the tensors of a tile always lie one stride apart.
    pub fn is_strided(&self) -> bool {
        match self {
            Self::At(Place { offset, ring, .. }) => {
                offset.by_row.is_some() && ring.as_ref().is_none_or(|(slot, ..)| slot.by_row == Some(0))
            }
            Self::Pick { index, options, otherwise } => {
                index.by_row == Some(0) && options.iter().chain([&**otherwise]).all(Self::is_strided)
            }
        }
    }

    /// The columns of each row that may be touched.
    pub fn room(&self) -> usize {
        match self {
            Self::At(place) => place.room,
            Self::Pick { options, otherwise, .. } => {
                options.iter().map(Self::room).fold(otherwise.room(), usize::min)
            }
        }
    }

    /// Finds the tensors of `count` points for at most `steps` steps. Several points need a strided route.
    pub fn follow(&self, point: &[i64], count: usize, steps: i64, sizes: &Sizes, memory: &Memory) -> Found {
        let (index, options, otherwise) = match self {
            Self::At(place) => return place.follow(point, count, steps, sizes, memory),
            Self::Pick { index, options, otherwise } => (index, options, otherwise),
        };
        let (at, length) = (index.at(point, sizes), options.len() as i64);
        let unchanged = match index.by_step {
            Some(0) => steps,
            Some(slope) if at < 0 => {
                if slope < 0 {
                    steps
                } else {
                    (-1 - at) / slope + 1
                }
            }
            Some(slope) if at >= length => {
                if slope > 0 {
                    steps
                } else {
                    (length - at) / slope + 1
                }
            }
            _ => 1,
        };
        let chosen = usize::try_from(at).ok().and_then(|at| options.get(at)).unwrap_or(otherwise);
        chosen.follow(point, count, steps.min(unchanged), sizes, memory)
    }
}

impl Place {
    fn follow(&self, point: &[i64], count: usize, steps: i64, sizes: &Sizes, memory: &Memory) -> Found {
        let stride = self.offset.by_row.filter(|_| count > 1).unwrap_or(0);
        let tensors = |start| memory[self.buffer].tensors(start, stride, count, self.length);
        let (mut start, mut by_step, mut wrap) =
            (self.offset.at(point, sizes), self.offset.by_step, [null_mut(); 2]);
        if let Some((hyperplane, window, distance)) = &self.ring {
            match (hyperplane.by_step, by_step) {
                (Some(0), _) => {}
                (Some(1), Some(0)) => {
                    wrap = [
                        tensors(start + (window - 1) * distance).wrapping_add(*distance as usize),
                        tensors(start),
                    ];
                    by_step = Some(*distance);
                }
                _ => by_step = None,
            }
            start += distance * hyperplane.at(point, sizes).rem_euclid(*window);
        }
        let (step, steps) = by_step.map_or((0, 1), |step| (step, steps));
        if wrap[0].is_null() {
            // With the first step, this vouches for all between.
            tensors(start + (steps - 1) * step);
        }
        Found {
            data: tensors(start),
            point: stride as isize,
            motion: Motion { step: step as isize, wrap },
            steps,
        }
    }
}
