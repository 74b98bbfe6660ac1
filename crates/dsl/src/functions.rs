//! Activations and normalisations, written with the other operations so that no later level needs to know them.

use std::f32::consts::FRAC_1_SQRT_2;

use wavefold_ir::Op;

use crate::discrete::{BoolTensor, IntTensor};
use crate::tensor::{Tensor, apply};

impl Tensor {
    /// Each element held between two tensors or `f32`s.
    #[track_caller]
    pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        self.max(low).min(high)
    }

    /// `x` where it is positive, and otherwise `slope * x`.
    #[track_caller]
    pub fn leaky_relu(self, slope: f32) -> Self {
        self.greater(0.0).select(self, self * slope)
    }

    /// `x` where it is positive, and otherwise `alpha * (exp(x) - 1)`.
    #[track_caller]
    pub fn elu(self, alpha: f32) -> Self {
        self.greater(0.0).select(self, Self::from(0.0).min(self).expm1() * alpha)
    }

    /// `log(1 + exp(x))` of each element, without overflow.
    #[track_caller]
    pub fn softplus(self) -> Self {
        // A tie goes to the second side, which gives the right slope at 0. So too in `elu`.
        self.relu() + (-self).min(self).exp().log1p()
    }

    /// `x * sigmoid(x)` of each element.
    #[track_caller]
    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }

    /// `x * (1 + erf(x / √2)) / 2` of each element.
    #[track_caller]
    pub fn gelu(self) -> Self {
        self * 0.5 * ((self * FRAC_1_SQRT_2).erf() + 1.0)
    }

    /// The exponentials of each row, divided by their sum, without overflow.
    #[track_caller]
    pub fn softmax(self) -> Self {
        let powers = (self - self.row_max()).exp();
        powers / powers.row_sum()
    }

    /// The logarithm of [`softmax`](Self::softmax), without underflow.
    #[track_caller]
    pub fn log_softmax(self) -> Self {
        let shifted = self - self.row_max();
        shifted - shifted.exp().row_sum().log()
    }

    /// Each row divided by `sqrt(mean(x²) + epsilon)`.
    #[track_caller]
    pub fn rms_norm(self, epsilon: f32) -> Self {
        self * ((self * self).row_mean() + epsilon).rsqrt()
    }

    /// Each row less its mean, divided by `sqrt(variance + epsilon)`.
    #[track_caller]
    pub fn layer_norm(self, epsilon: f32) -> Self {
        (self - self.row_mean()).rms_norm(epsilon)
    }

    /// The column of each row's first NaN, or else of its first largest element, as a row of width 1.
    #[track_caller]
    pub fn argmax(self) -> IntTensor {
        let is_best = self.equals(self.row_max()) | !self.equals(self);
        let columns = apply(Op::Columns(self.width()), &[]);
        IntTensor((-is_best.select(-columns, Self(IntTensor::from(i32::MIN).0)).row_max()).0)
    }
}

impl IntTensor {
    /// A row that is true only in the column that this integer names, if there is one.
    #[track_caller]
    pub fn one_hot(self, width: usize) -> BoolTensor {
        apply(Op::Columns(width), &[]).equals(Tensor(self.0))
    }
}
