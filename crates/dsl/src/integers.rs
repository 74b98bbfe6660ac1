//! Division with a whole quotient, and operations on bits.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Shl, Shr, Sub};

use wavefold_ir::{Binary, DType, Op};

use crate::discrete::{BoolTensor, IntTensor};
use crate::tensor::{Tensor, apply};

impl Tensor {
    /// Each quotient rounded towards zero.
    #[track_caller]
    pub fn div_trunc(self, divisor: impl Into<Self>) -> Self {
        self.divided(Binary::Div, divisor.into()).trunc()
    }

    /// Each quotient rounded down.
    #[track_caller]
    pub fn div_floor(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        let (rest, plain) = (self.fmod(divisor), self / divisor);
        // The plain quotient of floats may have been rounded up to a whole number.
        let quotient = match plain.dtype().is_float() {
            true => divisor.is_nonzero().select(((self - rest) / divisor).round(), plain.floor()),
            false => plain,
        };
        has_other_sign(rest, divisor).select(quotient - quotient.like(1.0), quotient)
    }

    /// What [`div_trunc`](Self::div_trunc) leaves, exactly. It has the sign of the dividend.
    #[track_caller]
    pub fn fmod(self, divisor: impl Into<Self>) -> Self {
        self.divided(Binary::Fmod, divisor.into())
    }

    /// What [`div_floor`](Self::div_floor) leaves. It has the sign of the divisor, as Python's `%` does.
    #[track_caller]
    pub fn remainder(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        let rest = self.fmod(divisor);
        has_other_sign(rest, divisor).select(rest + divisor, rest)
    }

    #[track_caller]
    fn divided(self, how: Binary, divisor: Self) -> Self {
        let result = apply(Op::Binary(how), &[self, divisor]);
        if result.dtype().is_integer() && divisor.known().is_none_or(|number| number.get() == 0.0) {
            divisor.is_nonzero().assert("an integer is divided by 0");
        }
        result
    }
}

#[track_caller]
fn has_other_sign(rest: Tensor, divisor: Tensor) -> BoolTensor {
    let zero = rest.like(0.0);
    divisor.less(zero).select(rest.greater(zero), rest.less(zero))
}

/// For front ends, whose `Tensor`s may hold integers or booleans.
#[doc(hidden)]
impl Tensor {
    #[track_caller]
    pub fn bitwise_and(self, other: Self) -> Self {
        self.on_bits(other, Binary::And)
    }

    #[track_caller]
    pub fn bitwise_or(self, other: Self) -> Self {
        self.on_bits(other, Binary::Or)
    }

    #[track_caller]
    pub fn bitwise_xor(self, other: Self) -> Self {
        self.on_bits(other, Binary::Xor)
    }

    #[track_caller]
    pub fn bitwise_not(self) -> Self {
        if self.dtype() == DType::Bool {
            Self((!BoolTensor(self.0)).0)
        } else {
            self.bitwise_xor(self.like(-1.0))
        }
    }

    #[track_caller]
    pub fn shift_left(self, count: Self) -> Self {
        self.on_bits(count, Binary::ShiftLeft)
    }

    #[track_caller]
    pub fn shift_right(self, count: Self) -> Self {
        self.on_bits(count, Binary::ShiftRight)
    }

    #[track_caller]
    fn on_bits(self, other: Self, how: Binary) -> Self {
        let (a, b) = (BoolTensor(self.0), BoolTensor(other.0));
        match (self.dtype().promoted(other.dtype()), how) {
            (DType::Bool, Binary::And) => Self((a & b).0),
            (DType::Bool, Binary::Or) => Self((a | b).0),
            (DType::Bool, Binary::Xor) => Self((a ^ b).0),
            _ => apply(Op::Binary(how), &[self, other]),
        }
    }
}

macro_rules! operators {
    ($($op:ident $method:ident => $untyped:ident),+) => {$(
        impl<T: Into<IntTensor>> $op<T> for IntTensor {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                Self(Tensor(self.0).$untyped(Tensor(other.into().0)).0)
            }
        }
    )+};
}

operators! {
    Add add => add, Sub sub => sub, Mul mul => mul, Div div => div_trunc, Rem rem => fmod,
    BitAnd bitand => bitwise_and, BitOr bitor => bitwise_or, BitXor bitxor => bitwise_xor,
    Shl shl => shift_left, Shr shr => shift_right
}

impl Neg for IntTensor {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        Self((-Tensor(self.0)).0)
    }
}

impl Not for IntTensor {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        Self(Tensor(self.0).bitwise_not().0)
    }
}
