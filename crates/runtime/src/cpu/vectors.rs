//! The vector instructions that the kernels use, chosen at run time.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// A set of vector instructions that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Vectors(pub(super) Level);

impl Vectors {
    /// The widest that is in use. The kernels are written for AVX-512 too, but have never been checked on it.
    pub fn best() -> Self {
        let widest = Level::new();
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        let widest = widest.as_avx2().map_or(widest, Level::Avx2);
        Self(widest)
    }

    /// Each of them, from portable code up to the widest.
    pub fn all() -> Vec<Self> {
        let best = Self::best().0;
        let mut levels = vec![Level::fallback()];
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        levels.extend(
            [
                best.as_sse2().map(Level::Sse2),
                best.as_sse4_2().map(Level::Sse4_2),
                best.as_avx2().map(Level::Avx2),
            ]
            .into_iter()
            .flatten(),
        );
        levels.push(best);
        levels.dedup_by_key(|level| std::mem::discriminant(level));
        levels.into_iter().map(Self).collect()
    }

    /// The columns of a panel of a matrix: two vectors. Kernels may read a row up to the next multiple of it.
    pub(super) fn panel(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            2 * S::f32s::LEN
        }
        dispatch!(self.0, simd => of(simd))
    }
}

/// # Safety
/// A whole vector must be readable at `from`.
#[inline(always)]
pub(super) unsafe fn load<S: Simd>(simd: S, from: *const f32) -> S::f32s {
    // SAFETY: the caller's promise.
    S::f32s::from_slice(simd, unsafe { std::slice::from_raw_parts(from, S::f32s::LEN) })
}

/// # Safety
/// A whole vector must be writable at `to`.
#[inline(always)]
pub(super) unsafe fn store<S: Simd>(value: S::f32s, to: *mut f32) {
    // SAFETY: the caller's promise.
    value.store_slice(unsafe { std::slice::from_raw_parts_mut(to, S::f32s::LEN) });
}

/// Asks for a cache line that will be read soon. Any address will do.
#[inline(always)]
pub(super) fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
