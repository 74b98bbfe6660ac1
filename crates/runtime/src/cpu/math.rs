//! Activations on whole vectors. The polynomials are Cephes's.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;

/// Adding this rounds a small number to an integer, which lands in the low bits of the sum.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
/// ln 2 in two parts. The first has so few bits that its multiples are exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// (e^r - 1 - r) / r² for |r| up to ln 2 / 2, highest power first.
const EXP: [f32; 6] = [1.987_569_1e-4, 1.398_199_9e-3, 8.333_452e-3, 4.166_579_6e-2, 0.166_666_66, 0.5];
/// (tanh x - x) / x³ in powers of x², for |x| up to `TANH_LIMIT`.
const TANH: [f32; 5] = [-5.704_988_7e-3, 2.063_908_8e-2, -5.373_971_5e-2, 0.133_314_42, -0.333_332_8];
const TANH_LIMIT: f32 = 0.625;

/// Beyond these, e^x is 0 or infinite anyway.
const EXP_RANGE: [f32; 2] = [-105.0, 89.0];
/// Beyond this, tanh is 1.
const TANH_END: f32 = 10.0;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, coefficients: [f32; N], x: S::f32s) -> S::f32s {
    let mut sum = S::f32s::splat(simd, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// Passes a NaN on.
#[inline(always)]
fn at_most<S: Simd>(simd: S, x: S::f32s, limit: f32) -> S::f32s {
    x.simd_gt(limit).select(S::f32s::splat(simd, limit), x)
}

/// e^x as a factor near 1 and a power of two, which lies in the low bits of the second part.
#[inline(always)]
fn split_exp<S: Simd>(simd: S, x: S::f32s) -> (S::f32s, S::f32s) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let nearest = shifted - ROUNDER;
    let r = nearest.mul_add(-LN_2[1], nearest.mul_add(-LN_2[0], x));
    (polynomial(simd, EXP, r).mul_add(r * r, r) + 1.0, shifted)
}

/// 2 to the sum of `extra` and the power in the low bits of `shifted`.
#[inline(always)]
fn two_to<S: Simd>(shifted: S::f32s, extra: u32) -> S::f32s {
    let bits: S::u32s = shifted.bitcast();
    ((bits + (127 + extra)) << 23).bitcast()
}

#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (factor, shifted) = split_exp(simd, -at_most(simd, -at_most(simd, x, EXP_RANGE[1]), -EXP_RANGE[0]));
    // In two parts, since one cannot reach the ends of the range.
    let half = (shifted - ROUNDER).mul_add(0.5, ROUNDER);
    factor * two_to::<S>(half, 0) * two_to::<S>(shifted - half + ROUNDER, 0)
}

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// The power is raised by this, so that it is a normal number.
    const LIFT: u32 = 32;
    let (factor, shifted) = split_exp(simd, -at_most(simd, x.abs(), -EXP_RANGE[0]));
    let small = factor * two_to::<S>(shifted, LIFT) * (1.0 / (1_u64 << LIFT) as f32);
    x.simd_lt(0.0).select(small, S::f32s::splat(simd, 1.0)) / (small + 1.0)
}

#[inline(always)]
pub(super) fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (size, square) = (at_most(simd, x.abs(), TANH_END), x * x);
    // The second form cancels near zero.
    let near = (polynomial(simd, TANH, square) * square).mul_add(size, size);
    let (factor, shifted) = split_exp(simd, size + size);
    let far = S::f32s::splat(simd, -2.0) / factor.mul_add(two_to::<S>(shifted, 0), 1.0) + 1.0;
    size.simd_lt(TANH_LIMIT).select(near, far).copysign(x)
}

/// Unlike `f32::max`, passes a NaN on.
#[inline(always)]
pub(super) fn max<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
    (a.simd_gt(b) | a.is_nan()).select(a, b)
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;
    use wavefold_ir::Unary;

    use super::*;
    use crate::cpu::Vectors;

    const FUNCTIONS: [Unary; 3] = [Unary::Exp, Unary::Sigmoid, Unary::Tanh];

    fn apply(vectors: Vectors, op: Unary, x: f32) -> f32 {
        #[inline(always)]
        fn with<S: Simd>(simd: S, op: Unary, x: f32) -> f32 {
            let x = S::f32s::splat(simd, x);
            match op {
                Unary::Exp => exp(simd, x).as_slice()[0],
                Unary::Sigmoid => sigmoid(simd, x).as_slice()[0],
                _ => tanh(simd, x).as_slice()[0],
            }
        }
        dispatch!(vectors.0, simd => with(simd, op, x))
    }

    #[test]
    fn relative_error_is_small_over_the_whole_range() {
        for (vectors, op) in Vectors::all().into_iter().flat_map(|vectors| FUNCTIONS.map(|op| (vectors, op)))
        {
            for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).filter(|x| !x.is_nan()) {
                let (found, exact) = (apply(vectors, op, x), op.apply(x.into()));
                let error = (f64::from(found) - exact).abs() / exact.abs().max(f32::MIN_POSITIVE.into());
                assert!(found == exact as f32 || error < 2e-7, "{op:?}({x:e}) = {found:e}, not {exact:e}");
            }
        }
    }

    #[test]
    fn infinities_saturate_and_nan_passes_through() {
        fn larger<S: Simd>(simd: S, a: f32, b: f32) -> f32 {
            max::<S>(S::f32s::splat(simd, a), S::f32s::splat(simd, b)).as_slice()[0]
        }
        for vectors in Vectors::all() {
            let ends = |op| [f32::NEG_INFINITY, f32::INFINITY].map(|x| apply(vectors, op, x));
            assert_eq!(FUNCTIONS.map(ends), [[0.0, f32::INFINITY], [0.0, 1.0], [-1.0, 1.0]]);
            assert!(FUNCTIONS.iter().all(|&op| apply(vectors, op, f32::NAN).is_nan()));
            for (a, b) in [(f32::NAN, 1.0), (1.0, f32::NAN)] {
                assert!(dispatch!(vectors.0, simd => larger(simd, a, b)).is_nan());
            }
        }
    }
}
