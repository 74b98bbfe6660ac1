//! Runs a cell over a batch of sequences, layer upon layer.

use wavefold_dsl::complain;

use super::cells::Cell;
use super::direction::Pass;
use super::{Direction, Record, Stack};
use crate::model::{Keys, check_untransposed};
use crate::{Array, Arrays, BoolTensor, IntTensor, Io, List, Ragged, Seed, Tensor};

type Seq = List<Tensor>;

/// A [`Stack`] inside a model that is being traced. [`Stack::layers`] makes one.
///
/// In every list that it takes and returns, the batch is the outermost level.
#[derive(Clone, Debug)]
#[must_use]
pub struct Layers<'io> {
    io: &'io Io,
    stack: Stack,
    /// None if they were refused.
    weights: Option<Weights>,
    initial: Vec<List<Seq>>,
    lengths: Option<List<IntTensor>>,
    resets: Option<List<List<BoolTensor>>>,
}

/// Those of each pass are in the order of the cell's stems, and laid out for `matmul`.
#[derive(Clone, Debug)]
enum Weights {
    Folded(List<Vec<Tensor>>),
    Unrolled(Vec<Vec<Tensor>>),
}

impl Stack {
    /// Declares the stack's weights in a model of your own, so that it can have an embedding, a head or a loss.
    ///
    /// In the model's [`state_dict`](crate::Model::state_dict) their names follow `module` and a dot, as in PyTorch.
    /// `weights` is such a state dict, or else is what [`model`](Self::model) takes.
    ///
    /// Among the model's [`weights`](crate::Model::weights), each matrix is transposed. If all layers run the same way and
    /// take inputs of one width, they share an array, such as `weight_hh` of `[depth, hidden, gates]`. Otherwise each has
    /// its own, such as `weight_hh_l0`.
    ///
    /// ```
    /// use wavefold::models::{Kind, Stack};
    /// use wavefold::{Array, List, Model, Tensor, dims};
    ///
    /// let stack = Stack::new(Kind::Lstm, 32, 2).input_width(10);
    /// let weights = stack.random_weights(1)?;
    /// let model = Model::trace(|io| {
    ///     let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", 10]);
    ///     let (_, outputs) = stack.layers(io, "rnn", &weights).run(batch);
    ///     let head: Tensor = io.weight("head", &Array::zeros([32, 5]));
    ///     io.output("scores", outputs.map(|hs| hs.last().matmul(head)));
    /// })?;
    /// assert_eq!(model.state_dict()?["rnn.weight_ih_l0"], weights["weight_ih_l0"]);
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    #[track_caller]
    pub fn layers<'io>(&self, io: &'io Io, module: &str, weights: &Arrays) -> Layers<'io> {
        let prefix = if module.is_empty() { String::new() } else { format!("{module}.") };
        let own = weights.iter().filter_map(|(key, array)| Some((key.strip_prefix(&prefix)?, array.clone())));
        let own = Some(own.collect::<Arrays>()).filter(|own| !own.is_empty());
        let (metadata, weights) = (&weights.metadata, own.as_ref().unwrap_or(weights));
        if let Err(error) = check_untransposed(metadata).and_then(|()| self.check_weights(weights)) {
            complain(error.to_string(), "give a stack of valid sizes the weights that its `Kind` describes");
            return Layers::new(io, self, None);
        }
        // The model around the stack decides where its input has the batch.
        io.stacks().metadata.extend(Record { batch_first: None, ..self.record() }.to_metadata(&prefix));
        Layers::declare(io, self, &prefix, weights)
    }
}

impl<'io> Layers<'io> {
    /// Sets the initial states, which are otherwise zeros: `h`, then any others of the cell, such as `c`.
    /// Each is `[batch][depth]`, or `[batch][2 * depth]` if bidirectional.
    pub fn initial(self, states: impl IntoIterator<Item = List<List<Tensor>>>) -> Self {
        Self { initial: states.into_iter().collect(), ..self }
    }

    /// Sets where each sequence ends, as for [`Stack::ragged`].
    pub fn lengths(self, lengths: List<IntTensor>) -> Self {
        Self { lengths: Some(lengths), ..self }
    }

    /// Sets the steps `[batch][length]` that start from zeros, as for [`Stack::resets`].
    pub fn resets(self, resets: List<List<BoolTensor>>) -> Self {
        Self { resets: Some(resets), ..self }
    }

