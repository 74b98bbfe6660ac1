//! Mathematical functions of each element.

use std::f64::consts::{LOG2_E, LOG10_E};

use wavefold_ir::{Binary, DType, Op, Unary};

use crate::discrete::BoolTensor;
use crate::tensor::{Tensor, apply};

macro_rules! float_functions {
    ($($(#[$doc:meta])* $method:ident => $op:ident;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self) -> Self {
            apply(Op::Unary(Unary::$op), &[self.floating()])
        }
    )+};
}

impl Tensor {
    float_functions! {
        /// `1 / (1 + exp(-x))` of each element.
        sigmoid => Sigmoid;
        /// The hyperbolic tangent of each element.
        tanh => Tanh;
        /// The exponential of each element.
        exp => Exp;
        /// The natural logarithm of each element.
        log => Log;
        /// The square root of each element.
        sqrt => Sqrt;
        /// `1 / sqrt(x)` of each element.
        rsqrt => Rsqrt;
        /// `exp(x) - 1` of each element, accurate near 0.
        expm1 => Expm1;
        /// `log(1 + x)` of each element, accurate near 0.
        log1p => Log1p;
        /// The error function of each element.
        erf => Erf;
        /// `1 - erf(x)` of each element, accurate where that is small.
        erfc => Erfc;
        /// The inverse of the error function of each element.
        erfinv => Erfinv;
        /// The sine of each element.
        sin => Sin;
        /// The cosine of each element.
        cos => Cos;
        /// The tangent of each element.
        tan => Tan;
        /// The inverse sine of each element.
        asin => Asin;
        /// The inverse cosine of each element.
        acos => Acos;
        /// The inverse tangent of each element.
        atan => Atan;
        /// The hyperbolic sine of each element.
        sinh => Sinh;
        /// The hyperbolic cosine of each element.
        cosh => Cosh;
        /// The inverse hyperbolic sine of each element.
        asinh => Asinh;
        /// The inverse hyperbolic cosine of each element.
        acosh => Acosh;
        /// The inverse hyperbolic tangent of each element.
        atanh => Atanh;
        /// The logarithm of the gamma function's absolute value, of each element.
        lgamma => Lgamma;
        /// The slope of [`lgamma`](Self::lgamma) at each element.
        digamma => Digamma;
    }

    /// Each element rounded down.
    #[track_caller]
    pub fn floor(self) -> Self {
        if self.dtype().is_float() { apply(Op::Unary(Unary::Floor), &[self]) } else { self }
    }

    /// Each element rounded up.
    #[track_caller]
    pub fn ceil(self) -> Self {
        if self.dtype().is_float() { -(-self).floor() } else { self }
    }

    /// Each element rounded towards zero.
    #[track_caller]
    pub fn trunc(self) -> Self {
        if self.dtype().is_float() { self.abs().floor().copysign(self) } else { self }
    }

    /// Each element rounded to the nearest whole number, and from halfway to the even one.
    #[track_caller]
    pub fn round(self) -> Self {
        if self.dtype().is_float() { apply(Op::Unary(Unary::Round), &[self]) } else { self }
    }

    /// 1 for each positive element, -1 for each negative one, and otherwise 0.
    #[track_caller]
    pub fn sign(self) -> Self {
        let zero = self.like(0.0);
        self.greater(zero).select(self.like(1.0), self.less(zero).select(self.like(-1.0), zero))
    }

    /// The square of each element.
    #[track_caller]
    pub fn square(self) -> Self {
        self * self
    }

    /// 2 to the power of each element.
    #[track_caller]
    pub fn exp2(self) -> Self {
        Self::from(2.0).pow(self)
    }

    /// The logarithm of each element to base 2.
    #[track_caller]
    pub fn log2(self) -> Self {
        self.log_to_base(2.0, LOG2_E)
    }

    /// The logarithm of each element to base 10.
    #[track_caller]
    pub fn log10(self) -> Self {
        self.log_to_base(10.0, LOG10_E)
    }

    /// It is whole for a whole power of the base, so that `floor` of it counts digits.
    #[track_caller]
    fn log_to_base(self, base: f32, factor: f64) -> Self {
        let near = self.log() * Self::number(factor);
        let (whole, miss) = (near.round(), (near.round() - near).detach());
        let is_power = Self::from(base).pow(whole).equals(self) & !miss.is_nan();
        near + is_power.select(miss, miss.like(0.0))
    }

    /// The angle of the point whose `y` is each element, and whose `x` is its partner.
    #[track_caller]
    pub fn atan2(self, x: impl Into<Self>) -> Self {
        apply(Op::Binary(Binary::Atan2), &[self.floating(), x.into()])
    }

    /// Each element with the sign of its partner.
    #[track_caller]
    pub fn copysign(self, sign: impl Into<Self>) -> Self {
        apply(Op::Binary(Binary::CopySign), &[self.floating(), sign.into()])
    }

    /// `log(exp(a) + exp(b))` of each element and its partner, without overflow.
    #[track_caller]
    pub fn logaddexp(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        let (larger, smaller) = (self.maximum(other).floating(), self.minimum(other).floating());
        larger + (smaller - larger.finite_or_zero()).min(0.0).exp().log1p()
    }

    /// As [`max`](Self::max), but each side of a tie gets half the gradient, as in PyTorch.
    #[track_caller]
    pub fn maximum(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.shared_at_ties(other, self.max(other))
    }

    /// As [`min`](Self::min), but each side of a tie gets half the gradient, as in PyTorch.
    #[track_caller]
    pub fn minimum(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.shared_at_ties(other, self.min(other))
    }

    #[track_caller]
    fn shared_at_ties(self, other: Self, extreme: Self) -> Self {
        if !extreme.dtype().is_float() {
            return extreme;
        }
        self.equals(other).select(self * 0.5 + other * 0.5, extreme)
    }

    /// Whether each element is NaN.
    #[track_caller]
    pub fn is_nan(self) -> BoolTensor {
        !self.equals(self)
    }

    /// Whether each element is infinite.
    #[track_caller]
    pub fn is_infinite(self) -> BoolTensor {
        self.floating().abs().equals(f32::INFINITY)
    }

    /// Whether each element is neither infinite nor NaN.
    #[track_caller]
    pub fn is_finite(self) -> BoolTensor {
        self.floating().abs().less(f32::INFINITY)
    }

    #[track_caller]
    pub(crate) fn finite_or_zero(self) -> Self {
        self.is_finite().select(self, self.like(0.0))
    }

    /// Numbers that compare the other way round. Doing it twice gives the first ones back.
    #[track_caller]
    pub(crate) fn order_reversed(self) -> Self {
        if self.dtype().is_float() { -self } else { self.bitwise_not() }
    }

    /// Whether each element is not 0.
    #[track_caller]
    pub(crate) fn is_nonzero(self) -> BoolTensor {
        BoolTensor(self.converted(DType::Bool).0)
    }
}
