//! Leaky integrate-and-fire neurons. A spike is a jump, so training gives it the slope of a smooth step instead.

use wavefold::{Array, Arrays, List, Model, Result, Tensor, dims};

use super::{HIDDEN, Seq, noise};

pub const LEAK: f32 = 0.5;

/// 1 where the potential is above 1, and otherwise 0.
fn spike(potential: Tensor) -> Tensor {
    Tensor::with_gradient(
        potential - 1.0,
        |excess| excess.greater(0.0).to_float(),
        |excess, _, gradient| gradient / (1.0 + excess.abs()).square(),
    )
}

/// Multiples of 1/8, whose sums are exact in every precision, so that all devices agree on each spike.
pub fn synapses() -> Array {
    let noise = noise("w", &[HIDDEN, HIDDEN]);
    Array::from_fn([HIDDEN, HIDDEN], |at| (noise.data()[at] * 8.0).round() / 8.0)
}

pub fn example() -> Result<(Model, Arrays)> {
    let model = Model::trace(|io| {
        let batch: List<Seq> = io.input("input", dims!["batch", "length", HIDDEN]);
        let w = io.weight("w", &synapses());
        let step = |potential: Tensor, x: Tensor| {
            let potential = LEAK * potential + x.matmul(w);
            let spikes = spike(potential);
            (potential - spikes, spikes)
        };
        io.output("spikes", batch.map(|xs| xs.scan(Tensor::zeros([HIDDEN]), step).1));
    })?;
    let noise = noise("input", &[2, 12, HIDDEN]);
    Ok((
        model,
        Arrays::from([("input", Array::from_fn(noise.shape(), |at| (noise.data()[at] > 0.0).into()))]),
    ))
}
