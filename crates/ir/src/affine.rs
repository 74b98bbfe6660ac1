//! Quasi-affine functions of loop indices and run-time sizes.
//!
//! Arithmetic wraps: strides that large belong to lists of one element, so every index that is used is still right.

use std::collections::BTreeMap;
use std::ops::{Add, Mul, Sub};

use crate::{Arena, Extent, SizeId, Sizes};

/// A variable of an [`Affine`] function.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Var {
    /// The index along one axis of a nest.
    Axis(usize),
    /// A run-time size.
    Size(SizeId),
    /// Of a function that is not negative wherever the result matters.
    Quotient(Box<Affine>, Extent),
    /// What that division leaves.
    Remainder(Box<Affine>, Extent),
    /// A function times a run-time size.
    Multiple(Box<Affine>, SizeId),
    /// The index that a look-up computes. A point then has it as an extra last coordinate.
    LookedUp,
}

/// A constant plus integer multiples of variables.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Affine {
    /// Never holds a zero, so that equal functions compare equal.
    terms: BTreeMap<Var, i64>,
    constant: i64,
}

impl Affine {
    /// The index along an axis.
    pub fn axis(axis: usize) -> Self {
        Var::Axis(axis).into()
    }

    /// The indices along the first `count` axes.
    pub fn identity(count: usize) -> Vec<Self> {
        (0..count).map(Self::axis).collect()
    }

    /// Each variable with its coefficient.
    pub fn terms(&self) -> impl Iterator<Item = (&Var, i64)> {
        self.terms.iter().map(|(var, &coefficient)| (var, coefficient))
    }

    /// Every variable, with those inside divisions.
    pub fn vars(&self) -> Vec<&Var> {
        let inside = self.terms.keys().flat_map(|var| match var {
            Var::Quotient(inner, _) | Var::Remainder(inner, _) | Var::Multiple(inner, _) => inner.vars(),
            _ => Vec::new(),
        });
        self.terms.keys().chain(inside).collect()
    }

    /// Whether it is the same at every point of a nest.
    pub fn is_uniform(&self) -> bool {
        !self.vars().iter().any(|var| matches!(var, Var::Axis(_) | Var::LookedUp))
    }

    /// Whether it has no division, multiple or look-up, so that a step along an axis always adds the same.
    pub fn is_linear(&self) -> bool {
        self.terms.keys().all(|var| matches!(var, Var::Axis(_) | Var::Size(_)))
    }

    /// The quotient and the remainder.
    pub fn divided(self, divisor: Extent) -> (Self, Self) {
        match (self.as_constant(), divisor) {
            (Some(0), _) | (_, Extent::Fixed(0 | 1)) => (self, 0.into()),
            (Some(value), Extent::Fixed(by)) => {
                (value.div_euclid(by as i64).into(), value.rem_euclid(by as i64).into())
            }
            _ => (
                Var::Quotient(self.clone().into(), divisor).into(),
                Var::Remainder(self.into(), divisor).into(),
            ),
        }
    }

    /// The function times a length.
    pub fn times(self, factor: Extent) -> Self {
        match (self.as_constant(), factor) {
            (Some(value), _) => Self::from(factor) * value,
            (None, Extent::Fixed(factor)) => self * factor as i64,
            (None, Extent::Named(size)) => Var::Multiple(self.into(), size).into(),
        }
    }

    /// The constant term.
    pub fn offset(&self) -> i64 {
        self.constant
    }

