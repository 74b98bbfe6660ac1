//! The short-time Fourier transform of a real signal, as a product of its frames with the transform's matrix.

use std::f64::consts::TAU;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::{DType, Scalar};

use crate::call::{self, Call};
use crate::known::{Known, Numbers};
use crate::movement::Windows;
use crate::size::show;
use crate::value::Value;

/// The matrix grows as the square of this.
const LONGEST_FRAME: i64 = 4096;
const LONGEST_STEP: i64 = 1 << 24;

pub(super) fn short_time_transform(call: &Call) -> Outcome<Value> {
    let (signal, window, dtype) = (call.ranked(2)?, call.optional(2), call.dtype_of(&[0, 2])?);
    // PyTorch leaves out the last axis, which holds a real part alone.
    let signal = match signal.rank() {
        2 if dtype.is_float() => signal.clone(),
        3 if dtype.is_float() && signal.size(2).is(1) => call.squeezed(signal, 2)?,
        _ => {
            return Err(format!(
                "its signal must be of real floats, but is {dtype} {}",
                show(&signal.shape())
            ));
        }
    };
    let step = call.constant(1, "frame_step")?.ok_or_else(|| call::missing("frame_step"))?;
    let size = match (call.constant(3, "frame_length")?, window) {
        (Some(length), _) => length,
        (None, Some(window)) if window.rank() == 1 => window.length(0)? as i64,
        (None, _) => return Err(call::missing("frame_length")),
    };
    if !(1..=LONGEST_FRAME).contains(&size) || !(1..=LONGEST_STEP).contains(&step) {
        return Err(format!(
            "its frames have {size} samples and a step of {step}, but the limits are {LONGEST_FRAME} and {LONGEST_STEP}"
        ));
    }
    signal.size(1).require_at_least(&size.into())?;
    let count = (&(&signal.size(1) + -size).over(step)? + 1).dimension()?;
    let windows = Windows { start: 0.into(), count, stride: step, size: size as usize, dilation: 1 };
    let frames = Value::from(call.listed(&signal, 1)?.windows(1, &windows)?);

    let bins = if call.int_or("onesided", 1)? == 0 { windows.size } else { windows.size / 2 + 1 };
    call.store(windows.size * bins * 2 * dtype.words())?;
    let frames = match window {
        Some(window) => {
            call.expect_shape("`window`", window, &[size.into()])?;
            call.zipped(&frames, window, |frame, window| frame * window)?
        }
        None => frames,
    };
    call.divided(&call.product(&frames, &transform(windows.size, bins, dtype).into())?, 2, 2)
}

/// A row for each sample, with the real and the imaginary part of each bin.
fn transform(samples: usize, bins: usize, dtype: DType) -> Known {
    let numbers = (0..samples * bins).flat_map(|at| {
        let (sine, cosine) = (TAU * (at / bins * (at % bins) % samples) as f64 / samples as f64).sin_cos();
        [cosine, -sine].map(Scalar::from)
    });
    Known::new(vec![samples, 2 * bins], dtype, Numbers::of_scalars(dtype, numbers))
}
