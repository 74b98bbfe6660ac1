//! A stack as a whole model: its inputs and outputs.

use super::{Layers, Stack};
use crate::{Arrays, BoolTensor, IntTensor, Io, List, Tensor, dims};

type Seq = List<Tensor>;

/// Where the batch is among the dimensions of a stack's inputs and outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// After the length.
    TimeFirst,
    /// Before the length, and still after the layers of a state.
    BatchFirst,
    /// Nowhere. `lengths` then holds one number, with or without a dimension.
    Unbatched { is_length_scalar: bool },
}

/// Defines a stack whose weights have been checked.
pub(super) fn define(io: &Io, stack: &Stack, weights: &Arrays) {
    let states = stack.kind.states();
    let (batch, starts) =
        (input(io, stack), Vec::from_iter(states.iter().map(|state| start(io, stack, state))));
    let lengths = stack.is_ragged.then(|| lengths(io, stack));
    let resets =
        stack.has_resets.then(|| io.input::<List<List<BoolTensor>>>("reset", dims!["length", "batch"]));

    io.stacks().metadata.extend(stack.record().to_metadata(""));
    let layers = Layers::declare(io, stack, "", weights).initial(starts);
    let layers = lengths.into_iter().fold(layers, Layers::lengths);
    let (ends, output) = resets.map(List::transpose).into_iter().fold(layers, Layers::resets).run(batch);

    let give = |name: &str, rows: List<Seq>| match stack.layout {
        Layout::Unbatched { .. } => io.output(name, rows.first()),
        Layout::BatchFirst if name == "output" => io.output(name, rows),
        _ => io.output(name, rows.transpose()),
    };
    give("output", output);
    for (state, end) in states.iter().zip(ends) {
        give(&format!("{state}_n"), end);
    }
}

/// The sequence of each row.
fn input(io: &Io, stack: &Stack) -> List<Seq> {
    let width = stack.layer_input_width(0);
    match stack.layout {
        Layout::TimeFirst => io.input::<List<Seq>>("input", dims!["length", "batch", width]).transpose(),
        Layout::BatchFirst => io.input("input", dims!["batch", "length", width]),
        Layout::Unbatched { .. } => List::repeat(io.input("input", dims!["length", width]), 1),
    }
}

/// One initial state of each row, layer by layer.
fn start(io: &Io, stack: &Stack, state: &str) -> List<Seq> {
    let (name, layers, width) =
        (format!("{state}_0"), stack.depth * stack.directions(), stack.state_width(state));
    match stack.layout {
        Layout::Unbatched { .. } => List::repeat(io.optional_input(&name, dims![layers, width]), 1),
        _ => io.optional_input::<List<Seq>>(&name, dims![layers, "batch", width]).transpose(),
    }
}

fn lengths(io: &Io, stack: &Stack) -> List<IntTensor> {
    match stack.layout {
        Layout::Unbatched { is_length_scalar: true } => List::repeat(io.input("lengths", dims![]), 1),
        Layout::Unbatched { .. } => io.input("lengths", dims![1]),
        _ => io.input("lengths", dims!["batch"]),
    }
}
