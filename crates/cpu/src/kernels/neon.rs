//! The vectors of AArch64.

use std::arch::aarch64::*;

use super::lanes::{Kernel, Lanes, Level, operations, transfers};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Neon(float32x4_t);

impl Lanes for Neon {
    transfers!(4);

    operations! {
        add(x, y) vaddq_f32(x, y);
        sub(x, y) vsubq_f32(x, y);
        mul(x, y) vmulq_f32(x, y);
        div(x, y) vdivq_f32(x, y);
        mul_add(x, y, z) vfmaq_f32(z, x, y);
        sqrt(x) vsqrtq_f32(x);
        floor(x) vrndmq_f32(x);
        at_least(x, limit) vmaxq_f32(x, limit);
        copysign(x, y) vbslq_f32(vdupq_n_u32(1 << 31), y, x);
        if_less(x, y, yes, no) vbslq_f32(vcltq_f32(x, y), yes, no);
        if_equal(x, y, yes, no) vbslq_f32(vceqq_f32(x, y), yes, no);
        low_bits_as_exponent(x) vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(x)));
    }
}

impl Level for Neon {
    const NAME: &str = "neon";
    const PANEL: usize = 4;

    fn is_present() -> bool {
        std::arch::is_aarch64_feature_detected!("neon")
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: as for its other operations.
        unsafe { [Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))] }
    }

    #[target_feature(enable = "neon")]
    unsafe fn run<K: Kernel>(work: &K::Work) {
        // SAFETY: the caller's promise.
        unsafe { K::run::<Self>(work) }
    }
}
