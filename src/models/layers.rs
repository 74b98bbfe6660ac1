//! Runs a cell over a batch of sequences, layer upon layer.

use std::array::from_fn;

use super::cells::{self, Weights};
use super::direction::Pass;
use super::{Direction, Kind, Stack};
use crate::{Array, Arrays, BoolTensor, IntTensor, Io, List, Ragged, Tensor, dims};

type Seq = List<Tensor>;
type Step<W, const N: usize> = fn(W, [Tensor; N], Tensor) -> [Tensor; N];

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
    let layers = Layers { io, stack, weights };
    match stack.kind {
        Kind::Lstm => layers.define(cells::lstm),
        Kind::LstmPeepholes => layers.define(cells::lstm_peepholes),
        Kind::LstmProjected => layers.define(cells::lstm_projected),
        Kind::Gru => layers.define(cells::gru),
        Kind::GruResetFirst => layers.define(cells::gru_reset_first),
        Kind::RnnTanh => layers.define(cells::rnn_tanh),
        Kind::RnnRelu => layers.define(cells::rnn_relu),
        Kind::LayerNormLstm => layers.define(cells::layer_norm_lstm),
        Kind::Slstm => layers.define(cells::slstm),
    }
}

struct Layers<'a> {
    io: &'a Io,
    stack: &'a Stack,
    weights: &'a Arrays,
}

/// What all the layers of one sequence share.
#[derive(Clone, Copy)]
struct Row {
    /// The input, if it has a length of its own.
    ragged: Option<Ragged<Tensor>>,
    resets: Option<List<BoolTensor>>,
}

impl Row {
    /// The outputs and the final state of one pass over `xs`.
    fn run<const N: usize>(
        self,
        pass: Pass,
        xs: Seq,
        start: &[Tensor],
        cell: impl FnOnce([Tensor; N], Tensor) -> [Tensor; N],
    ) -> (Seq, Vec<Tensor>) {
        let (start, items) = (from_fn(|index| start[index]), xs.zip(List::zip_all(self.resets)));
        let step = |state, (x, reset): (Tensor, Vec<BoolTensor>)| {
            let state = cell(reset.first().map_or(state, |reset| reset.select([0.0.into(); N], state)), x);
            (state, state[0])
        };
        let (end, hs) = match self.ragged {
            None if pass.is_backward => items.scan_right(start, step),
            None => items.scan(start, step),
            Some(row) => {
                let (items, step) = (row.zip(items), |state, (_, item)| step(state, item));
                let (end, hs) =
                    if pass.is_backward { items.scan_right(start, step) } else { items.scan(start, step) };
                (end, hs.padded())
            }
        };
        (hs, end.to_vec())
    }
}

