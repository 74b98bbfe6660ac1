//! Activations and normalisations, written with the other operations so that no later level needs to know them.

use std::f64::consts::FRAC_1_SQRT_2;

use crate::axes::Axis;
use crate::composite::composite;
use crate::tensor::Tensor;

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
        self * 0.5 * ((self * Self::number(FRAC_1_SQRT_2)).erf() + 1.0)
    }

    /// The exponentials of each row, divided by their sum, without overflow.
    #[track_caller]
    pub fn softmax(self) -> Self {
        let powers = (self - self.detach().row_max()).exp();
        powers / powers.row_sum()
    }

    /// The logarithm of [`softmax`](Self::softmax), without underflow.
    #[track_caller]
    pub fn log_softmax(self) -> Self {
        let shifted = self - self.detach().row_max();
        shifted - shifted.exp().row_sum().log()
    }

    /// [`softmax`](Self::softmax) along any dimension.
    #[track_caller]
    pub fn softmax_along(self, axis: impl Axis) -> Self {
        composite(|| self.along("softmax_along", axis, |rows| Some(rows.softmax())))
    }

    /// [`log_softmax`](Self::log_softmax) along any dimension.
    #[track_caller]
    pub fn log_softmax_along(self, axis: impl Axis) -> Self {
        composite(|| self.along("log_softmax_along", axis, |rows| Some(rows.log_softmax())))
    }

    /// Each row divided by `sqrt(mean(x²) + epsilon)`, or NaN if that mean overflows.
    #[track_caller]
    pub fn rms_norm(self, epsilon: impl Into<Self>) -> Self {
        let mean_square = (self * self).row_mean() + epsilon.into();
        // Dividing by infinity would give zeros, which look like a result.
        let nan_if_infinite = mean_square.detach() * 0.0;
        self * (mean_square + nan_if_infinite).rsqrt()
    }

    /// Each row less its mean, divided by `sqrt(variance + epsilon)`, or NaN if the variance overflows.
    #[track_caller]
    pub fn layer_norm(self, epsilon: impl Into<Self>) -> Self {
        (self - self.row_mean()).rms_norm(epsilon)
    }
}
