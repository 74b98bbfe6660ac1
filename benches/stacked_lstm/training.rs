//! The shapes at which a training step is timed.

use wavefold::Precision;

use crate::case::Case;
use crate::common::training::{self, Forward, Step};
use crate::shapes::{self, DEEPEST, Entry, Shape, Table};

const PLAIN: training::Table =
    training::Table { name: "training", file: "training", title: "Training a stacked LSTM, against cuDNN" };
const LAYER_NORM: training::Table = training::Table {
    name: "training-layer-norm",
    file: "training-layer-norm",
    title: "Training LayerNorm LSTM, against cuDNN's plain LSTM",
};

pub fn steps() -> Vec<Step> {
    let all = shapes::all();
    let plain =
        all.iter().filter(|entry| entry.table.is_depth() && [2, 5, 10, DEEPEST].contains(&entry.shape.depth));
    let normed = all.iter().filter(|entry| entry.table == Table::LayerNorm);
    plain.map(|&entry| step(PLAIN, entry)).chain(normed.map(|&entry| step(LAYER_NORM, entry))).collect()
}

fn step(table: training::Table, entry: Entry) -> Step {
    let Shape { batch, hidden, length, depth } = entry.shape;
    let build = move || {
        // A case's numbers are the same in every precision.
        let Case { model, weights, inputs, .. } = Case::new(entry, Precision::F32)?;
        Ok(Forward { model, weights, inputs })
    };
    Step {
        table,
        name: entry.shape.to_string(),
        shape: [batch, hidden, length, depth],
        flops: entry.shape.flops(),
        has_equal_peer: table == PLAIN,
        build: Box::new(build),
    }
}
