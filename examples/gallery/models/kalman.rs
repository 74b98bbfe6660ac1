//! A Kalman filter. It carries the mean and the covariance of a hidden state, and corrects both by each observation.

use wavefold::{Arrays, List, Model, Result, Tensor, dims};

use super::{Seq, noise, weight};

pub const STATES: usize = 4;
pub const OBSERVED: usize = 2;
/// The variance of the noise in each step of the state, and in each observation.
pub const NOISE: [f32; 2] = [0.1, 0.5];

pub fn example() -> Result<(Model, Arrays)> {
    let model = Model::trace(|io| {
        let batch: List<Seq> = io.input("observations", dims!["batch", "length", OBSERVED]);
        let transition: Tensor = weight(io, "transition", &[STATES, STATES]);
        let sensor: Tensor = weight(io, "sensor", &[STATES, OBSERVED]);
        let step = |(mean, covariance): (Tensor, Tensor), observation: Tensor| {
            let mean = mean.matmul(transition);
            let covariance =
                transition.t().matmul(covariance).matmul(transition) + Tensor::eye(STATES) * NOISE[0];
            let cross = sensor.t().matmul(covariance);
            let gain = (cross.matmul(sensor) + Tensor::eye(OBSERVED) * NOISE[1]).solve(cross);
            let mean = mean + (observation - mean.matmul(sensor)).matmul(gain);
            ((mean, covariance - cross.t().matmul(gain)), mean)
        };
        io.output("means", batch.map(|ys| ys.scan((Tensor::zeros([STATES]), Tensor::eye(STATES)), step).1));
    })?;
    Ok((model, Arrays::from([("observations", noise("observations", &[2, 10, OBSERVED]))])))
}