    /// The axes that the value depends on.
    pub fn axes(&self) -> impl Iterator<Item = usize> + '_ {
        self.vars().into_iter().filter_map(|var| if let Var::Axis(axis) = var { Some(*axis) } else { None })
    }

    /// The value, if it depends on nothing.
    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    /// The axis and the shift, if this is one axis plus a constant.
    pub fn as_shifted_axis(&self) -> Option<(usize, i64)> {
        match self.terms.first_key_value() {
            Some((&Var::Axis(axis), 1)) if self.terms.len() == 1 => Some((axis, self.constant)),
            _ => None,
        }
    }

    /// The axis, if this is exactly its index.
    pub fn as_axis(&self) -> Option<usize> {
        self.as_shifted_axis().and_then(|(axis, shift)| (shift == 0).then_some(axis))
    }

    /// The function with every axis replaced.
    pub fn substitute(&self, replace: &impl Fn(usize) -> Self) -> Self {
        self.terms().fold(self.constant.into(), |sum: Self, (var, coefficient)| match var {
            Var::Axis(axis) => sum + replace(*axis) * coefficient,
            Var::Quotient(inner, by) => sum + inner.substitute(replace).divided(*by).0 * coefficient,
            Var::Remainder(inner, by) => sum + inner.substitute(replace).divided(*by).1 * coefficient,
            Var::Multiple(inner, by) => {
                sum + inner.substitute(replace).times(Extent::Named(*by)) * coefficient
            }
            Var::Size(_) | Var::LookedUp => sum + Self::from(var.clone()) * coefficient,
        })
    }

    /// The value at a point.
    pub fn at(&self, point: &[i64], sizes: &Sizes) -> i64 {
        self.terms().fold(self.constant, |sum, (var, coefficient)| {
            let divisor = |by: &Extent| by.get(sizes).max(1) as i64;
            sum.wrapping_add(coefficient.wrapping_mul(match var {
                Var::Axis(axis) => point[*axis],
                Var::Size(size) => sizes[*size] as i64,
                Var::Quotient(inner, by) => inner.at(point, sizes).div_euclid(divisor(by)),
                Var::Remainder(inner, by) => inner.at(point, sizes).rem_euclid(divisor(by)),
                Var::Multiple(inner, by) => inner.at(point, sizes).wrapping_mul(sizes[*by] as i64),
                Var::LookedUp => point[point.len() - 1],
            }))
        })
    }

    /// The function as text, such as `i0 - 1`.
    pub fn show(&self, names: &Arena<SizeId, String>) -> String {
        let divide = |inner: &Self, how, by: &Extent| {
            format!("({} {how} {})", grouped(inner.show(names)), grouped(by.show(names)))
        };
        let name = |var: &Var| match var {
            Var::Axis(axis) => format!("i{axis}"),
            Var::Size(size) => grouped(names[*size].clone()),
            Var::Quotient(inner, by) => divide(inner, "/", by),
            Var::Remainder(inner, by) => divide(inner, "mod", by),
            Var::Multiple(inner, by) => divide(inner, "*", &Extent::Named(*by)),
            Var::LookedUp => "?".into(),
        };
        let terms = self.terms().map(|(var, coefficient)| match coefficient.unsigned_abs() {
            1 => (coefficient < 0, name(var)),
            factor => (coefficient < 0, format!("{factor} * {}", name(var))),
        });
        let constant = (self.constant != 0 || self.terms.is_empty())
            .then(|| (self.constant < 0, self.constant.unsigned_abs().to_string()));
        terms.chain(constant).fold(String::new(), |text, (negative, term)| {
            match (text.is_empty(), negative) {
                (true, false) => term,
                (true, true) => format!("-{term}"),
                (false, false) => format!("{text} + {term}"),
                (false, true) => format!("{text} - {term}"),
            }
        })
    }
}

/// The text, in parentheses if it is more than one word.
pub(crate) fn grouped(text: String) -> String {
    if text.contains(' ') { format!("({text})") } else { text }
}

/// A replacement for [`Affine::substitute`] that changes one axis and keeps the others.
pub fn replacing(axis: usize, value: impl Into<Affine>) -> impl Fn(usize) -> Affine {
    let value = value.into();
    move |other| if other == axis { value.clone() } else { Affine::axis(other) }
}

/// The sum of `weights[i] * index[i]`.
pub fn dot(weights: &[i64], index: &[Affine]) -> Affine {
    weights.iter().zip(index).fold(Affine::default(), |sum, (&weight, index)| sum + index.clone() * weight)
}

impl From<i64> for Affine {
    fn from(constant: i64) -> Self {
        Self { terms: BTreeMap::new(), constant }
    }
}

impl From<Var> for Affine {
    fn from(var: Var) -> Self {
        Self { terms: [(var, 1)].into(), constant: 0 }
    }
}

impl From<Extent> for Affine {
    fn from(extent: Extent) -> Self {
        match extent {
            Extent::Fixed(length) => (length as i64).into(),
            Extent::Named(size) => Var::Size(size).into(),
        }
    }
}

impl<T: Into<Affine>> Add<T> for Affine {
    type Output = Self;
    fn add(mut self, other: T) -> Self {
        let other = other.into();
        self.constant = self.constant.wrapping_add(other.constant);
        for (var, coefficient) in other.terms {
            let sum = self.terms.entry(var).or_default();
            *sum = sum.wrapping_add(coefficient);
        }
        self.terms.retain(|_, coefficient| *coefficient != 0);
        self
    }
}

impl<T: Into<Affine>> Sub<T> for Affine {
    type Output = Self;
    fn sub(self, other: T) -> Self {
        self + other.into() * -1
    }
}

impl Mul<i64> for Affine {
    type Output = Self;
    fn mul(mut self, factor: i64) -> Self {
        self.constant = self.constant.wrapping_mul(factor);
        self.terms.values_mut().for_each(|coefficient| *coefficient = coefficient.wrapping_mul(factor));
        self.terms.retain(|_, coefficient| *coefficient != 0);
        self
    }
}
