//! A number or a traced tensor. A formula written on terms both folds constants and traces.

use std::ops::{Add, Div, Mul, Neg, Sub};

use wavefold_dsl::{Tensor, raw};
use wavefold_ir::{Binary, Op, Unary};

#[derive(Clone, Copy)]
pub(crate) enum Term {
    Number(f64),
    Traced(Tensor),
}

macro_rules! methods {
    ($($unary:ident: $function:ident),+; $($binary:ident: $operation:ident),+) => {
        $(pub fn $unary(self) -> Self {
            match self {
                Self::Number(x) => Self::Number(Unary::$function.apply(x)),
                Self::Traced(x) => raw::apply(Op::Unary(Unary::$function), &[x]).into(),
            }
        })+

        $(pub fn $binary(self, other: impl Into<Self>) -> Self {
            self.binary(Binary::$operation, other.into())
        })+
    };
}

impl Term {
    methods! {
        negated: Neg, abs: Abs, sigmoid: Sigmoid, tanh: Tanh, exp: Exp, log: Log, sqrt: Sqrt, rsqrt: Rsqrt,
        expm1: Expm1, log1p: Log1p, erf: Erf, floor: Floor;
        max: Max, min: Min, pow: Pow, less: Less, equals: Equal
    }

    pub fn tensor(self) -> Tensor {
        match self {
            Self::Number(value) => raw::number(value),
            Self::Traced(tensor) => tensor,
        }
    }

    pub fn number(self) -> Option<f64> {
        if let Self::Number(value) = self { Some(value) } else { None }
    }

    pub fn binary(self, op: Binary, other: Self) -> Self {
        match (op, self.number(), other.number()) {
            (_, Some(a), Some(b)) => Self::Number(op.apply(a, b)),
            (Binary::Mul | Binary::Div | Binary::Pow, _, Some(1.0))
            | (Binary::Add | Binary::Sub, _, Some(0.0))
            | (Binary::Min, _, Some(f64::INFINITY))
            | (Binary::Max, _, Some(f64::NEG_INFINITY)) => self,
            (Binary::Mul, Some(1.0), _) | (Binary::Add, Some(0.0), _) => other,
            // Far cheaper than the general power.
            (Binary::Pow, _, Some(2.0)) => self * self,
            (Binary::Pow, _, Some(3.0)) => self * self * self,
            (Binary::Pow, _, Some(0.5)) => self.sqrt(),
            _ => raw::apply(Op::Binary(op), &[self.tensor(), other.tensor()]).into(),
        }
    }

    /// `yes` where this is not 0, and `no` elsewhere.
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        match self {
            Self::Number(0.0) => no.into(),
            Self::Number(_) => yes.into(),
            Self::Traced(mask) => raw::as_mask(mask).select(yes.into().tensor(), no.into().tensor()).into(),
        }
    }

    pub fn greater(self, other: impl Into<Self>) -> Self {
        other.into().less(self)
    }

    pub fn at_most(self, other: Self) -> Self {
        self.less(other).select(1.0, self.equals(other))
    }

    pub fn is_nan(self) -> Self {
        self.equals(self).equals(0.0)
    }

    /// Rounded towards zero.
    pub fn truncated(self) -> Self {
        self.less(0.0).select(0.0 - (-self).floor(), self.floor())
    }

    /// The quotient of two integers, rounded towards zero. A division of floats alone can be off by one.
    pub fn whole_quotient(self, divisor: Self) -> Self {
        let (above, below) = (self.abs(), divisor.abs());
        let guess = (above / below).floor();
        let left = above - guess * below;
        let exact = guess + left.less(0.0).select(-1.0, left.less(below).select(0.0, 1.0));
        (self * divisor).less(0.0).select(0.0 - exact, exact)
    }

    /// What is left of an integer by a division that rounds down.
    pub fn modulo(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        let left = self - self.whole_quotient(divisor) * divisor;
        (left * divisor).less(0.0).select(left + divisor, left)
    }
}

impl From<f64> for Term {
    fn from(value: f64) -> Self {
        Self::Number(value)
    }
}

impl From<Tensor> for Term {
    fn from(tensor: Tensor) -> Self {
        Self::Traced(tensor)
    }
}

impl Neg for Term {
    type Output = Self;

    fn neg(self) -> Self {
        self.negated()
    }
}

macro_rules! arithmetic {
    ($($op:ident $method:ident),+) => {$(
        impl<T: Into<Term>> $op<T> for Term {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other.into())
            }
        }

        impl $op<Term> for f64 {
            type Output = Term;

            fn $method(self, other: Term) -> Term {
                Term::from(self).binary(Binary::$op, other)
            }
        }
    )+};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
