//! Integers that are known at import as functions of the run-time sizes: dimensions, and what is computed from them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Add, Sub};

use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::program::Relation;
use wavefold_ir::{Affine, DType, Extent, Number, SizeId, join};

const MOST_TERMS: usize = 16;
const HIGHEST_DEGREE: usize = 8;
/// Keeps the arithmetic of index maps far from overflow.
const LARGEST_FACTOR: u64 = 1 << 40;
const TOO_INTRICATE: &str = "a size is too large or too intricate a function of the run-time sizes";

/// A polynomial in run-time sizes, none of which is negative. Its arithmetic saturates.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    constant: i64,
    /// The factor of each sorted product of sizes; never 0.
    terms: BTreeMap<Vec<SizeId>, i64>,
}

impl Size {
    /// A number, if it is whole and an `i64` holds it.
    pub fn of_number(number: Number) -> Option<Self> {
        let whole = number.scalar.cast(number.dtype, DType::I64).integer();
        let is_exact = match number.dtype.is_integer() {
            true => number.dtype.value_of(whole) == whole.into(),
            false => number.get().fract() == 0.0 && number.get().abs() < i64::MAX as f64,
        };
        is_exact.then(|| whole.into())
    }

    /// Whether it can stand for the result of arithmetic in a dtype, which would wrap or round what it cannot hold.
    /// A call in which it outgrows 32 bits is refused.
    pub fn lies_in(&self, dtype: DType) -> bool {
        let is_within = |least: i64, most: i64| {
            self.require_at_least(&least.into())
                .and_then(|()| Self::from(most).require_at_least(self))
                .is_ok()
        };
        match (self.fixed(), dtype) {
            (Some(value), _) => {
                Self::of_number(Number::integer(value, dtype)).is_some_and(|held| held == *self)
            }
            _ if self.products().any(|(_, factor)| factor.unsigned_abs() > LARGEST_FACTOR) => false,
            (_, DType::I64 | DType::F32 | DType::F64) => true,
            (_, DType::U64) => self.is_at_least(0),
            (_, DType::U32) => self.is_at_least(0) && is_within(0, u32::MAX.into()),
            (_, DType::I32) => is_within(i32::MIN.into(), i32::MAX.into()),
            _ => false,
        }
    }

    pub fn fixed(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    /// The value, if it is fixed and not negative.
    pub fn length(&self) -> Option<usize> {
        self.fixed()?.try_into().ok()
    }

    pub fn is(&self, value: i64) -> bool {
        self.fixed() == Some(value)
    }

    /// The run-time size that this is, if it is just one.
    pub fn as_named(&self) -> Option<SizeId> {
        if let (&[size], 1) = self.as_product()? { Some(size) } else { None }
    }

    /// Its sizes and its factor, if it is one product.
    fn as_product(&self) -> Option<(&[SizeId], i64)> {
        match self.terms.first_key_value() {
            None => Some((&[], self.constant)),
            Some((sizes, &factor)) => {
                (self.terms.len() == 1 && self.constant == 0).then_some((sizes, factor))
            }
        }
    }

    /// The sizes and the factor of each of its terms.
    pub fn products(&self) -> impl Iterator<Item = (&[SizeId], i64)> {
        self.terms.iter().map(|(sizes, &factor)| (&sizes[..], factor)).chain([(&[][..], self.constant)])
    }

    fn of_products(products: impl IntoIterator<Item = (Vec<SizeId>, i64)>) -> Self {
        let mut sum = Self::default();
        for (sizes, factor) in products {
            let total =
                if sizes.is_empty() { &mut sum.constant } else { sum.terms.entry(sizes).or_default() };
            *total = total.saturating_add(factor);
        }
        sum.terms.retain(|_, factor| *factor != 0);
        sum
    }

    /// Whether it is at least `least` for any sizes.
    pub fn is_at_least(&self, least: i64) -> bool {
        self.constant >= least && self.terms.values().all(|&factor| factor > 0)
    }

    pub fn is_at_most(&self, most: i64) -> bool {
        self.constant <= most && self.terms.values().all(|&factor| factor < 0)
    }

    pub fn scaled(&self, by: i64) -> Self {
        Self::of_products(self.products().map(|(sizes, factor)| (sizes.into(), factor.saturating_mul(by))))
    }

    /// A size that leaves the same remainder by a positive number, and is never negative.
    pub fn reduced(&self, by: i64) -> Self {
        Self::of_products(self.products().map(|(sizes, factor)| (sizes.into(), factor.rem_euclid(by))))
    }

    /// Itself, unless it has outgrown the limits.
    pub fn bounded(self) -> Outcome<Self> {
        let fits = self.terms.len() <= MOST_TERMS && self.terms.keys().all(|key| key.len() <= HIGHEST_DEGREE);
        if fits { Ok(self) } else { Err(TOO_INTRICATE.into()) }
    }

    pub fn times(&self, other: &Self) -> Outcome<Self> {
        let pairs = self.products().flat_map(|(left, a)| {
            other.products().map(move |(right, b)| {
                let mut sizes = [left, right].concat();
                sizes.sort();
                (sizes, a.saturating_mul(b))
            })
        });
        Self::of_products(pairs).bounded()
    }

    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Self>) -> Outcome<Self> {
        factors.into_iter().try_fold(1.into(), |product: Self, factor| product.times(factor))
    }

