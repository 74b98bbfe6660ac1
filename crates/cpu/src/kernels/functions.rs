//! Functions of one number with no branch or call, so that the compiler can vectorise them. Those of f32 work in f64,
//! where reducing an argument loses nothing.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E, PI};

/// π in two parts. The first has 32 bits, so its multiples are exact for an angle that is not [far](is_far).
const PI_HIGH: f64 = f64::from_bits(PI.to_bits() >> 21 << 21);
const PI_LOW: f64 = (PI - PI_HIGH) + 1.224_646_799_147_353_2e-16;
/// Adding this rounds a small number to an integer, which lands in the low bits of the sum.
const ROUNDER: f64 = 1.5 * (1_u64 << 52) as f64;
/// The Taylor series of sin r / r in r², highest power first. For |r| up to π / 2 it is off by less than 10^-9.
const SINE: [f64; 7] = [
    1.0 / 6_227_020_800.0,
    -1.0 / 39_916_800.0,
    1.0 / 362_880.0,
    -1.0 / 5040.0,
    1.0 / 120.0,
    -1.0 / 6.0,
    1.0,
];

/// That of atanh s / s in s². For |s| up to 0.18 it is off by less than 10^-10.
const ATANH: [f64; 6] = [1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0];

/// That of (e^r - 1) / r. For |r| up to ln 2 / 2 it is off by less than 10^-10.
const EXP: [f64; 9] = [
    1.0 / 362_880.0,
    1.0 / 40_320.0,
    1.0 / 5040.0,
    1.0 / 720.0,
    1.0 / 120.0,
    1.0 / 24.0,
    1.0 / 6.0,
    0.5,
    1.0,
];
/// Beyond this, e^x is 0 or infinite as an f32.
const EXP_END: f64 = 120.0;

/// erf x / x in x² / 8 - 1, fitted by least squares at Chebyshev's nodes for |x| up to 4. It is off by 2 · 10^-9.
const ERF: [f64; 18] = [
    -2.140075973643e-04,
    5.860875736032e-04,
    -4.602099085084e-04,
    6.571006940885e-04,
    -2.679919683141e-03,
    5.513123071321e-03,
    -8.591357045286e-03,
    1.396103131401e-02,
    -2.245647877126e-02,
    3.319298712513e-02,
    -4.577494913534e-02,
    5.986188302312e-02,
    -7.472582373275e-02,
    9.021133818534e-02,
    -1.077106090910e-01,
    1.316750332812e-01,
    -1.765762296073e-01,
    3.535309961284e-01,
];
/// Beyond this, erf is 1 as an f32.
const ERF_END: f64 = 4.0;
/// The same for erfinv x / x in √(-ln(1 - x²)) / 2 - 1, which covers every f32 below 1. It is off by 5 · 10^-9.
const ERFINV: [f64; 21] = [
    1.829328644440e-02,
    5.836203756622e-03,
    -1.139617635318e-01,
    -3.063327108904e-02,
    3.252230244120e-01,
    6.563360367503e-02,
    -5.747349406054e-01,
    -6.334615402476e-02,
    7.254102422692e-01,
    -1.218522812621e-02,
    -7.216589245285e-01,
    1.408321231705e-01,
    6.049299572174e-01,
    -2.770644782716e-01,
    -4.252336834906e-01,
    3.874637518110e-01,
    2.146871391102e-01,
    -5.665957696676e-01,
    4.512719231324e-01,
    1.826837660561e+00,
    1.858779109084e+00,
];

#[inline(always)]
fn polynomial(coefficients: &[f64], x: f64) -> f64 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

/// Whether an angle is too large for [`sin`] and [`cos`].
#[inline(always)]
pub(super) fn is_far(angle: f32) -> bool {
    angle.abs() > (1 << 20) as f32
}

/// sin(x + phase · π)
#[inline(always)]
fn shifted_sine(x: f32, phase: f64) -> f32 {
    let x = f64::from(x);
    let rounded = (x * FRAC_1_PI + phase) + ROUNDER;
    let half_turns = (rounded - ROUNDER) - phase;
    let r = (x - half_turns * PI_HIGH) - half_turns * PI_LOW;
    // Each half turn changes the sign.
    f64::from_bits((polynomial(&SINE, r * r) * r).to_bits() ^ rounded.to_bits() << 63) as f32
}

#[inline(always)]
pub(super) fn sin(x: f32) -> f32 {
    shifted_sine(x, 0.0)
}

#[inline(always)]
pub(super) fn cos(x: f32) -> f32 {
    shifted_sine(x, 0.5)
}

/// Whether f64 finds the whole part of `a / b`, and multiplies it by `b`, exactly.
#[inline(always)]
pub(super) fn has_short_quotient(a: f32, b: f32) -> bool {
    (a.abs() < b.abs() * (1 << 26) as f32) & (b.abs() < f32::INFINITY)
}

/// The exact remainder, for a [short quotient](has_short_quotient).
#[inline(always)]
pub(super) fn fmod(a: f32, b: f32) -> f32 {
    let (dividend, divisor) = (f64::from(a), f64::from(b));
    ((dividend - (dividend / divisor).trunc() * divisor) as f32).copysign(a)
}