    /// The final states, arranged like the [`initial`](Self::initial) ones, and the top layer's output at each step.
    #[track_caller]
    pub fn run(&self, batch: List<List<Tensor>>) -> (Vec<List<List<Tensor>>>, List<List<Tensor>>) {
        let (stack, states) = (&self.stack, self.stack.kind.states());
        let problem = self.problem(batch);
        let (Some(weights), None) = (&self.weights, &problem) else {
            complain(problem.unwrap_or_default(), "make the stack agree with what its layers are given");
            return (vec![batch; states.len()], batch);
        };
        let has_dropout = stack.dropout > 0.0 && stack.depth > 1;
        let seeds = has_dropout.then(|| self.io.seed());
        let seeds = seeds.map(|seed| batch.enumerate().map(|(row, _)| seed.at(row)));
        let extras = List::zip_all(self.lengths).zip(List::zip_all(self.resets)).zip(List::zip_all(seeds));
        let rows = batch.zip(List::zip_all(self.initial.clone())).zip(extras);
        let results = rows.map(|((xs, mut starts), ((length, resets), seed))| {
            for state in &states[starts.len()..] {
                let zeros = Tensor::zeros([stack.state_width(state)]);
                starts.push(List::repeat(zeros, stack.depth * stack.directions()));
            }
            let row = Row {
                stack,
                cell: Cell::of(stack.kind),
                ragged: length.first().map(|&length| xs.take(length)),
                resets: resets.first().copied(),
            };
            let seeds = seed.first().map(|seed| starts[0].enumerate().map(|(pass, _)| (seed.at(pass), pass)));
            match weights {
                Weights::Folded(layers) => row.folded(layers.clone(), xs, starts, seeds),
                Weights::Unrolled(passes) => row.unrolled(passes, xs, &starts, seeds),
            }
        });
        let (output, ends) = results.unzip();
        (ends.unzip_all(), output)
    }

    fn new(io: &'io Io, stack: &Stack, weights: Option<Weights>) -> Self {
        Self { io, stack: stack.clone(), weights, initial: Vec::new(), lengths: None, resets: None }
    }

    /// With weights that have been checked.
    pub(super) fn declare(io: &'io Io, stack: &Stack, prefix: &str, weights: &Arrays) -> Self {
        let (stems, passes) = (Cell::of(stack.kind).stems, stack.passes());
        let keep_keys = |weight: &str, names: &[String], is_stacked| {
            let keys = names.iter().map(|name| format!("{prefix}{name}")).collect();
            io.stacks().keys.push(Keys { weight: weight.into(), keys, is_stacked });
        };
        // As constants they cannot be trained, which a state dict without them could not record.
        let absent = |stem: &str| {
            let (layer, pass) = passes[0];
            let is_absent = !stack.has_biases && stem.starts_with("bias");
            is_absent.then(|| Tensor::zeros(weights[&pass.name(stem, layer)].shape()))
        };
        let of_all_layers = |stem: &&str| {
            absent(stem).map(|zeros| List::repeat(zeros, stack.depth)).unwrap_or_else(|| {
                let names = Vec::from_iter(passes.iter().map(|&(layer, pass)| pass.name(stem, layer)));
                let weight = format!("{prefix}{stem}");
                keep_keys(&weight, &names, true);
                io.weight(&weight, &stacked(names.iter().map(|name| weights[name].transposed()).collect()))
            })
        };
        let of_pass = |&(layer, pass): &(usize, Pass)| {
            let declare = |stem: &&str| {
                absent(stem).unwrap_or_else(|| {
                    let name = pass.name(stem, layer);
                    let (weight, array) = (format!("{prefix}{name}"), weights[&name].transposed());
                    keep_keys(&weight, &[name], false);
                    io.weight(&weight, &array)
                })
            };
            stems.iter().map(declare).collect()
        };
        // A list's elements share one type, and a loop's iterations one body.
        let is_uniform = stack.layer_input_width(0) == stack.layer_input_width(1)
            && matches!(stack.direction, Direction::Forward | Direction::Backward);
        let weights = match is_uniform {
            true => Weights::Folded(List::zip_all(stems.iter().map(of_all_layers))),
            false => Weights::Unrolled(passes.iter().map(of_pass).collect()),
        };
        Self::new(io, stack, Some(weights))
    }

