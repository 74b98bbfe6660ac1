//! Index maps with the sizes of a call filled in, so that finding a tensor takes a few multiplications, and finding
//! that of the next step one addition.

use wavefold_ir::nests::{Access, BufferId, Source};
use wavefold_ir::{Affine, Sizes, Var};

use super::dependences::Loops;
use super::storage::{Address, Storage};

/// Axes held at one value each.
pub(crate) type FixedAxes = Vec<(usize, i64)>;

/// A function of a point.
pub(crate) struct Function {
    constant: i64,
    axes: Vec<(usize, i64)>,
    /// The divisions and look-ups, if there are any.
    rest: Option<Affine>,
    /// What the next row of a tile adds and what the next step does, where that is always the same.
    pub by_row: Option<i64>,
    pub by_step: Option<i64>,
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
    pub fn at(&self, point: &[i64], sizes: &Sizes) -> i64 {
        let start = self.constant.wrapping_add(self.rest.as_ref().map_or(0, |rest| rest.at(point, sizes)));
        self.axes
            .iter()
            .fold(start, |sum, &(axis, factor)| sum.wrapping_add(factor.wrapping_mul(point[axis])))
    }
}

/// Where the tensor of each point lies.
pub(crate) enum AddressMap {
    At(Place),
    Pick { index: Function, options: Vec<AddressMap>, otherwise: Box<AddressMap> },
}

pub(crate) struct Place {
    pub buffer: BufferId,
    /// The words from the start of a tensor that may be touched, and those of a row that are among them.
    pub length: usize,
    room: usize,
    pub offset: Function,
    /// A ring's hyperplane, its window, and the distance between its slots.
    pub ring: Option<(Function, i64, i64)>,
}

impl AddressMap {
    pub fn new(source: &Source, loops: &Loops, storage: &Storage) -> Self {
        let map = |source| Self::new(source, loops, storage);
        match source {
            Source::At(access) => Self::to(access, loops, storage),
            Source::Pick { index, options, otherwise } => Self::Pick {
                index: Function::new(index, loops, storage.sizes),
                options: options.iter().map(map).collect(),
                otherwise: Box::new(map(otherwise)),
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

    /// The words of each row that may be touched.
    pub fn room(&self) -> usize {
        match self {
            Self::At(place) => place.room,
            Self::Pick { options, otherwise, .. } => {
                options.iter().map(Self::room).fold(otherwise.room(), usize::min)
            }
        }
    }
}
