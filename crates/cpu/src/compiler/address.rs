//! Index maps with the sizes of a call filled in. Around any point such a map is linear for some way, so finding the
//! tensors of a whole tile, or those of many steps, takes a few multiplications.

use std::ops::{Range, RangeInclusive};

use wavefold_ir::nests::{Access, BufferId, Source};
use wavefold_ir::{Affine, Sizes, Var};

use super::loops::Loops;
use super::ranges::range;
use super::storage::{Address, Pieces, Storage};

/// Axes held at one value each.
pub(crate) type FixedAxes = Vec<(usize, i64)>;

/// One number for each way in which a tile extends: along its rows, along its inner axis, and through its steps.
pub(crate) type Ways = [i64; 3];
pub(crate) const STEPS: usize = 2;

/// A function of a point.
pub(crate) struct Function {
    constant: i64,
    axes: Vec<(usize, i64)>,
    /// What those axes add in each way.
    slopes: Ways,
    rest: Vec<(Term, i64)>,
    /// What the next point of a tile adds, if that is always the same.
    pub by_point: Option<i64>,
}

enum Term {
    Quotient(Function, i64),
    Remainder(Function, i64),
    LookedUp,
}

/// A function where it is linear.
#[derive(Clone, Copy)]
pub(crate) struct Line {
    pub value: i64,
    pub slopes: Ways,
}

impl Line {
    /// Lessens how many points are taken in each way, until all their values lie in a range that holds the first.
    #[inline]
    pub fn keep_within(self, range: Range<i64>, counts: &mut Ways) {
        let (mut below, mut above) =
            (self.value.saturating_sub(range.start), (range.end - 1).saturating_sub(self.value));
        // The inner axis comes before the rows, so that pieces are wide.
        for (count, slope) in counts.iter_mut().zip(self.slopes).rev() {
            if slope == 0 || *count == 1 {
                continue;
            }
            let room = if slope < 0 { &mut below } else { &mut above };
            if (*count - 1).saturating_mul(slope.saturating_abs()) > *room {
                *count = *room / slope.saturating_abs() + 1;
            }
            *room -= (*count - 1) * slope.saturating_abs();
        }
    }

    /// The quotient and the remainder, for as many points as those are linear.
    #[inline]
    fn divided(self, divisor: i64, counts: &mut Ways) -> [Self; 2] {
        let whole = if (0..divisor).contains(&self.value) { 0 } else { self.value.div_euclid(divisor) };
        let wholes =
            self.slopes.map(|slope| if slope.saturating_abs() < divisor { 0 } else { slope / divisor });
        let slopes = [0, 1, 2].map(|way| self.slopes[way] - wholes[way] * divisor);
        let remainder = Self { value: self.value.wrapping_sub(whole.wrapping_mul(divisor)), slopes };
        remainder.keep_within(0..divisor, counts);
        [Self { value: whole, slopes: wholes }, remainder]
    }
}

impl Function {
    fn new(function: &Affine, loops: &Loops, sizes: &Sizes) -> Self {
        let (mut linear, mut rest, mut pending) = (Affine::default(), Vec::new(), vec![function.clone()]);
        while let Some(part) = pending.pop() {
            linear = linear + part.offset();
            for (var, factor) in part.terms() {
                let term = Affine::from(var.clone()) * factor;
                let inner = |inner| Self::new(inner, loops, sizes);
                match var {
                    _ if term.is_uniform() => linear = linear + term.at(&[], sizes),
                    Var::Axis(_) | Var::Size(_) => linear = linear + term,
                    Var::Multiple(part, size) => {
                        pending.push((**part).clone() * factor * sizes[*size] as i64)
                    }
                    Var::Quotient(of, by) => {
                        rest.push((Term::Quotient(inner(of), by.get(sizes).max(1) as i64), factor))
                    }
                    Var::Remainder(of, by) => {
                        rest.push((Term::Remainder(inner(of), by.get(sizes).max(1) as i64), factor))
                    }
                    Var::LookedUp => rest.push((Term::LookedUp, factor)),
                }
            }
        }
        let axes = Vec::from_iter(linear.axes().zip(linear.terms().map(|(_, factor)| factor)));
        let slopes @ [by_row, by_inner, _] = [loops.along, loops.inner, loops.member.sweep]
            .map(|way| axes.iter().find(|(axis, _)| Some(*axis) == way).map_or(0, |&(_, factor)| factor));
        let is_linear = rest.iter().all(|(term, _)| match term {
            Term::Quotient(inner, _) | Term::Remainder(inner, _) => inner.by_point == Some(0),
            Term::LookedUp => true,
        });
        let by_point = match loops.inner {
            Some(_) => (by_row == by_inner.wrapping_mul(loops.inner_length as i64)).then_some(by_inner),
            None => Some(by_row),
        };
        Self { constant: linear.offset(), axes, slopes, rest, by_point: by_point.filter(|_| is_linear) }
    }

    /// The function from a point on. It lessens `counts` to the points for which that holds.
    #[inline]
    pub fn near(&self, point: &[i64], counts: &mut Ways) -> Line {
        let value = self
            .axes
            .iter()
            .fold(self.constant, |sum, &(axis, factor)| sum.wrapping_add(factor.wrapping_mul(point[axis])));
        let line = Line { value, slopes: self.slopes };
        if self.rest.is_empty() { line } else { self.with_rest(line, point, counts) }
    }

