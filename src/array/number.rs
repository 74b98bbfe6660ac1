//! One number on its way from one dtype to another.

use wavefold_ir::{DType, Number, Scalar};

/// Whether an array's memory serves for the other dtype as it is.
pub(crate) fn is_held_alike(from: DType, to: DType) -> bool {
    from == to || from.computed_as() == to
}

/// Whether a cast changes a number by no more than rounding it to a float.
#[inline]
pub(crate) fn fits(number: Number, to: DType) -> bool {
    let cast = Number { scalar: number.scalar.cast(number.dtype, to), dtype: to };
    if to.is_float() { cast.get().is_finite() || !number.get().is_finite() } else { are_equal(number, cast) }
}

/// Refuses a number that does not [fit](fits).
#[inline]
pub(crate) fn check(number: Number, to: DType) -> Result<(), String> {
    if fits(number, to) { Ok(()) } else { Err(refusal(number, to)) }
}

#[cold]
fn refusal(number: Number, to: DType) -> String {
    let shown = show(number);
    if to == DType::Bool {
        format!("{shown} is neither 0 nor 1")
    } else if number.get().is_nan() || number.get().fract().abs() > 0.0 {
        format!("{shown} is not a whole number")
    } else {
        format!("{shown} is beyond the range of {to}")
    }
}

/// The value of a whole number. One beyond `i128`, and so beyond every integer dtype, becomes its limit.
#[inline]
fn whole(Number { scalar, dtype }: Number) -> Option<i128> {
    match dtype.is_integer() {
        true => Some(dtype.value_of(scalar.integer())),
        false => (scalar.float().fract() == 0.0).then(|| scalar.float() as i128),
    }
}

/// Whether the values are exactly the same.
#[inline]
pub(crate) fn are_equal(a: Number, b: Number) -> bool {
    if a.dtype.is_integer() || b.dtype.is_integer() { whole(a) == whole(b) } else { a.get() == b.get() }
}

/// `a - b`. It is not 0 for large integers that round to the same `f64`.
#[inline]
pub(crate) fn difference(a: Number, b: Number) -> f64 {
    match a.dtype.is_integer() && b.dtype.is_integer() {
        true => (a.dtype.value_of(a.scalar.integer()) - b.dtype.value_of(b.scalar.integer())) as f64,
        false => a.get() - b.get(),
    }
}

/// With no more digits than its dtype has.
pub(crate) fn show(number: Number) -> String {
    match number.dtype.held_as() {
        DType::F32 => format!("{:?}", number.get() as f32),
        _ => number.to_string(),
    }
}

/// The number in an executor's memory, which is [`DType::words`] long.
#[inline]
pub(crate) fn load(words: &[f32], dtype: DType) -> Number {
    let scalar = match dtype.held_as() {
        DType::I64 => Scalar::from(bytemuck::cast::<_, i64>([words[0], words[1]])),
        DType::F64 => Scalar::from(bytemuck::cast::<_, f64>([words[0], words[1]])),
        _ => Scalar::from(f64::from(words[0])),
    };
    Number { scalar, dtype }
}

/// Casts a number to `dtype`, and puts it in such memory.
#[inline]
pub(crate) fn store(words: &mut [f32], dtype: DType, number: Number) {
    let scalar = number.scalar.cast(number.dtype, dtype);
    match dtype.held_as() {
        DType::I64 => words.copy_from_slice(bytemuck::cast_slice(&[scalar.integer()])),
        DType::F64 => words.copy_from_slice(bytemuck::cast_slice(&[scalar.float()])),
        _ => words[0] = scalar.float() as f32,
    }
}
