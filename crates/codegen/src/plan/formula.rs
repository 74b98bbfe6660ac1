//! Integers that follow from the sizes of a call.

use std::ops;
use std::sync::Arc;

use wavefold_ir::{Extent, Id, SizeId, Sizes, id};

id!(
    /// A loop's index, or a value that a statement defines.
    VariableId, "v"
);

/// An integer, or a condition, which holds unless it is 0. Arithmetic saturates instead of overflowing.
#[derive(Clone, Debug)]
pub(crate) enum Formula {
    Number(i128),
    Size(SizeId),
    Variable(VariableId),
    Binary(Operation, Arc<[Formula; 2]>),
    /// The square root, rounded down.
    Root(Arc<Formula>),
    /// A condition, the value if it holds, and the value otherwise.
    Select(Arc<[Formula; 3]>),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Add,
    Sub,
    Mul,
    /// By a positive number, rounding down.
    Div,
    Min,
    Max,
    Less,
}

/// What formulas refer to.
pub(crate) struct Bindings<'a> {
    sizes: &'a Sizes,
    variables: Vec<i128>,
}

impl Formula {
    /// The number of points that some extents span.
    pub fn product(extents: impl IntoIterator<Item = Extent>) -> Self {
        extents.into_iter().map(Self::from).reduce(ops::Mul::mul).unwrap_or(Self::Number(1))
    }

    pub fn div_ceil(&self, divisor: impl Into<Self>) -> Self {
        (self - 1) / divisor + 1
    }

    pub fn min(&self, other: impl Into<Self>) -> Self {
        self.binary(Operation::Min, other)
    }

    pub fn max(&self, other: impl Into<Self>) -> Self {
        self.binary(Operation::Max, other)
    }

    pub fn root(&self) -> Self {
        Self::Root(self.clone().into())
    }

    /// 1 or 0.
    pub fn less(&self, other: impl Into<Self>) -> Self {
        self.binary(Operation::Less, other)
    }

    /// 1 or 0.
    pub fn greater(&self, other: impl Into<Self>) -> Self {
        other.into().less(self)
    }

    pub fn or(&self, other: Self) -> Self {
        self.select(1, other)
    }

    pub fn select(&self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::Select([self.clone(), yes.into(), no.into()].into())
    }

    /// Its value as a count, if it has no variables.
    pub fn at(&self, sizes: &Sizes) -> usize {
        Bindings::new(sizes).count(self)
    }

    fn binary(&self, operation: Operation, other: impl Into<Self>) -> Self {
        Self::Binary(operation, [self.clone(), other.into()].into())
    }
}

impl<'a> Bindings<'a> {
    pub fn new(sizes: &'a Sizes) -> Self {
        Self { sizes, variables: Vec::new() }
    }

    pub fn set(&mut self, variable: VariableId, value: i128) {
        self.variables.resize(self.variables.len().max(variable.index() + 1), 0);
        self.variables[variable.index()] = value;
    }

    pub fn value(&self, formula: &Formula) -> i128 {
        match formula {
            Formula::Number(number) => *number,
            Formula::Size(size) => self.sizes[*size] as i128,
            Formula::Variable(variable) => self.variables[variable.index()],
            Formula::Root(of) => self.value(of).isqrt(),
            Formula::Select(parts) => self.value(&parts[if self.value(&parts[0]) != 0 { 1 } else { 2 }]),
            Formula::Binary(operation, sides) => {
                let (a, b) = (self.value(&sides[0]), self.value(&sides[1]));
                match operation {
                    Operation::Add => a.saturating_add(b),
                    Operation::Sub => a.saturating_sub(b),
                    Operation::Mul => a.saturating_mul(b),
                    Operation::Div => a.div_euclid(b),
                    Operation::Min => a.min(b),
                    Operation::Max => a.max(b),
                    Operation::Less => (a < b).into(),
                }
            }
        }
    }

    /// The nearest `usize`.
    pub fn count(&self, formula: &Formula) -> usize {
        self.value(formula).clamp(0, usize::MAX as i128) as usize
    }

    /// The nearest `i64`.
    pub fn integer(&self, formula: &Formula) -> i64 {
        self.value(formula).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }
}

macro_rules! arithmetic {
    ($($Trait:ident $method:ident),*) => {$(
        impl<T: Into<Formula>> ops::$Trait<T> for Formula {
            type Output = Formula;
            fn $method(self, other: T) -> Formula {
                self.binary(Operation::$Trait, other)
            }
        }
        impl<T: Into<Formula>> ops::$Trait<T> for &Formula {
            type Output = Formula;
            fn $method(self, other: T) -> Formula {
                self.binary(Operation::$Trait, other)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);

macro_rules! numbers {
    ($($Type:ty),*) => {$(
        impl From<$Type> for Formula {
            fn from(number: $Type) -> Self {
                Self::Number(number as i128)
            }
        }
    )*};
}
numbers!(bool, i32, i64, usize);

impl From<Extent> for Formula {
    fn from(extent: Extent) -> Self {
        match extent {
            Extent::Fixed(length) => length.into(),
            Extent::Named(size) => Self::Size(size),
        }
    }
}

impl From<&Formula> for Formula {
    fn from(formula: &Formula) -> Self {
        formula.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_round_as_asked_and_saturate() {
        let (size, at) = (Formula::Size(SizeId::new(0)), |value| Sizes::from_iter([value]));
        assert_eq!([0, 1, 8, 9].map(|value| size.div_ceil(8).at(&at(value))), [0, 1, 1, 2]);
        assert_eq!((&size - 5).at(&at(3)), 0);
        assert_eq!((&size * &size * &size).div_ceil(256).at(&at(usize::MAX)), usize::MAX);
    }
}
