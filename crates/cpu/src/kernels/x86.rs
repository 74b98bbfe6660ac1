//! The vectors of x86-64.

use std::arch::x86_64::*;

use super::bytes::{ByteKernels, vnni};
use super::lanes::{Kernel, Lanes, Level, operations, transfers};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Avx2(__m256);

impl Lanes for Avx2 {
    transfers!(8);

    operations! {
        add(x, y) _mm256_add_ps(x, y);
        sub(x, y) _mm256_sub_ps(x, y);
        mul(x, y) _mm256_mul_ps(x, y);
        div(x, y) _mm256_div_ps(x, y);
        mul_add(x, y, z) _mm256_fmadd_ps(x, y, z);
        sqrt(x) _mm256_sqrt_ps(x);
        floor(x) _mm256_floor_ps(x);
        at_least(x, limit) _mm256_max_ps(limit, x);
        copysign(x, y) {
            let sign = _mm256_set1_ps(-0.0);
            _mm256_or_ps(_mm256_andnot_ps(sign, x), _mm256_and_ps(sign, y))
        };
        if_less(x, y, yes, no) _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<_CMP_LT_OQ>(x, y));
        if_equal(x, y, yes, no) _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<_CMP_EQ_OQ>(x, y));
        low_bits_as_exponent(x) _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(x)));
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Avx512(__m512);

impl Lanes for Avx512 {
    transfers!(16);

    operations! {
        add(x, y) _mm512_add_ps(x, y);
        sub(x, y) _mm512_sub_ps(x, y);
        mul(x, y) _mm512_mul_ps(x, y);
        div(x, y) _mm512_div_ps(x, y);
        mul_add(x, y, z) _mm512_fmadd_ps(x, y, z);
        sqrt(x) _mm512_sqrt_ps(x);
        floor(x) _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
        at_least(x, limit) _mm512_max_ps(limit, x);
        copysign(x, y) {
            let sign = _mm512_set1_ps(-0.0);
            _mm512_or_ps(_mm512_andnot_ps(sign, x), _mm512_and_ps(sign, y))
        };
        if_less(x, y, yes, no) _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(x, y), no, yes);
        if_equal(x, y, yes, no) _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(x, y), no, yes);
        low_bits_as_exponent(x) _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(x)));
        scale(x, power) _mm512_scalef_ps(x, power);
    }
}

/// The parts of [`Level`] that differ only in the features that they need.
macro_rules! level {
    ($($feature:tt),*) => {
        fn is_present() -> bool {
            $(is_x86_feature_detected!($feature))&&*
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn run<K: Kernel>(work: &K::Work) {
            // SAFETY: the caller's promise.
            unsafe { K::run::<Self>(work) }
        }

        #[inline(always)]
        fn fetch_near(address: *const f32) {
            // SAFETY: it cannot fault.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        }

        #[inline(always)]
        fn fetch_far(address: *const f32) {
            // SAFETY: it cannot fault.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
    };
}

impl Avx2 {
    /// The mask of the first `count` lanes.
    #[inline(always)]
    fn first(count: usize) -> __m256i {
        // SAFETY: as for its other operations.
        unsafe {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
    }
}

impl Level for Avx2 {
    const NAME: &str = "avx2";
    const PANEL: usize = 2;

    level!("avx2", "fma");

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise. The other lanes are not touched.
        Self(unsafe { _mm256_maskload_ps(from, Self::first(count)) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the same.
        unsafe { _mm256_maskstore_ps(to, Self::first(count), self.0) }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: as for its other operations.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            [Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))]
        }
    }
}

impl Level for Avx512 {
    const NAME: &str = "avx512";
    const PANEL: usize = 4;

    level!("avx512f", "avx512dq", "avx512vl");

    fn byte_kernels() -> Option<ByteKernels> {
        vnni::kernels()
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise. The other lanes are not touched.
        Self(unsafe { _mm512_maskz_loadu_ps(((1_u32 << count) - 1) as u16, from) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the same.
        unsafe { _mm512_mask_storeu_ps(to, ((1_u32 << count) - 1) as u16, self.0) }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: as for its other operations.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            ]
        }
    }
}
