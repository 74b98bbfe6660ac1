//! The three kinds of number that memory holds.

use wavefold_ir::Scalar;

/// A number as it lies among 32-bit words, which is not always on a multiple of its size.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Held<T: Copy>(pub T);

/// `f32`, `f64` or `i64`. Any bits are one.
pub(crate) trait Element: Copy + Default {
    const WORDS: usize = size_of::<Self>() / size_of::<f32>();

    fn scalar(self) -> Scalar;
    fn from_scalar(scalar: Scalar) -> Self;
    /// `self + a * b`, which wraps if it is an integer.
    fn plus_product(self, a: Self, b: Self) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn scalar(self) -> Scalar {
        f64::from(self).into()
    }

    #[inline(always)]
    fn from_scalar(scalar: Scalar) -> Self {
        scalar.float() as f32
    }

    #[inline(always)]
    fn plus_product(self, a: Self, b: Self) -> Self {
        self + a * b
    }
}

impl Element for f64 {
    #[inline(always)]
    fn scalar(self) -> Scalar {
        self.into()
    }

    #[inline(always)]
    fn from_scalar(scalar: Scalar) -> Self {
        scalar.float()
    }

    #[inline(always)]
    fn plus_product(self, a: Self, b: Self) -> Self {
        self + a * b
    }
}

impl Element for i64 {
    #[inline(always)]
    fn scalar(self) -> Scalar {
        self.into()
    }

    #[inline(always)]
    fn from_scalar(scalar: Scalar) -> Self {
        scalar.integer()
    }

    #[inline(always)]
    fn plus_product(self, a: Self, b: Self) -> Self {
        self.wrapping_add(a.wrapping_mul(b))
    }
}

/// The numbers that these words hold.
#[inline(always)]
pub(crate) fn numbers<T: Element>(words: &[f32]) -> &[Held<T>] {
    // SAFETY: the same memory and alignment, and any bits are an element.
    unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), words.len() / T::WORDS) }
}

/// The same, to write them.
#[inline(always)]
pub(crate) fn numbers_mut<T: Element>(words: &mut [f32]) -> &mut [Held<T>] {
    // SAFETY: as in `numbers`.
    unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), words.len() / T::WORDS) }
}