/// Takes no subnormal, which no f32 is here.
#[inline(always)]
fn logarithm(x: f64) -> f64 {
    // x is 2^power times a number m from √½ to √2, and ln m = 2 atanh s.
    let power = (x.to_bits() as i64).wrapping_sub(FRAC_1_SQRT_2.to_bits() as i64) >> 52;
    let m = f64::from_bits(x.to_bits().wrapping_sub((power << 52) as u64));
    let s = (m - 1.0) / (m + 1.0);
    let ordinary = f64::from(power as i32) * LN_2 + 2.0 * s * polynomial(&ATANH, s * s);
    let positive = if x < f64::INFINITY { ordinary } else { x };
    let other = if x == 0.0 { f64::NEG_INFINITY } else { f64::NAN };
    if x > 0.0 { positive } else { other }
}

#[inline(always)]
pub(super) fn log(x: f32) -> f32 {
    logarithm(x.into()) as f32
}

#[inline(always)]
pub(super) fn log1p(x: f32) -> f32 {
    let result = logarithm(1.0 + f64::from(x)) as f32;
    // Only a number that is its own result loses bits in that sum.
    if x.abs() < f32::EPSILON / 4.0 { x } else { result }
}

/// e^x as 2^n and e^r - 1.
#[inline(always)]
fn split_exp(x: f64) -> (f64, f64) {
    let x = x.clamp(-EXP_END, EXP_END);
    let rounded = x * LOG2_E + ROUNDER;
    let r = x - (rounded - ROUNDER) * LN_2;
    (f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52), polynomial(&EXP, r) * r)
}

#[inline(always)]
pub(super) fn expm1(x: f32) -> f32 {
    let (scale, rest) = split_exp(x.into());
    ((scale * rest + (scale - 1.0)) as f32).copysign(x)
}

/// Whether [`pow`] can take these.
#[inline(always)]
pub(super) fn is_ordinary_power(base: f32, exponent: f32) -> bool {
    base.is_finite() & exponent.is_finite() & ((base != 0.0) | (exponent != 0.0))
}

#[inline(always)]
pub(super) fn pow(base: f32, exponent: f32) -> f32 {
    let (scale, rest) = split_exp(f64::from(exponent) * logarithm(base.abs().into()));
    let size = (scale * rest + scale) as f32;
    let (is_whole, is_even) = (exponent.trunc() == exponent, (exponent / 2.0).trunc() * 2.0 == exponent);
    let signed = if is_whole & !is_even { size.copysign(base) } else { size };
    if (base < 0.0) & !is_whole { f32::NAN } else { signed }
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    let x = f64::from(x).clamp(-ERF_END, ERF_END);
    (x * polynomial(&ERF, x * x / 8.0 - 1.0)) as f32
}

#[inline(always)]
pub(super) fn erfinv(x: f32) -> f32 {
    let wide = f64::from(x);
    let root = (-logarithm(1.0 - wide * wide)).sqrt();
    if x.abs() == 1.0 { f32::INFINITY * x } else { (wide * polynomial(&ERFINV, root / 2.0 - 1.0)) as f32 }
}

/// `x as i64`, which the compiler would not vectorise.
#[inline(always)]
pub(super) fn truncate(x: f32) -> i64 {
    let fits = x.abs() < i64::MAX as f32;
    // SAFETY: the number is finite and in range.
    let whole = unsafe { if fits { x } else { 0.0 }.to_int_unchecked::<i64>() };
    let end = if x < 0.0 { i64::MIN } else { i64::MAX };
    if fits | x.is_nan() { whole } else { end }
}

/// The nearest f16.
#[inline(always)]
pub(super) fn round_to_f16(x: f32) -> f32 {
    const LEAST_NORMAL: f32 = 1.0 / (1 << 14) as f32;
    const OVERFLOW: f32 = 65_520.0;
    let power = f32::from_bits(x.to_bits() & f32::INFINITY.to_bits());
    // Adding this pushes out the 13 bits that an f16 lacks.
    let rounder = if power < LEAST_NORMAL { LEAST_NORMAL } else { power } * (1 << 13) as f32;
    let size = (x.abs() + rounder) - rounder;
    (if x.abs() >= OVERFLOW { f32::INFINITY } else { size }).copysign(x)
}

/// The nearest bf16.
#[inline(always)]
pub(super) fn round_to_bf16(x: f32) -> f32 {
    let is_odd = x.to_bits() >> 16 & 1;
    let rounded = f32::from_bits(x.to_bits().wrapping_add(0x7fff + is_odd) & 0xffff_0000);
    if x.is_nan() { x } else { rounded }
}

/// [`Binary::Hash`](wavefold_ir::Binary::Hash), whose own definition is too long to be inlined.
#[inline(always)]
pub(super) fn hash(seed: i64, position: i64) -> i64 {
    let x = (seed as u64).wrapping_add((position as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (x ^ x >> 31) as i64
}
