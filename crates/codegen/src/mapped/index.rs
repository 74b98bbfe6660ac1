//! Symbolic indices, and the divisions that take them through index maps.
//!
//! Knowing each part's range removes most of those: `(32·y + x) / 32` is `y` if `x` is below 32. What cannot be removed
//! is left to the kernel, so a missed simplification costs only time.

use std::collections::BTreeMap;
use std::ops::{Add, Mul};
use std::rc::Rc;

use wavefold_ir::{Layout, Shape, id};

id!(
    /// A number that a thread computes.
    TermId, "t"
);

/// A sum of positive multiples of atoms, and a constant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Index {
    pub terms: BTreeMap<Atom, i64>,
    pub offset: i64,
}

/// A number from 0 to below its [`count`](Self::count), wherever it matters.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Atom {
    Variable {
        name: Rc<str>,
        count: i64,
    },
    /// `of / unit % count`.
    Digit {
        of: Rc<Index>,
        unit: i64,
        count: i64,
    },
    /// An index that is used only where it is inside its range.
    Within(Inside),
    Entry {
        of: Rc<Index>,
        table: Rc<[i64]>,
    },
    /// An index that the cell computes. It is -1 if that is out of range.
    Computed {
        term: TermId,
        count: i64,
    },
    /// Which of a thread's elements is meant.
    Lane(i64),
}

/// The condition that an index, whose constant may be negative, is from 0 to below `count`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Inside {
    pub of: Rc<Index>,
    pub count: i64,
}

pub(crate) fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Atom {
    pub fn count(&self) -> i64 {
        match self {
            Self::Variable { count, .. }
            | Self::Digit { count, .. }
            | Self::Within(Inside { count, .. })
            | Self::Computed { count, .. }
            | Self::Lane(count) => *count,
            Self::Entry { table, .. } => table.iter().max().map_or(1, |most| most + 1),
        }
    }

    /// The index that it is made from.
    pub fn inner(&self) -> Option<&Index> {
        match self {
            Self::Digit { of, .. } | Self::Within(Inside { of, .. }) | Self::Entry { of, .. } => Some(of),
            Self::Variable { .. } | Self::Computed { .. } | Self::Lane(_) => None,
        }
    }

    /// Its unit, if it is this variable or a digit of it.
    pub fn unit_in(&self, variable: &Index) -> Option<i64> {
        match self {
            Self::Digit { of, unit, .. } => (**of == *variable).then_some(*unit),
            other => (variable.as_atom() == Some(other)).then_some(1),
        }
    }
}

impl Index {
    pub fn variable(name: &str, count: usize) -> Self {
        Atom::Variable { name: name.into(), count: count as i64 }.into()
    }

    pub fn lane(count: usize) -> Self {
        Atom::Lane(count as i64).into()
    }

    pub fn largest(&self) -> i64 {
        self.terms.iter().fold(self.offset, |sum, (atom, factor)| sum + (atom.count() - 1) * factor)
    }

    pub(super) fn as_atom(&self) -> Option<&Atom> {
        let (atom, factor) = self.terms.first_key_value()?;
        ((self.terms.len(), *factor, self.offset) == (1, 1, 0)).then_some(atom)
    }

    pub fn without_offset(&self) -> Self {
        Self { offset: 0, ..self.clone() }
    }

    /// Its atoms, and all that those are made from.
    pub fn atoms(&self) -> Vec<&Atom> {
        let inner = self.terms.keys().filter_map(Atom::inner).flat_map(Self::atoms);
        self.terms.keys().chain(inner).collect()
    }

    /// Whether it depends on a variable other than through the variable's digits.
    pub fn has_whole(&self, variable: &Self) -> bool {
        self.terms.keys().any(|atom| match atom.inner() {
            Some(inner) => atom.unit_in(variable).is_none() && inner.has_whole(variable),
            None => variable.as_atom() == Some(atom),
        })
    }

