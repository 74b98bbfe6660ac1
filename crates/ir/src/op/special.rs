//! The special functions that `libm` lacks, to about the precision of `f64`.

use std::f64::consts::{FRAC_2_SQRT_PI, PI};

/// From here on, the asymptotic series of the gamma function's derivatives have converged.
const ASYMPTOTIC: f64 = 12.0;
/// The Bernoulli numbers B2, B4 and so on.
const BERNOULLI: [f64; 6] = [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0];

/// The slope of the logarithm of the gamma function.
pub(super) fn digamma(mut x: f64) -> f64 {
    if x == 0.0 {
        return -1.0 / x;
    } else if x < 0.0 {
        return if x.fract() == 0.0 { f64::NAN } else { digamma(1.0 - x) - PI / (PI * x.fract()).tan() };
    }
    let mut sum = 0.0;
    while x < ASYMPTOTIC {
        (sum, x) = (sum - 1.0 / x, x + 1.0);
    }
    let terms = BERNOULLI.iter().zip(1..).map(|(number, k)| number / (f64::from(2 * k) * x.powi(2 * k)));
    sum + x.ln() - 0.5 / x - terms.sum::<f64>()
}

/// The slope of [`digamma`].
pub(super) fn trigamma(mut x: f64) -> f64 {
    if x < 0.0 {
        return (PI / (PI * x.fract()).sin()).powi(2) - trigamma(1.0 - x);
    }
    let mut sum = 0.0;
    while x < ASYMPTOTIC {
        (sum, x) = (sum + 1.0 / (x * x), x + 1.0);
    }
    let terms = BERNOULLI.iter().zip(1..).map(|(number, k)| number / x.powi(2 * k + 1));
    sum + 1.0 / x + 0.5 / (x * x) + terms.sum::<f64>()
}

/// The inverse of the error function: Winitzki's approximation, refined by Halley's method.
pub(super) fn erfinv(y: f64) -> f64 {
    const SHAPE: f64 = 0.147;
    let size = y.abs();
    if size == 1.0 {
        return y * f64::INFINITY;
    }
    let logarithm = (-size * size).ln_1p();
    let middle = 2.0 / (PI * SHAPE) + logarithm / 2.0;
    let mut x = ((middle * middle - logarithm / SHAPE).sqrt() - middle).sqrt();
    for _ in 0..4 {
        // Near 1, only the complement tells neighbours apart.
        let miss = if size < 0.5 { libm::erf(x) - size } else { (1.0 - size) - libm::erfc(x) };
        let step = miss / (FRAC_2_SQRT_PI * (-x * x).exp());
        x -= step / (1.0 + x * step);
    }
    x.copysign(y)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_derivatives_of_gamma_have_their_known_values() {
        const EULER: f64 = 0.577_215_664_901_532_9;
        let pairs = [
            (digamma(1.0), -EULER),
            (digamma(-0.5), 2.0 - EULER - 4f64.ln()),
            (trigamma(1.0), PI * PI / 6.0),
            (trigamma(-0.5), PI * PI / 2.0 + 4.0),
        ];
        for (got, wanted) in pairs {
            assert!((got - wanted).abs() < 1e-13, "{got} for {wanted}");
        }
    }

    #[test]
    fn erfinv_undoes_erf() {
        for x in [1e-30, 1e-9, -0.3, 1.0, -2.0] {
            assert!((erfinv(libm::erf(x)) / x - 1.0).abs() < 1e-13, "{x}");
        }
        assert!((libm::erfc(erfinv(1.0 - 2f64.powi(-50))) * 2f64.powi(50) - 1.0).abs() < 1e-12);
        assert!(erfinv(1.5).is_nan());
    }
}
