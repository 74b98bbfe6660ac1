//! A stack of library cells: its sizes, its weights and its model.

use std::ops::Range;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::direction::Pass;
use super::parameters::{self, Parameter};
use super::{Direction, Kind, Layout, Record, ports};
use crate::array::element_count;
use crate::model::check_untransposed;
use crate::{Array, Arrays, Error, Model, Result};

const MAX_WIDTH: usize = 1 << 20;
const MAX_DEPTH: usize = 1024;
const MAX_RANDOM_ELEMENTS: usize = 1 << 31;
const RESET_CHANCE: f64 = 0.2;

/// Layers of one kind of cell, each reading the sequence that the one below produces.
///
/// The model takes `input` `[length, batch, input width]` and returns `output` `[length, batch, hidden]`. Each
/// state of the cell, such as `h` and `c`, adds an optional input `h_0` and an output `h_n`, both
/// `[depth, batch, hidden]`. With a projection, `output` and `h` have its width instead.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Stack {
    pub(crate) kind: Kind,
    pub(crate) hidden: usize,
    pub(crate) depth: usize,
    pub(super) heads: usize,
    pub(crate) direction: Direction,
    pub(super) is_ragged: bool,
    pub(crate) has_resets: bool,
    pub(super) dropout: f32,
    pub(super) has_biases: bool,
    pub(crate) layout: Layout,
    input_width: Option<usize>,
    projection: Option<usize>,
}

impl Stack {
    /// `depth` layers of `hidden` units. Sizes are checked by the methods that use them.
    pub fn new(kind: Kind, hidden: usize, depth: usize) -> Self {
        Self {
            kind,
            hidden,
            depth,
            heads: 1,
            direction: Direction::Forward,
            is_ragged: false,
            has_resets: false,
            dropout: 0.0,
            has_biases: true,
            layout: Layout::TimeFirst,
            input_width: None,
            projection: None,
        }
    }

    /// Sets the width of `input`, which is otherwise that of `h`.
    pub fn input_width(self, width: usize) -> Self {
        Self { input_width: Some(width), ..self }
    }

    /// Sets the width that [`Kind::LstmProjected`] projects to, which is otherwise half the hidden size.
    pub fn projection(self, width: usize) -> Self {
        Self { projection: Some(width), ..self }
    }

    /// Sets the number of heads of [`Kind::Slstm`], which is otherwise 1. It must divide the hidden size.
    pub fn heads(self, heads: usize) -> Self {
        Self { heads, ..self }
    }

    /// Sets which way the layers read their sequences, which is otherwise forward.
    pub fn direction(self, direction: Direction) -> Self {
        Self { direction, ..self }
    }

    /// Adds the input `lengths` `[batch]`: where each sequence ends, in any order, from 0 to `length`.
    /// Beyond its end `input` is ignored and `output` is zero, and its final state is that of its own last step.
    pub fn ragged(self) -> Self {
        Self { is_ragged: true, ..self }
    }

    /// Adds the input `reset` `[length, batch]`. A step where it is not 0 starts from a state of zeros in every
    /// layer. Only a forward stack can have it.
    pub fn resets(self) -> Self {
        Self { has_resets: true, ..self }
    }

    /// Applies [`dropout`](crate::Tensor::dropout) to the output of every layer but the last, as PyTorch does.
    /// It acts only in calls that give the optional input `seed`, as a [`Trainer`](crate::Trainer)'s do.
    pub fn dropout(self, probability: f32) -> Self {
        Self { dropout: probability, ..self }
    }

    /// If false, the biases are zeros whatever is given for them, and are no weights of the model.
    pub(crate) fn biases(self, has_biases: bool) -> Self {
        Self { has_biases, ..self }
    }

    /// Sets how the model's inputs and outputs are arranged. [`random_inputs`](Self::random_inputs) ignores it.
    pub(crate) fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The model with these weights, named and shaped as [`Kind`] says.
    pub fn model(&self, weights: &Arrays) -> Result<Model> {
        check_untransposed(&weights.metadata)?;
        self.check_weights(weights)?;
        let model = Model::trace(|io| {
            // The library's own lines would tell a user nothing.
            wavefold_dsl::raw::set_subject(&format!("the {} layers", self.kind));
            ports::define(io, self, weights)
        });
        Ok(model?.with_name(&self.kind.to_string()))
    }

    pub(super) fn check_weights(&self, weights: &Arrays) -> Result<()> {
        let parameters = self.parameters()?;
        for (name, parameter) in &parameters {
            let missing =
                || Error::weights(format!("missing weight `{name}` of shape {:?}", parameter.shape));
            parameter.check(name, weights.get(name).ok_or_else(missing)?)?;
        }
        if let Some((name, _)) =
            weights.iter().find(|(name, _)| parameters.iter().all(|(known, _)| known != name))
        {
            let Self { kind, depth, .. } = self;
            return Err(Error::weights(format!("`{name}` is not a weight of {kind} with depth {depth}")));
        }
        Ok(())
    }

    /// Seeded weights, scaled so that the top of a deep stack still depends on the input without being chaotic.
    pub fn random_weights(&self, seed: u64) -> Result<Arrays> {
        let parameters = self.parameters()?.into_iter();
        let arrays = parameters.map(|(name, Parameter { shape, range })| (name, shape, range)).collect();
        Ok(random(arrays, seed)?.with_metadata(self.record().to_metadata("")))
    }