    /// The count and the stride of the lowest digits of a variable, as far as they are all that it has of it below them.
    pub fn digits(&self, variable: &Self) -> Vec<(usize, usize)> {
        let is_tangled = |inner: &Self| {
            inner != variable && inner.atoms().iter().any(|atom| atom.unit_in(variable).is_some())
        };
        if self.terms.keys().filter_map(|atom| atom.inner()).any(is_tangled) {
            return Vec::new();
        }
        let own = self
            .terms
            .iter()
            .filter_map(|(atom, &stride)| Some((atom.unit_in(variable)?, atom.count(), stride)));
        let (mut own, mut reached) = (Vec::from_iter(own), 1);
        own.sort_unstable();
        let lowest = own.iter().enumerate().map_while(|(at, &(unit, count, stride))| {
            (unit == reached).then(|| reached *= count)?;
            let is_apart = own[at + 1..].iter().all(|(above, ..)| above % reached == 0);
            (is_apart && (variable.largest() + 1) % reached == 0).then_some((count as usize, stride as usize))
        });
        lowest.collect()
    }

    /// Where the element at this index lies, if a tensor's rows are stored as columns.
    pub fn transposed(&self, shape: &Shape) -> Self {
        let (row, column) = self.divided(shape.width());
        (column * shape.rows() + row).merged()
    }

    /// The entry of a table at this index.
    pub fn entry(&self, table: &[i64]) -> Self {
        let step = table.get(1).map_or(0, |second| second - table[0]);
        if step >= 0 && table.windows(2).all(|pair| pair[1] - pair[0] == step) {
            return self.clone() * step + table[0];
        }
        Atom::Entry { of: self.clone().into(), table: table.into() }.into()
    }

    /// The position that a layout gives the element at this index.
    pub fn through(&self, layout: &Layout) -> Self {
        let (mut rest, mut position) = (self.clone(), Self::from(layout.start as i64));
        for &(length, stride) in layout.dimensions.iter().rev() {
            let along;
            (rest, along) = rest.divided(length);
            position = position + along * stride;
        }
        position.merged()
    }

    /// The quotient and the remainder.
    pub fn divided(&self, by: usize) -> (Self, Self) {
        let by = by as i64;
        if let Some(parts) = self.divided_exactly(by, true) {
            return parts;
        }
        // The small terms need not pass through the division.
        if let Some((factor, high, low)) = self.factored(by) {
            let (quotient, remainder) = high.divided((by / factor) as usize);
            return (quotient, remainder * factor + low);
        }
        let (whole, rest) = self.separated(by, false);
        (whole + rest.digit(by, i64::MAX), rest.digit(1, by))
    }

    /// The condition that it is among `count` indices from `start` on, unless it always is, and its distance from `start`
    /// where that holds. None if it never does.
    pub fn inside(&self, start: usize, count: usize) -> Option<(Option<Inside>, Self)> {
        let (start, count) = (start as i64, count as i64);
        (self.largest() >= start && self.offset < start + count).then_some(())?;
        if self.offset >= start && self.largest() < start + count {
            return Some((None, self.clone() + -start));
        }
        let (factor, high, low) =
            self.factored(gcd(start, count)).unwrap_or_else(|| (1, self.clone(), Self::default()));
        let of = high + -start / factor;
        let inside = Inside { count: (count / factor).min(of.largest() + 1), of: of.into() };
        Some((Some(inside.clone()), Self::from(Atom::Within(inside)) * factor + low))
    }

    /// With other indices in place of some variables.
    pub fn substituted(&self, value_of: &impl Fn(&str) -> Option<Self>) -> Self {
        let terms = self.terms.iter().map(|(atom, &factor)| {
            let value = match atom {
                Atom::Variable { name, .. } => value_of(name).unwrap_or_else(|| atom.clone().into()),
                Atom::Digit { of, unit, count } => {
                    of.substituted(value_of).divided(*unit as usize).0.divided(*count as usize).1
                }
                Atom::Within(Inside { of, count }) => {
                    Atom::Within(Inside { of: of.substituted(value_of).into(), count: *count }).into()
                }
                Atom::Entry { of, table } => of.substituted(value_of).entry(table),
                Atom::Computed { .. } | Atom::Lane(_) => atom.clone().into(),
            };
            value * factor
        });
        terms.fold(Self::from(self.offset), Add::add).merged()
    }

    /// Its value, given those of its variables, its lane and its computed indices.
    pub fn at(&self, value_of: &impl Fn(&Atom) -> i64) -> i64 {
        let terms = self.terms.iter().map(|(atom, factor)| {
            factor
                * match atom {
                    Atom::Digit { of, unit, count } => of.at(value_of).div_euclid(*unit).rem_euclid(*count),
                    Atom::Within(inside) => inside.of.at(value_of),
                    Atom::Entry { of, table } => {
                        table[of.at(value_of).clamp(0, table.len() as i64 - 1) as usize]
                    }
                    given => value_of(given),
                }
        });
        self.offset + terms.sum::<i64>()
    }

