//! The vectors of x86-64.

use std::arch::x86_64::*;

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

macro_rules! level {
    ($vector:ident, $name:literal, $panel:literal, $($feature:tt),*) => {
        impl Level for $vector {
            const NAME: &str = $name;
            const PANEL: usize = $panel;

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
        }
    };
}

level!(Avx2, "avx2", 2, "avx2", "fma");
level!(Avx512, "avx512", 4, "avx512f", "avx512dq", "avx512vl");
