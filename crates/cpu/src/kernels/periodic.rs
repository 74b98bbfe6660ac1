//! Periodic functions of f32, without branches. They are computed in f64, where taking off whole periods loses nothing.

use std::f64::consts::{FRAC_1_PI, PI};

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
    let mut series = SINE[0];
    for coefficient in &SINE[1..] {
        series = series * (r * r) + coefficient;
    }
    // Each half turn changes the sign.
    f64::from_bits((series * r).to_bits() ^ rounded.to_bits() << 63) as f32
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