    /// How far it moves when a variable goes from 0 to 1.
    pub fn slope(&self, variable: &Self) -> i64 {
        self.at(&|atom| (variable.as_atom() == Some(atom)).into()) - self.at(&|_| 0)
    }

    /// With each two digits that are neighbours in one number as one.
    pub fn merged(mut self) -> Self {
        while let Some((low, high, both)) = self.neighbours() {
            let factor = self.terms[&low];
            self.terms.retain(|atom, _| *atom != low && *atom != high);
            self = self + both * factor;
        }
        self
    }

    fn neighbours(&self) -> Option<(Atom, Atom, Self)> {
        self.terms.iter().find_map(|(low, factor)| {
            let Atom::Digit { of, unit, count } = low else { return None };
            let (high, _) = self.terms.iter().find(|&(high, &its_factor)| {
                its_factor == factor * count
                    && matches!(high, Atom::Digit { of: same, unit: above, .. } if same == of && *above == unit * count)
            })?;
            Some((low.clone(), high.clone(), of.digit(*unit, count * high.count())))
        })
    }

    fn digit(&self, unit: i64, count: i64) -> Self {
        let all = self.largest() / unit + 1;
        match self.as_atom() {
            _ if unit == 1 && count >= all => self.clone(),
            Some(&Atom::Digit { ref of, unit: inner, count: whole })
                if of.largest() / inner < whole
                    || whole % (unit * if count < all { count } else { 1 }) == 0 =>
            {
                of.digit(inner * unit, count.min(all))
            }
            _ => Atom::Digit { of: self.clone().into(), unit, count: count.min(all) }.into(),
        }
    }

    /// As `by · whole + rest`. If it `splits_atoms`, one that reaches across `by` gives a digit to each.
    fn separated(&self, by: i64, splits_atoms: bool) -> (Self, Self) {
        let (mut whole, mut rest) = (Self::from(self.offset / by), Self::from(self.offset % by));
        for (atom, &factor) in &self.terms {
            let own = Self::from(atom.clone());
            if factor % by == 0 {
                whole = whole + own * (factor / by);
            } else if splits_atoms && by % factor == 0 {
                (whole, rest) =
                    (whole + own.digit(by / factor, i64::MAX), rest + own.digit(1, by / factor) * factor);
            } else {
                rest = rest + own * factor;
            }
        }
        (whole, rest)
    }

    fn divided_exactly(&self, by: i64, splits_atoms: bool) -> Option<(Self, Self)> {
        Some(self.separated(by, splits_atoms)).filter(|(_, rest)| rest.largest() < by)
    }

    /// The largest factor of a number that divides it without new digits, with the quotient and the remainder.
    fn factored(&self, number: i64) -> Option<(i64, Self, Self)> {
        let factors = self.terms.values().map(|&factor| gcd(factor, number)).filter(|&factor| factor > 1);
        let ways = factors.filter_map(|factor| {
            let (high, low) = self.divided_exactly(factor, false)?;
            Some((factor, high, low))
        });
        ways.max_by_key(|(factor, ..)| *factor)
    }
}

impl From<i64> for Index {
    fn from(offset: i64) -> Self {
        Self { terms: BTreeMap::new(), offset }
    }
}

impl From<Atom> for Index {
    fn from(atom: Atom) -> Self {
        Self { terms: (atom.count() > 1).then_some((atom, 1)).into_iter().collect(), offset: 0 }
    }
}

impl<T: Into<Self>> Add<T> for Index {
    type Output = Self;

    fn add(mut self, other: T) -> Self {
        let other = other.into();
        other.terms.into_iter().for_each(|(atom, factor)| *self.terms.entry(atom).or_default() += factor);
        Self { offset: self.offset + other.offset, ..self }
    }
}

impl Mul<i64> for Index {
    type Output = Self;

    fn mul(mut self, by: i64) -> Self {
        self.terms.values_mut().for_each(|factor| *factor *= by);
        self.terms.retain(|_, factor| *factor != 0);
        Self { offset: self.offset * by, ..self }
    }
}

impl Mul<usize> for Index {
    type Output = Self;

    fn mul(self, by: usize) -> Self {
        self * by as i64
    }
}
