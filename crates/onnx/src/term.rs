//! A number or a traced tensor. A formula written on terms both folds constants and traces, by the same definitions.

use std::ops::{Add, Div, Mul, Neg, Sub};

use wavefold_dsl::{Tensor, raw};
use wavefold_ir::{Binary, DType, Number, Op, Reduction, Shape, Unary};

#[derive(Clone, Copy)]
pub(crate) enum Term {
    /// A number in a formula, which takes the dtype of what it meets.
    Literal(f64),
    Number(Number),
    Traced(Tensor),
}

macro_rules! methods {
    ($($unary:ident: $function:ident),+; $($binary:ident: $operation:ident),+) => {
        $(pub fn $unary(self) -> Self {
            self.unary(Unary::$function)
        })+

        $(pub fn $binary(self, other: impl Into<Self>) -> Self {
            self.binary(Binary::$operation, other.into())
        })+
    };
}

impl Term {
    methods! {
        abs: Abs, sigmoid: Sigmoid, tanh: Tanh, exp: Exp, log: Log, sqrt: Sqrt, rsqrt: Rsqrt, expm1: Expm1,
        log1p: Log1p, erf: Erf, floor: Floor;
        max: Max, min: Min, pow: Pow, fmod: Fmod, less: Less, equals: Equal
    }

    pub fn tensor(self) -> Tensor {
        match self {
            Self::Literal(value) => Self::Number(Number::new(value)).tensor(),
            Self::Number(number) => raw::apply(Op::Constant(number, Shape::default()), &[]),
            Self::Traced(tensor) => tensor,
        }
    }

    pub fn number(self) -> Option<Number> {
        match self {
            Self::Literal(value) => Some(Number::new(value)),
            Self::Number(number) => Some(number),
            Self::Traced(_) => None,
        }
    }

    pub fn dtype(self) -> DType {
        self.number().map_or_else(|| self.tensor().dtype(), |number| number.dtype)
    }

    /// Rounded to a dtype.
    pub fn cast(self, dtype: DType) -> Self {
        match self.number() {
            Some(number) => Self::Number(Number { scalar: number.scalar.cast(number.dtype, dtype), dtype }),
            None => raw::cast(self.tensor(), dtype).into(),
        }
    }

    /// The same value for arithmetic in a dtype. Unlike a cast, this leaves a half as exact as an `F32`.
    pub fn computed_as(self, dtype: DType) -> Self {
        match self {
            Self::Literal(value) => Self::Number(literal(value, dtype)),
            Self::Number(number) => {
                Self::Number(Number { scalar: number.scalar.cast(number.dtype, dtype.computed_as()), dtype })
            }
            Self::Traced(tensor) if tensor.dtype().computed_as() == dtype.computed_as() => self,
            Self::Traced(_) => self.cast(dtype.computed_as()),
        }
    }

    /// The dtype in which two terms meet. Integers meet a literal that they cannot hold in `F64`.
    fn common_dtype(self, other: Self) -> DType {
        match (self, other) {
            (Self::Literal(value), typed) | (typed, Self::Literal(value)) => match typed.dtype() {
                dtype if dtype.is_float() || literal(value, dtype).get() == value => dtype,
                DType::Bool => DType::F32,
                dtype if value.is_infinite() => dtype,
                _ => DType::F64,
            },
            _ => self.dtype().promoted(other.dtype()),
        }
    }

    /// A function that integers lack takes them as `F64`.
    pub fn unary(self, op: Unary) -> Self {
        let x = if op.takes(self.dtype()) { self } else { self.cast(DType::F64) };
        match x.number() {
            Some(Number { scalar, dtype }) => Self::Number(Number { scalar: op.on(scalar, dtype), dtype }),
            None => raw::apply(Op::Unary(op), &[x.tensor()]).into(),
        }
    }

    pub fn binary(self, op: Binary, other: Self) -> Self {
        let dtype = self.common_dtype(other);
        let (a, b) = (self.computed_as(dtype), other.computed_as(dtype));
        if let (Some(a), Some(b), Ok(result)) =
            (a.number(), b.number(), Op::Binary(op).result_dtype(&[dtype, dtype]))
        {
            return Self::Number(Number { scalar: op.on(a.scalar, b.scalar, dtype), dtype: result });
        }
        match (op, a.number().map(Number::get), b.number().map(Number::get)) {
            (Binary::Mul | Binary::Div | Binary::Pow, _, Some(1.0))
            | (Binary::Add | Binary::Sub, _, Some(0.0))
            | (Binary::Min, _, Some(f64::INFINITY))
            | (Binary::Max, _, Some(f64::NEG_INFINITY)) => a,
            (Binary::Mul, Some(1.0), _) | (Binary::Add, Some(0.0), _) => b,
            // Far cheaper than the general power.
            (Binary::Pow, _, Some(2.0)) => a * a,
            (Binary::Pow, _, Some(3.0)) => a * a * a,
            (Binary::Pow, _, Some(0.5)) => a.sqrt(),
            _ => raw::apply(Op::Binary(op), &[a.tensor(), b.tensor()]).into(),
        }
    }

    /// `yes` where this is true, and `no` elsewhere.
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        let (yes, no) = (yes.into(), no.into());
        let dtype = yes.common_dtype(no);
        let (yes, no) = (yes.computed_as(dtype), no.computed_as(dtype));
        match self.number().map(Number::get) {
            Some(0.0) => no,
            Some(_) => yes,
            None => raw::apply(Op::Select, &[self.tensor(), yes.tensor(), no.tensor()]).into(),
        }
    }

    pub fn greater(self, other: impl Into<Self>) -> Self {
        other.into().less(self)
    }

    pub fn at_most(self, other: Self) -> Self {
        self.less(other).select(1.0, self.equals(other))
    }

    pub fn is_nan(self) -> Self {
        match self.dtype().is_float() {
            true => self.equals(self).equals(0.0),
            false => Self::Number(Number::of(0.0, DType::Bool)),
        }
    }

    /// An integer with every bit flipped.
    pub fn complement(self) -> Self {
        self.binary(Binary::Xor, Self::Number(Number::integer(-1, self.dtype())))
    }

    /// Numbers in the opposite order, which it also undoes. Negation would overflow on integers.
    pub fn mirrored(self) -> Self {
        if self.dtype().is_integer() { self.complement() } else { -self }
    }

    /// What is left by a division that rounds down.
    pub fn modulo(self, divisor: Self) -> Self {
        let left = self.fmod(divisor);
        let left = divisor.less(0.0).select(left.greater(0.0), left.less(0.0)).select(left + divisor, left);
        // Even a 0 has the divisor's sign.
        if left.dtype().is_float() { left.binary(Binary::CopySign, divisor) } else { left }
    }
}

/// A number in a dtype. One that has no infinities takes its least or its greatest number for them.
fn literal(value: f64, dtype: DType) -> Number {
    match dtype {
        DType::Bool => Number::of(value.max(0.0), dtype),
        _ if dtype.is_integer() && value.is_infinite() => {
            let least = Reduction::Max.identity(dtype).integer();
            Number::integer(if value < 0.0 { least } else { !least }, dtype)
        }
        _ => Number::of(value, dtype),
    }
}

impl From<f64> for Term {
    fn from(value: f64) -> Self {
        Self::Literal(value)
    }
}

impl From<Number> for Term {
    fn from(number: Number) -> Self {
        Self::Number(number)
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
        self.unary(Unary::Neg)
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
