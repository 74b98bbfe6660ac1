//! The model and the inputs of each workload.

pub mod decoder;
mod dilated;
mod grid;
mod min_gru;
mod stack;

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::models::Kind;
use wavefold::{Array, Arrays, Dense, Io, List, Model, Tensor};

use crate::catalogue::{Network, Pace, Workload};

const SEED: u64 = 1;

type Seq = List<Tensor>;

pub struct Built {
    pub model: Model,
    pub inputs: Arrays,
    /// The batch's dimension in the inputs and outputs.
    pub batch_axis: usize,
    /// The weights and inputs of the nearest stack that cuDNN has, if there is one.
    pub for_cudnn: Option<(Arrays, Arrays)>,
}

pub fn build(workload: Workload) -> Result<Built> {
    let built = match workload.network {
        Network::Stack(kind) => stack::build(workload, kind),
        Network::Dilated => dilated::build(workload, stack::numbers(workload, Kind::Lstm)?),
        Network::Grid => grid::build(workload),
        Network::MinGru | Network::MinGruScan => min_gru::build(workload),
        Network::Decoder => decoder::build(workload),
    }?;
    let model = if workload.pace == Pace::LoopOrder {
        wavefold::internal::in_loop_order(built.model)
    } else {
        built.model
    };
    Ok(Built { model, ..built })
}

/// Numbers within ±`bound` that depend only on the name and the shape.
fn noise(name: &str, shape: &[usize], bound: f32) -> Array {
    let seed = name.bytes().fold(SEED, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let mut rng = SmallRng::seed_from_u64(seed);
    Array::from_fn(shape, |_| rng.random_range(-bound..bound))
}

/// Random matrices that multiply the typical size of an element by `gain`.
fn matrix<T: Dense>(io: &Io, name: &str, shape: &[usize], gain: f32) -> T {
    io.weight(name, &noise(name, shape, gain * (3.0 / shape[shape.len() - 2] as f32).sqrt()))
}