    /// The quotient, if the divisor is one product that divides it for any sizes.
    pub fn exactly_over(&self, divisor: &Self) -> Option<Self> {
        let (by_sizes, by) = divisor.as_product().filter(|&(_, by)| by != 0)?;
        let parts = self.products().filter(|&(_, factor)| factor != 0).map(|(sizes, factor)| {
            let mut left = sizes.to_vec();
            for size in by_sizes {
                left.remove(left.iter().position(|other| other == size)?);
            }
            (factor.checked_rem(by)? == 0).then(|| (left, factor / by))
        });
        parts.collect::<Option<Vec<_>>>().map(Self::of_products)
    }

    /// The quotient by a positive number, rounded down and at least 0.
    pub fn over(&self, divisor: i64) -> Outcome<Self> {
        match self.fixed() {
            Some(value) => Ok((value.max(0) / divisor).into()),
            None if self.is_at_most(divisor - 1) => Ok(0.into()),
            None if divisor.unsigned_abs() > LARGEST_FACTOR => Err(TOO_INTRICATE.into()),
            None => raw::quotient(self.affine()?, divisor).map(Self::from),
        }
    }

    /// The larger of this and 0.
    fn positive_part(&self) -> Outcome<Self> {
        if self.is_at_least(0) { Ok(self.clone()) } else { self.over(1) }
    }

    pub fn min(&self, other: &Self) -> Outcome<Self> {
        if let (Some(a), Some(b)) = (self.fixed(), other.fixed()) {
            return Ok(a.min(b).into());
        }
        // No size comes near a bound like this, which exporters write for "to the end".
        match [self, other].map(|side| side.is_at_least(i32::MAX.into()) && side.fixed().is_some()) {
            [true, _] => Ok(other.clone()),
            [_, true] => Ok(self.clone()),
            _ => (self - &(self - other).positive_part()?).bounded(),
        }
    }

    pub fn max(&self, other: &Self) -> Outcome<Self> {
        Ok(other.scaled(-1).min(&self.scaled(-1))?.scaled(-1))
    }

    /// The same value as a dimension, which is always one product. It must not be negative.
    pub fn dimension(&self) -> Outcome<Self> {
        self.require_at_least(&0.into()).map_err(|_| format!("a dimension cannot be {self}"))?;
        if self.as_product().is_some_and(|(_, factor)| factor >= 0) { Ok(self.clone()) } else { self.over(1) }
    }

    /// The length of a list that has so many elements.
    pub fn extent(&self) -> Outcome<Extent> {
        raw::quotient(self.affine()?, 1)
    }

    pub fn affine(&self) -> Outcome<Affine> {
        self.products().try_fold(Affine::default(), |sum, (sizes, factor)| {
            if factor.unsigned_abs() > LARGEST_FACTOR {
                return Err(TOO_INTRICATE.into());
            }
            let product =
                sizes.iter().try_fold(Extent::Fixed(1), |a, &b| raw::product(a, Extent::Named(b)))?;
            Ok(sum + Affine::from(product) * factor)
        })
    }

    /// Checks this now if it can be known, and otherwise before each call.
    pub fn require_at_least(&self, least: &Self) -> Outcome<()> {
        match self - least {
            margin if margin.is_at_least(0) => Ok(()),
            margin if margin.is_at_most(-1) => Err(format!("{self} must be at least {least}")),
            _ => raw::require(self.affine()?, Relation::AtLeast, least.affine()?),
        }
    }
}

/// A shape, for a message.
pub(crate) fn show(shape: &[Size]) -> String {
    format!("[{}]", join(shape, ", "))
}

/// A shape of fixed dimensions.
pub(crate) fn sizes(lengths: &[usize]) -> Vec<Size> {
    lengths.iter().map(|&length| Extent::Fixed(length).into()).collect()
}

impl From<i64> for Size {
    fn from(constant: i64) -> Self {
        Self { constant, terms: BTreeMap::new() }
    }
}

impl From<Extent> for Size {
    fn from(extent: Extent) -> Self {
        match extent {
            Extent::Fixed(length) => i64::try_from(length).unwrap_or(i64::MAX).into(),
            Extent::Named(size) => Self { constant: 0, terms: [(vec![size], 1)].into() },
        }
    }
}

impl Add for &Size {
    type Output = Size;

    fn add(self, other: Self) -> Size {
        Size::of_products(
            self.products().chain(other.products()).map(|(sizes, factor)| (sizes.into(), factor)),
        )
    }
}

impl Add<i64> for &Size {
    type Output = Size;

    fn add(self, other: i64) -> Size {
        self + &Size::from(other)
    }
}

impl Sub for &Size {
    type Output = Size;

    fn sub(self, other: Self) -> Size {
        self + &other.scaled(-1)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fixed() {
            Some(value) => value.fmt(f),
            None => f.write_str(self.affine().and_then(|sum| raw::show(&sum)).as_deref().unwrap_or("?")),
        }
    }
}
