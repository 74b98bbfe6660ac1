//! Vectors for any processor: short arrays, which the compiler turns into whatever it has.

use super::lanes::{Kernel, Lanes, Level, operations, transfers};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Portable([f32; 4]);

#[inline(always)]
fn each(lane: impl Fn(usize) -> f32) -> [f32; 4] {
    [lane(0), lane(1), lane(2), lane(3)]
}

impl Lanes for Portable {
    transfers!(4);

    operations! {
        add(x, y) each(|i| x[i] + y[i]);
        sub(x, y) each(|i| x[i] - y[i]);
        mul(x, y) each(|i| x[i] * y[i]);
        div(x, y) each(|i| x[i] / y[i]);
        mul_add(x, y, z) each(|i| x[i] * y[i] + z[i]);
        sqrt(x) each(|i| x[i].sqrt());
        floor(x) each(|i| x[i].floor());
        at_least(x, limit) each(|i| if x[i] < limit[i] { limit[i] } else { x[i] });
        copysign(x, y) each(|i| x[i].copysign(y[i]));
        if_less(x, y, yes, no) each(|i| if x[i] < y[i] { yes[i] } else { no[i] });
        if_equal(x, y, yes, no) each(|i| if x[i] == y[i] { yes[i] } else { no[i] });
        low_bits_as_exponent(x) each(|i| f32::from_bits(x[i].to_bits() << 23));
    }
}

impl Level for Portable {
    const NAME: &str = "portable";
    const PANEL: usize = 2;

    fn is_present() -> bool {
        true
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        [Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]])]
    }

    #[inline(never)]
    unsafe fn run<K: Kernel>(work: &K::Work) {
        // SAFETY: the caller's promise.
        unsafe { K::run::<Self>(work) }
    }
}
