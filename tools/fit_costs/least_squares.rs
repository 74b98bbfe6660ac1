//! Nonlinear least squares, by Levenberg and Marquardt's method.

/// Wide enough to see past the model's maxima and roundings.
const DIFFERENCE: f64 = 0.01;
const MOST_ITERATIONS: usize = 50;
/// A step that gains less than this part of the sum is the last.
const LEAST_GAIN: f64 = 1e-4;

/// The point, reached from this one, at which the sum of the residuals' squares is locally least.
pub fn minimise(mut point: Vec<f64>, residuals: impl Fn(&[f64]) -> Vec<f64>) -> Vec<f64> {
    let mut damping = 1.0;
    for _ in 0..MOST_ITERATIONS {
        let here = residuals(&point);
        let slopes = Vec::from_iter((0..point.len()).map(|axis| {
            let mut moved = point.clone();
            moved[axis] += DIFFERENCE;
            Vec::from_iter(
                residuals(&moved).iter().zip(&here).map(|(there, here)| (there - here) / DIFFERENCE),
            )
        }));
        let sum = dot(&here, &here);
        let better = (0..10).map(|attempt| damping * 4f64.powi(attempt)).find_map(|damping| {
            let next =
                Vec::from_iter(point.iter().zip(step(&slopes, &here, damping)).map(|(at, by)| at - by));
            let there = residuals(&next);
            Some(sum - dot(&there, &there)).filter(|&gain| gain > 0.0).map(|gain| (next, gain, damping))
        });
        let Some((next, gain, used)) = better else { break };
        (point, damping) = (next, used / 4.0);
        if gain < LEAST_GAIN * sum {
            break;
        }
    }
    point
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Solves the damped normal equations. They are positive definite, so elimination needs no pivots.
fn step(slopes: &[Vec<f64>], residuals: &[f64], damping: f64) -> Vec<f64> {
    let equation = |(axis, own): (usize, &Vec<f64>)| {
        let mut row = Vec::from_iter(slopes.iter().map(|other| dot(own, other)).chain([dot(own, residuals)]));
        row[axis] += damping;
        row
    };
    let mut rows = Vec::from_iter(slopes.iter().enumerate().map(equation));
    for axis in 0..rows.len() {
        let pivot = Vec::from_iter(rows[axis].iter().map(|value| value / rows[axis][axis]));
        for row in &mut rows {
            let factor = row[axis];
            row.iter_mut().zip(&pivot).for_each(|(value, pivot)| *value -= factor * pivot);
        }
        rows[axis] = pivot;
    }
    rows.iter().map(|row| row[slopes.len()]).collect()
}