    /// What the state dict of the stack's [`model`](Self::model) records.
    pub(super) fn record(&self) -> Record {
        let batch_first = match self.layout {
            Layout::Unbatched { .. } => None,
            layout => Some(layout == Layout::BatchFirst),
        };
        Record { cell: Some(self.kind), direction: Some(self.direction), batch_first }
    }

    /// A seeded input and a non-zero initial state, with any lengths and resets that the stack takes.
    pub fn random_inputs(&self, batch: usize, length: usize, seed: u64) -> Result<Arrays> {
        self.check()?;
        let mut arrays = vec![("input".into(), vec![length, batch, self.layer_input_width(0)], -1.0..1.0)];
        for &state in self.kind.states() {
            // A normaliser is a sum of exponentials, and is divided by.
            let range = if state == "n" { 1.0..2.0 } else { -0.5..0.5 };
            arrays.push((
                format!("{state}_0"),
                vec![self.depth * self.directions(), batch, self.state_width(state)],
                range,
            ));
        }
        // Inverted, so that weights and inputs from one seed are unrelated.
        let mut inputs = random(arrays, !seed)?;
        let mut rng = SmallRng::seed_from_u64(seed.rotate_left(32) ^ 1);
        if self.is_ragged {
            let lengths: Vec<_> = (0..batch).map(|_| rng.random_range(0..=length) as i64).collect();
            inputs.insert("lengths", Array::from_slice([batch], &lengths)?);
        }
        if self.has_resets {
            let resets: Vec<_> = (0..length * batch).map(|_| rng.random_bool(RESET_CHANCE)).collect();
            inputs.insert("reset", Array::from_slice([length, batch], &resets)?);
        }
        Ok(inputs)
    }

    /// Every weight with its name, layer by layer.
    pub(crate) fn parameters(&self) -> Result<Vec<(String, Parameter)>> {
        self.check()?;
        let named = |(layer, pass): (usize, Pass)| {
            let parameters = parameters::of_layer(self, layer).into_iter();
            parameters.map(move |(stem, parameter)| (pass.name(stem, layer), parameter))
        };
        Ok(self.passes().into_iter().flat_map(named).collect())
    }

    /// Every run of the cell over a sequence, with its layer.
    pub(super) fn passes(&self) -> Vec<(usize, Pass)> {
        let of_layer = |layer| self.direction.passes(layer).into_iter().map(move |pass| (layer, pass));
        (0..self.depth).flat_map(of_layer).collect()
    }

    pub(super) fn state_width(&self, state: &str) -> usize {
        match (self.kind, state) {
            (Kind::LstmProjected, "h") => self.projection.unwrap_or(self.hidden.div_ceil(2)),
            _ => self.hidden,
        }
    }

    pub(super) fn layer_input_width(&self, layer: usize) -> usize {
        let state = self.state_width("h");
        if layer == 0 { self.input_width.unwrap_or(state) } else { state * self.directions() }
    }

    pub(super) fn directions(&self) -> usize {
        self.direction.passes(0).len()
    }

    fn check(&self) -> Result<()> {
        let Self { kind, hidden, depth, heads, projection, .. } = *self;
        let sizes = [
            ("hidden size", hidden, MAX_WIDTH),
            ("depth", depth, MAX_DEPTH),
            ("projection", self.state_width("h"), MAX_WIDTH),
            ("input width", self.layer_input_width(0), MAX_WIDTH),
        ];
        let problem = match sizes.into_iter().find(|&(_, size, limit)| size == 0 || size > limit) {
            Some((what, size, limit)) => format!("the {what} must be from 1 to {limit}, but is {size}"),
            None if projection.is_some() && kind != Kind::LstmProjected => {
                format!("{kind} has no projection")
            }
            None if self.has_resets && self.direction != Direction::Forward => {
                "only a forward stack can have resets".into()
            }
            None if !(0.0..=1.0).contains(&self.dropout) => {
                format!("the probability of dropout must be from 0 to 1, but is {}", self.dropout)
            }
            None if heads != 1 && kind != Kind::Slstm => format!("{kind} has no heads"),
            None if !hidden.is_multiple_of(heads) => {
                format!("{heads} heads do not divide the hidden size {hidden}")
            }
            None => return Ok(()),
        };
        Err(Error::argument(problem))
    }
}

/// Arrays of these names and shapes, each uniform in its range.
fn random(arrays: Vec<(String, Vec<usize>, Range<f32>)>, seed: u64) -> Result<Arrays> {
    let total = arrays.iter().map(|(_, shape, _)| element_count(shape)).fold(0, usize::saturating_add);
    if total > MAX_RANDOM_ELEMENTS {
        let limit = MAX_RANDOM_ELEMENTS.ilog2();
        return Err(Error::argument(format!(
            "these sizes need more than the limit of 2^{limit} random numbers"
        )));
    }
    let mut rng = SmallRng::seed_from_u64(seed);
    let draw = |(name, shape, range): (_, Vec<_>, Range<f32>)| {
        (name, Array::from_fn(shape, |_| rng.random_range(range.clone())))
    };
    Ok(arrays.into_iter().map(draw).collect())
}
