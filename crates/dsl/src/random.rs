//! Random numbers. Each is a hash of a seed and its own position, so the backward pass can draw it again.

use std::f64::consts::SQRT_2;
use std::ops::Range;

use wavefold_ir::DType;

use crate::constants::{columns, require_float};
use crate::discrete::{BoolTensor, IntTensor};
use crate::dropout::{Seed, hash};
use crate::limits::element_count;
use crate::recorder::complain;
use crate::tensor::Tensor;

/// The binary digits of a float.
fn digits(dtype: DType) -> i32 {
    match dtype {
        DType::Bf16 => 8,
        DType::F16 => 11,
        DType::F64 => 53,
        _ => 24,
    }
}

impl Seed {
    /// Integers that are spread evenly over all of `I64`. One seed always gives the same ones, and all other random
    /// numbers are made from them: derive a seed for each use with [`at`](Self::at).
    #[track_caller]
    pub fn bits(self, shape: impl Into<Vec<usize>>) -> IntTensor {
        let shape = shape.into();
        IntTensor(hash(self.key, columns(element_count(&shape)).reshape(shape)).0)
    }

    /// `F32`s that are spread evenly from 0 to below 1.
    #[track_caller]
    pub fn uniform(self, shape: impl Into<Vec<usize>>) -> Tensor {
        self.uniform_as(shape, DType::F32)
    }

    /// The same in any float dtype.
    #[track_caller]
    pub fn uniform_as(self, shape: impl Into<Vec<usize>>, dtype: DType) -> Tensor {
        self.fractions(shape.into(), dtype, 0)
    }

    /// The same, but never 0, so that it has a logarithm.
    #[track_caller]
    pub fn open_uniform_as(self, shape: impl Into<Vec<usize>>, dtype: DType) -> Tensor {
        self.fractions(shape.into(), dtype, 1)
    }

    /// `F32`s from the normal distribution with mean 0 and variance 1.
    #[track_caller]
    pub fn normal(self, shape: impl Into<Vec<usize>>) -> Tensor {
        self.normal_as(shape, DType::F32)
    }

    /// The same in any float dtype.
    #[track_caller]
    pub fn normal_as(self, shape: impl Into<Vec<usize>>, dtype: DType) -> Tensor {
        let uniform = self.open_uniform_as(shape, dtype.promoted(DType::F32));
        ((uniform * 2.0 - 1.0).erfinv() * Tensor::number(SQRT_2)).cast(dtype)
    }

    /// For each element, true with that probability.
    #[track_caller]
    pub fn bernoulli(self, probability: Tensor) -> BoolTensor {
        self.uniform_as(probability.shape(), probability.dtype().promoted(DType::F32)).less(probability)
    }

    /// Integers that are spread evenly over a range.
    #[track_caller]
    pub fn integers(self, shape: impl Into<Vec<usize>>, range: Range<i64>) -> IntTensor {
        if range.is_empty() {
            complain(
                format!("`integers` needs a range that is not empty, but got {range:?}"),
                "its end is left out",
            );
        }
        let count = IntTensor::full_as([], range.end.wrapping_sub(range.start), DType::U64);
        (self.bits(shape).cast(DType::U64) % count).cast(DType::I64) + range.start
    }

    /// A column of each row, drawn with the probabilities `logits.softmax()`, as a row of width 1.
    #[track_caller]
    pub fn categorical(self, logits: Tensor) -> IntTensor {
        let uniform = self.open_uniform_as(logits.shape(), logits.dtype().promoted(DType::F32));
        // The largest of the logits plus Gumbel noise has just that distribution.
        (logits - (-uniform.log()).log()).argmax()
    }

    /// Multiples of the smallest step that the dtype has below 1. `lowest` is joined to their bits.
    #[track_caller]
    fn fractions(self, shape: Vec<usize>, dtype: DType, lowest: i32) -> Tensor {
        require_float(dtype);
        let steps = self.bits(shape) & ((1i64 << digits(dtype)) - 1);
        let steps = if lowest == 0 { steps } else { steps | lowest };
        steps.to_float_as(dtype) * Tensor::number(2f64.powi(-digits(dtype)))
    }
}