    #[inline(never)]
    fn with_rest(&self, mut line: Line, point: &[i64], counts: &mut Ways) -> Line {
        for (term, factor) in &self.rest {
            let part = match term {
                Term::Quotient(inner, by) => inner.near(point, counts).divided(*by, counts)[0],
                Term::Remainder(inner, by) => inner.near(point, counts).divided(*by, counts)[1],
                Term::LookedUp => Line { value: point[point.len() - 1], slopes: [0; 3] },
            };
            line.value = line.value.wrapping_add(factor.wrapping_mul(part.value));
            line.slopes =
                [0, 1, 2].map(|way| line.slopes[way].wrapping_add(factor.wrapping_mul(part.slopes[way])));
        }
        line
    }
}

/// Where the tensor of each point lies.
pub(crate) enum AddressMap {
    At(Place),
    /// The option is the index divided by `scale`.
    Pick {
        index: Function,
        scale: i64,
        options: Vec<AddressMap>,
        otherwise: Box<AddressMap>,
    },
}

pub(crate) struct Place {
    pub buffer: BufferId,
    /// The words from the start of a tensor, or of each of its pieces, that may be touched.
    pub length: usize,
    pub pieces: Option<Pieces>,
    pub offset: Function,
    /// A ring's hyperplane, its window, and the distance between its slots.
    pub ring: Option<(Function, i64, i64)>,
}

impl AddressMap {
    pub fn new(source: &Source, loops: &Loops, storage: &Storage) -> Self {
        let map = |source| Self::new(source, loops, storage);
        match source {
            Source::At(access) => Self::to(access, loops, storage),
            Source::Pick { index, options, otherwise } => {
                // Most places of a window never reach the padding on most sides.
                let chosen = range(index, &loops.nest.extents(), Some(storage.sizes));
                let (index, scale) = match Vec::from_iter(index.terms())[..] {
                    [(Var::Quotient(inner, by), 1)] if index.offset() == 0 => {
                        (&**inner, by.get(storage.sizes).max(1) as i64)
                    }
                    _ => (index, 1),
                };
                match chosen.map(RangeInclusive::into_inner) {
                    Some((least, most)) if most < 0 || least >= options.len() as i64 => map(otherwise),
                    Some((least, most)) if least == most => map(&options[least as usize]),
                    _ => Self::Pick {
                        index: Function::new(index, loops, storage.sizes),
                        scale,
                        options: options.iter().map(map).collect(),
                        otherwise: map(otherwise).into(),
                    },
                }
            }
        }
    }

    pub fn to(access: &Access, loops: &Loops, storage: &Storage) -> Self {
        let Address { buffer, offset, ring, length, pieces } = storage.address(access);
        let function = |function| Function::new(&function, loops, storage.sizes);
        let ring = ring.map(|(hyperplane, window, distance)| (function(hyperplane), window, distance));
        Self::At(Place { buffer, length, pieces, offset: function(offset), ring })
    }

    /// Whether the tensors of a tile are always dense, and lie one stride apart.
    pub fn is_strided(&self) -> bool {
        match self {
            Self::At(Place { offset, ring, pieces, .. }) => {
                offset.by_point.is_some()
                    && pieces.is_none()
                    && ring.as_ref().is_none_or(|(slot, ..)| slot.by_point == Some(0))
            }
            Self::Pick { index, options, otherwise, .. } => {
                index.by_point == Some(0) && options.iter().chain([&**otherwise]).all(Self::is_strided)
            }
        }
    }

    pub fn is_in_one_piece(&self) -> bool {
        match self {
            Self::At(place) => place.pieces.is_none(),
            Self::Pick { options, otherwise, .. } => {
                options.iter().chain([&**otherwise]).all(Self::is_in_one_piece)
            }
        }
    }

    /// The words from the start of a tensor that may be touched.
    pub fn room(&self) -> usize {
        match self {
            Self::At(place) => place.length,
            Self::Pick { options, otherwise, .. } => {
                options.iter().map(Self::room).fold(otherwise.room(), usize::min)
            }
        }
    }

    /// The place of the tensor at a point. It lessens `counts` to the points that have the same.
    #[inline]
    pub fn place(&self, point: &[i64], counts: &mut Ways) -> &Place {
        let mut map = self;
        loop {
            let (index, scale, options, otherwise) = match map {
                Self::At(place) => return place,
                Self::Pick { index, scale, options, otherwise } => {
                    (index.near(point, counts), *scale, options, otherwise)
                }
            };
            let (chosen, range) = match (index.value, scale.saturating_mul(options.len() as i64)) {
                (..0, _) => (&**otherwise, i64::MIN..0),
                (at, end) if at >= end => (&**otherwise, end..i64::MAX),
                (at, _) if at < scale => (&options[0], 0..scale),
                (at, _) => (&options[(at / scale) as usize], at - at % scale..at - at % scale + scale),
            };
            index.keep_within(range, counts);
            map = chosen;
        }
    }
}
