//! Activations on whole vectors. All pass a NaN on.

use std::f32::consts::{LN_2, LOG2_E};

use super::lanes::{Lanes, ROUNDER};

/// ln 2 in two parts. The first has so few bits that its multiples are exact.
const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// (e^r - 1 - r) / r² for |r| up to ln 2 / 2, highest power first: the fit with the least relative error in e^r - 1.
const EXP: [f32; 5] = [1.388_251_7e-3, 8.366_547_5e-3, 4.166_72e-2, 0.166_665_43, 0.499_999_97];
/// Beyond these, e^x is 0 or infinite anyway.
const EXP_RANGE: [f32; 2] = [-105.0, 89.0];
/// Beyond this, tanh is 1.
const TANH_END: f32 = 10.0;

/// A numerator and a denominator. Division is slow, so a product of activations shares one.
pub(super) type Ratio<V> = (V, V);

#[inline(always)]
fn polynomial<V: Lanes>([a, b, c, d, e]: [f32; 5], x: V) -> V {
    V::splat(a)
        .mul_add(x, V::splat(b))
        .mul_add(x, V::splat(c))
        .mul_add(x, V::splat(d))
        .mul_add(x, V::splat(e))
}

/// The whole number nearest to `x * factor`.
#[inline(always)]
fn nearest<V: Lanes>(x: V, factor: f32) -> V {
    x.mul_add(V::splat(factor), V::splat(ROUNDER)).sub(V::splat(ROUNDER))
}

/// e^x as a factor near 1 and a power of two.
#[inline(always)]
fn split_exp<V: Lanes>(x: V) -> (V, V) {
    let (power, one) = (nearest(x, LOG2_E), V::splat(1.0));
    let r = power.mul_add(V::splat(-LN_2_PARTS[1]), power.mul_add(V::splat(-LN_2_PARTS[0]), x));
    (polynomial(EXP, r).mul_add(r, one).mul_add(r, one), power)
}

#[inline(always)]
pub(super) fn neg<V: Lanes>(x: V) -> V {
    V::splat(-0.0).sub(x)
}

/// To the nearest whole number, and from halfway to the even one.
#[inline(always)]
pub(super) fn round<V: Lanes>(x: V) -> V {
    // From here on, every number is whole.
    let (whole, size) = (V::splat((1 << 23) as f32), x.copysign(V::splat(1.0)));
    size.if_less(whole, size.add(whole).sub(whole).copysign(x), x)
}

#[inline(always)]
pub(super) fn flush<V: Lanes>(x: V) -> V {
    x.copysign(V::splat(1.0)).if_less(V::splat(f32::MIN_POSITIVE), V::splat(0.0).copysign(x), x)
}

#[inline(always)]
pub(super) fn exp<V: Lanes>(x: V) -> V {
    let [low, high] = [V::splat(EXP_RANGE[0]), V::splat(EXP_RANGE[1])];
    let (factor, power) = split_exp(high.if_less(x, high, x).at_least(low));
    // In two parts, since one cannot reach the end of the range.
    let half = nearest(power, 0.5);
    factor.scale(half).scale(power.sub(half))
}

#[inline(always)]
pub(super) fn sigmoid<V: Lanes>(x: V) -> Ratio<V> {
    let (factor, power) = split_exp(x.copysign(V::splat(-1.0)).at_least(V::splat(EXP_RANGE[0])));
    let (small, one) = (factor.scale(power), V::splat(1.0));
    (x.if_less(V::splat(0.0), small, one), small.add(one))
}

/// With m = (e^(-2|x|) - 1) / 2, it is |m| / (1 + m), which keeps its relative accuracy near zero.
#[inline(always)]
pub(super) fn tanh<V: Lanes>(x: V) -> Ratio<V> {
    /// (e^2r - 1 - 2r) / 2r².
    const HALVED: [f32; 5] = [32.0 * EXP[0], 16.0 * EXP[1], 8.0 * EXP[2], 4.0 * EXP[3], 2.0 * EXP[4]];
    let (y, one) = (x.copysign(V::splat(-1.0)).at_least(V::splat(-TANH_END)), V::splat(1.0));
    let power = nearest(y, 2.0 * LOG2_E);
    let (r, scale) = (power.mul_add(V::splat(-LN_2 / 2.0), y), one.scale(power));
    // The square of `r` would underflow, slowly, long before a decaying state does.
    let reduced = polynomial(HALVED, r).mul(r).mul_add(r, r);
    let m = scale.mul_add(reduced, scale.mul_add(V::splat(0.5), V::splat(-0.5)));
    (m.copysign(x), m.add(one))
}

#[inline(always)]
pub(super) fn max<V: Lanes>(a: V, b: V) -> V {
    b.if_less(a, a, a.if_equal(a, b, a))
}

#[inline(always)]
pub(super) fn min<V: Lanes>(a: V, b: V) -> V {
    a.if_less(b, a, a.if_equal(a, b, a))
}

#[cfg(test)]
mod tests {
    use wavefold_ir::{Binary, DType, Unary};

    use super::super::{Formula, RowWork, Rows, Vectors};

    const FUNCTIONS: [Unary; 3] = [Unary::Exp, Unary::Sigmoid, Unary::Tanh];

    fn apply(vectors: Vectors, formula: Formula, [a, b]: [f32; 2]) -> f32 {
        let mut rows = [[a; 16], [b; 16], [0.0; 16]];
        let [a, b, out] = rows.each_mut().map(|row| Rows { data: row.as_mut_ptr(), stride: 0 });
        let work = RowWork {
            args: [a, b, Rows::NONE],
            repeats: [false; 3],
            out,
            count: 1,
            width: 1,
            dtype: DType::F32,
        };
        // SAFETY: each row holds a whole vector.
        unsafe { (vectors.row_kernel)(formula).unwrap()(&work) };
        rows[2][0]
    }

    fn unary(vectors: Vectors, op: Unary, x: f32) -> f32 {
        apply(vectors, Formula::Unary(op), [x; 2])
    }

    #[test]
    fn relative_error_is_small_over_the_whole_range() {
        for (vectors, op) in Vectors::all().into_iter().flat_map(|vectors| FUNCTIONS.map(|op| (vectors, op)))
        {
            for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).filter(|x| !x.is_nan()) {
                let (found, exact) = (unary(vectors, op, x), op.apply(x.into()));
                let error = (f64::from(found) - exact).abs() / exact.abs().max(f32::MIN_POSITIVE.into());
                assert!(
                    found == exact as f32 || error < 2e-7,
                    "{op:?}({x:e}) = {found:e} with {vectors:?}, not {exact:e}"
                );
            }
        }
    }

    #[test]
    fn infinities_saturate_and_nan_passes_through() {
        for vectors in Vectors::all() {
            let ends = |op| [f32::NEG_INFINITY, f32::INFINITY].map(|x| unary(vectors, op, x));
            assert_eq!(FUNCTIONS.map(ends), [[0.0, f32::INFINITY], [0.0, 1.0], [-1.0, 1.0]]);
            assert!(FUNCTIONS.iter().all(|&op| unary(vectors, op, f32::NAN).is_nan()));
            for args in [[f32::NAN, 1.0], [1.0, f32::NAN]] {
                assert!(apply(vectors, Formula::Binary(Binary::Max), args).is_nan());
                assert!(apply(vectors, Formula::Binary(Binary::Min), args).is_nan());
            }
        }
    }
}