    fn problem(&self, batch: List<Seq>) -> Option<String> {
        let (stack, states) = (&self.stack, self.stack.kind.states());
        self.weights.as_ref()?;
        let (shape, width) = (batch.tensor_shape(), stack.layer_input_width(0));
        let has_other_shape =
            |(state, given): &(&&str, &List<Seq>)| given.tensor_shape() != [stack.state_width(state)];
        Some(if shape != [width] {
            format!("the stack takes tensors of shape [{width}], but got {shape:?}")
        } else if ![0, states.len()].contains(&self.initial.len()) {
            format!("the states of {} are {states:?}, but {} were given", stack.kind, self.initial.len())
        } else if let Some((state, given)) = states.iter().zip(&self.initial).find(has_other_shape) {
            format!(
                "the state `{state}` has shape [{}], but got {:?}",
                stack.state_width(state),
                given.tensor_shape()
            )
        } else if stack.is_ragged && self.lengths.is_none() {
            "a ragged stack needs `lengths`".into()
        } else if stack.has_resets && self.resets.is_none() {
            "a stack with resets needs `resets`".into()
        } else if self.resets.is_some() && stack.direction != Direction::Forward {
            "only a forward stack can have resets".into()
        } else {
            return None;
        })
    }
}

fn stacked(layers: Vec<Array>) -> Array {
    Array::joined([&[layers.len()], layers[0].shape()].concat(), &layers).expect("the layers are alike")
}

/// The seed of each pass over one sequence, with the number of that pass.
type Seeds = List<(Seed, IntTensor)>;

/// What all the layers of one sequence share.
struct Row<'a> {
    stack: &'a Stack,
    cell: Cell,
    /// The input, if it has a length of its own.
    ragged: Option<Ragged<Tensor>>,
    resets: Option<List<BoolTensor>>,
}

impl Row<'_> {
    /// The outputs and the final state of one pass over `xs`.
    fn run(
        &self,
        pass: Pass,
        weights: &[Tensor],
        xs: Seq,
        start: Vec<Tensor>,
        seed: Option<Seed>,
    ) -> (Seq, Vec<Tensor>) {
        let positions = seed.map(|_| xs.enumerate().unzip().0);
        let items = xs.zip(List::zip_all(self.resets)).zip(List::zip_all(positions));
        let step = |mut state: Vec<Tensor>,
                    ((x, reset), position): ((_, Vec<BoolTensor>), Vec<IntTensor>)| {
            if let Some(reset) = reset.first() {
                state = reset.select(vec![0.0.into(); state.len()], state);
            }
            let state = (self.cell.step)(weights, &state, x);
            // Dropping the next layer's input instead would cost that layer an exchange.
            let output =
                seed.map_or(state[0], |seed| state[0].dropout(self.stack.dropout, seed.at(position[0])));
            (state, output)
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
        (hs, end)
    }

    fn folded(
        &self,
        layers: List<Vec<Tensor>>,
        xs: Seq,
        starts: Vec<Seq>,
        seeds: Option<Seeds>,
    ) -> (Seq, Vec<Seq>) {
        let (pass, top) = (self.stack.direction.passes(0)[0], self.stack.depth as i32 - 1);
        let layers = layers.zip(List::zip_all(starts)).zip(List::zip_all(seeds));
        let (hs, ends) = layers.scan(xs, |xs, ((weights, start), seed)| {
            self.run(
                pass,
                &weights,
                xs,
                start,
                seed.first().map(|(seed, layer)| seed.unless(layer.equals(top))),
            )
        });
        (hs, ends.unzip_all())
    }

    fn unrolled(
        &self,
        passes: &[Vec<Tensor>],
        mut xs: Seq,
        starts: &[Seq],
        seeds: Option<Seeds>,
    ) -> (Seq, Vec<Seq>) {
        let mut ends = Vec::new();
        for layer in 0..self.stack.depth {
            let mut outputs = Vec::new();
            for pass in self.stack.direction.passes(layer) {
                let start = starts.iter().map(|start| start.at(ends.len())).collect();
                let seed = seeds.filter(|_| layer + 1 < self.stack.depth).map(|seeds| seeds.at(ends.len()).0);
                let (hs, end) = self.run(pass, &passes[ends.len()], xs, start, seed);
                outputs.push(hs);
                ends.push(end);
            }
            xs = if let [only] = outputs[..] { only } else { List::zip_all(outputs).map(Tensor::concat) };
        }
        (xs, (0..starts.len()).map(|index| List::stack(ends.iter().map(|end| end[index]))).collect())
    }
}
