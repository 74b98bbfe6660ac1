//! Trials of resident cells that are not shaped like an LSTM: uneven ones, those with heads, and unbounded ones.

use rayon::prelude::*;
use wavefold::{Array, List, Model, Precision, Tensor, dims};
use wavefold_codegen::Engine::{Fma, Warp, Warpgroup};
use wavefold_codegen::Target;

use super::gallery::noise;
use super::random::{random_heads, random_uneven};
use super::suites::rotate;
use super::trial::Exchange::{BulkCopies, Cluster, L2, SharedMemory};
use super::trial::{ANY, Trial, Way};

/// Their number is coprime to the other choices'.
pub const WAYS: [Way; 13] = [
    ANY.through(Cluster).scattered().split_k(1),
    ANY.through(L2).rescaled().gathered().split_k(2),
    ANY.through(SharedMemory).by(Fma),
    ANY.through(L2).scattered().split_k(2).rows(16),
    ANY.through(Cluster).rescaled().gathered().subtiles(2),
    ANY.through(BulkCopies).rescaled(),
    ANY.through(Cluster).scattered().split_k(4).rows(8),
    ANY.by(Warpgroup).rescaled(),
    ANY.through(L2).scattered().subtiles(2),
    ANY.by(Warp).rows(1).rescaled(),
    ANY.by(Warpgroup).scattered(),
    ANY.through(SharedMemory).rescaled(),
    ANY.through(Cluster).by(Fma),
];

/// Random cells and their gradients, each in the way whose turn it is, or the next that can run it.
pub fn in_every_way(target: &Target) -> Vec<Trial> {
    let trials = (0..2 * WAYS.len()).into_par_iter().map(|seed| {
        let (way, width) = (rotate(&WAYS, seed), rotate(&[104, 99, 128], seed / 2));
        let has_heads_apart = seed % 2 == 1;
        let trial = match has_heads_apart {
            true => Trial::new(format!("random_heads({seed}, {width})"), random_heads(seed as u64, width)),
            false => {
                Trial::new(format!("random_uneven({seed}, {width})"), random_uneven(seed as u64 / 2, width))
            }
        };
        let trial = if way.scatters == Some(true) || seed % 5 == 0 { trial.gradient() } else { trial };
        let trial = trial.precision(if way.rescales.is_some() {
            Precision::F32
        } else {
            rotate(Precision::ALL, seed / 3)
        });
        let ways = (seed..seed + WAYS.len()).map(|turn| Way { has_heads_apart, ..rotate(&WAYS, turn) });
        trial.run_in_first_of(target, ways).unwrap_or(trial)
    });
    trials.collect()
}

/// Narrow random cells and their gradients, as the planner would run them.
pub fn narrow(count: u64) -> impl Iterator<Item = Trial> {
    let trials = (100..100 + count).flat_map(|seed| {
        let (width, units) = rotate(&[(5, 25), (8, 32), (18, 28), (40, 40)], seed as usize);
        [
            Trial::new(format!("random_uneven({seed}, {width})"), random_uneven(seed, width)),
            Trial::new(format!("random_heads({seed}, {units})"), random_heads(seed, units)),
        ]
    });
    trials.flat_map(|trial| [trial.gradient(), trial])
}

/// A leaky layer with no bias, whose results grow in proportion to its inputs. Those are scaled for each row and step.
pub fn unbounded(units: usize, scale: impl Fn(usize, usize) -> f32) -> Trial {
    let (batch, length) = (9, 4);
    let model = Model::trace(|io| {
        let rows: List<List<Tensor>> = io.input("input", dims!["batch", "length", units]);
        let u: Tensor = io.weight("u", &noise("u", &[units, units]));
        let step = |h: Tensor, x: Tensor| {
            let mixed = h.matmul(u);
            (mixed.relu() * 1e-9 + x, mixed)
        };
        io.output("output", rows.map(|xs| xs.scan(Tensor::zeros([units]), step).1));
    });
    let numbers = noise("input", &[batch, length, units]);
    let input = Array::from_fn(numbers.shape(), |at| {
        numbers.data()[at] * scale(at / units / length, at / units % length)
    });
    Trial::new("unbounded", (model.unwrap(), [("input", input)].into()))
}