impl Layers<'_> {
    fn define<W: Weights, const N: usize>(&self, step: Step<W, N>) {
        let Self { io, stack, .. } = self;
        let states = stack.kind.states();
        let (input, starts) =
            (self.input(), states.iter().map(|state| self.start(state)).collect::<Vec<_>>());
        let lengths = stack.is_ragged.then(|| self.lengths());
        let resets =
            stack.has_resets.then(|| io.input::<List<List<BoolTensor>>>("reset", dims!["length", "batch"]));
        let extras = List::zip_all(lengths).zip(List::zip_all(resets.map(List::transpose)));
        let batch = input.zip(List::zip_all(starts)).zip(extras);

        let results = batch.map(|((xs, starts), (length, resets))| {
            let row = Row {
                ragged: length.first().map(|&length| xs.take(length)),
                resets: resets.first().copied(),
            };
            // A list's elements share one type, and a loop's iterations one body.
            let is_uniform = stack.layer_input_width(0) == stack.layer_input_width(1)
                && matches!(stack.direction, Direction::Forward | Direction::Backward);
            if is_uniform {
                self.folded(step, row, xs, starts)
            } else {
                self.unrolled(step, row, xs, &starts)
            }
        });

        let (output, ends) = results.unzip();
        let give = |name: &str, rows: List<Seq>| match stack.layout {
            Layout::Unbatched { .. } => io.output(name, rows.first()),
            Layout::BatchFirst if name == "output" => io.output(name, rows),
            _ => io.output(name, rows.transpose()),
        };
        give("output", output);
        for (state, end) in states.iter().zip(ends.unzip_all()) {
            give(&format!("{state}_n"), end);
        }
    }

    /// The sequence of each row.
    fn input(&self) -> List<Seq> {
        let (io, width) = (self.io, self.stack.layer_input_width(0));
        match self.stack.layout {
            Layout::TimeFirst => io.input::<List<Seq>>("input", dims!["length", "batch", width]).transpose(),
            Layout::BatchFirst => io.input("input", dims!["batch", "length", width]),
            Layout::Unbatched { .. } => List::repeat(io.input("input", dims!["length", width]), 1),
        }
    }

    /// One initial state of each row, layer by layer.
    fn start(&self, state: &str) -> List<Seq> {
        let Self { io, stack, .. } = self;
        let (name, layers, width) =
            (format!("{state}_0"), stack.depth * stack.directions(), stack.state_width(state));
        match stack.layout {
            Layout::Unbatched { .. } => List::repeat(io.optional_input(&name, dims![layers, width]), 1),
            _ => io.optional_input::<List<Seq>>(&name, dims![layers, "batch", width]).transpose(),
        }
    }

    fn lengths(&self) -> List<IntTensor> {
        match self.stack.layout {
            Layout::Unbatched { is_length_scalar: true } => {
                List::repeat(self.io.input("lengths", dims![]), 1)
            }
            Layout::Unbatched { .. } => self.io.input("lengths", dims![1]),
            _ => self.io.input("lengths", dims!["batch"]),
        }
    }

    fn folded<W: Weights, const N: usize>(
        &self,
        step: Step<W, N>,
        row: Row,
        xs: Seq,
        starts: Vec<Seq>,
    ) -> (Seq, Vec<Seq>) {
        let pass = self.stack.direction.passes(0)[0];
        let layers = List::from_fields(W::load, |stem| self.io.weight(stem, &self.of_all_layers(pass, stem)));
        let (hs, ends) = layers
            .zip(List::zip_all(starts))
            .scan(xs, |xs, (weights, start)| row.run(pass, xs, &start, |state, x| step(weights, state, x)));
        (hs, ends.unzip_all())
    }

    fn unrolled<W: Weights, const N: usize>(
        &self,
        step: Step<W, N>,
        row: Row,
        mut xs: Seq,
        starts: &[Seq],
    ) -> (Seq, Vec<Seq>) {
        let mut ends = Vec::new();
        for layer in 0..self.stack.depth {
            let mut outputs = Vec::new();
            for pass in self.stack.direction.passes(layer) {
                let weights = W::load(&mut |stem| {
                    self.io.weight(&pass.name(stem, layer), &self.of_layer(pass, stem, layer))
                });
                let start: Vec<_> = starts.iter().map(|start| start.at(ends.len())).collect();
                let (hs, end) = row.run(pass, xs, &start, |state, x| step(weights, state, x));
                outputs.push(hs);
                ends.push(end);
            }
            xs = if let [only] = outputs[..] { only } else { List::zip_all(outputs).map(Tensor::concat) };
        }
        (xs, (0..N).map(|index| List::stack(ends.iter().map(|end| end[index]))).collect())
    }

    /// One layer's weight, laid out for `matmul`.
    fn of_layer(&self, pass: Pass, stem: &str, layer: usize) -> Array {
        self.weights[&pass.name(stem, layer)].transposed()
    }

    fn of_all_layers(&self, pass: Pass, stem: &str) -> Array {
        let layers: Vec<_> = (0..self.stack.depth).map(|layer| self.of_layer(pass, stem, layer)).collect();
        let data: Vec<_> = layers.iter().map(Array::data).collect();
        Array::new([&[layers.len()], layers[0].shape()].concat(), data.concat())
            .expect("the layers are alike")
    }
}
