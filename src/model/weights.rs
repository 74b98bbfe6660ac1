//! A model's weights: as it holds them, and as PyTorch would.

use std::collections::HashSet;
use std::sync::Arc;

use wavefold_ir::program::InputId;

use super::{Model, Source};
use crate::array::{Metadata, element_count};
use crate::error::quoted;
use crate::{Array, Arrays, Error, Result};

/// What follows a name to make that of its gradient.
pub(crate) const GRADIENT_SUFFIX: &str = ".grad";

/// The metadata that marks weights as a model holds them. A square matrix would otherwise pass for a state dict's.
const TRANSPOSED: &str = "transposed";

/// Where a state dict keeps one weight of a stack, with each matrix transposed.
#[derive(Clone, Debug)]
pub(crate) struct Keys {
    pub weight: String,
    /// One, unless the weight is stacked.
    pub keys: Vec<String>,
    /// Whether its first dimension counts layers.
    pub is_stacked: bool,
}

impl Keys {
    /// The shape under each key, of a weight of this shape.
    fn shape_of_part(&self, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape[usize::from(self.is_stacked)..].to_vec();
        if let [.., rows, columns] = &mut shape[..] {
            std::mem::swap(rows, columns);
        }
        shape
    }

    fn split(&self, array: &Array) -> impl Iterator<Item = (&str, Array)> {
        let shape = &array.shape()[usize::from(self.is_stacked)..];
        let count = element_count(shape);
        let layers = (0..)
            .map(move |layer| array.rearranged(shape.into(), |index| layer * count + index).transposed());
        self.keys.iter().map(String::as_str).zip(layers)
    }
}

impl Model {
    /// The weights, named and shaped as [`Io::weight`](crate::Io::weight) got them, or as
    /// [`Stack::layers`](crate::models::Stack::layers) describes. To save them, use [`state_dict`](Self::state_dict).
    pub fn weights(&self) -> Arrays {
        let inputs = self.program.inputs.iter();
        let weights = inputs.filter_map(|(id, input)| Some((&input.name, self.parameter(id)?.clone())));
        let mark = (!self.keys.is_empty()).then(|| (TRANSPOSED.into(), true.to_string()));
        Arrays::from_iter(weights).with_metadata(mark.into_iter().collect())
    }

    /// The same model with other values for some or all of its [`weights`](Self::weights).
    pub fn with_weights(&self, weights: &Arrays) -> Result<Self> {
        self.refuse_probes("take other weights")?;
        let mut sources = (*self.sources).clone();
        for (name, array) in weights.iter() {
            let id = self.find_weight(name, array.shape())?;
            sources[id] = Source::Weight(self.convert(id, array)?);
        }
        self.check_transposed(&weights.metadata, weights.shapes())?;
        Ok(Self { sources: Arc::new(sources), variants: None, ..self.clone() })
    }

    /// The [`weights`](Self::weights), with PyTorch's names and layout.
    ///
    /// That changes the weights of the library's stacks, and of a model opened from a state dict, which get the keys
    /// that its file had. All other weights stay as they are. Saved as safetensors, it also records each stack's cell
    /// and direction, for [`open`](Self::open).
    ///
    /// ```
    /// use wavefold::models::{Kind, Stack};
    ///
    /// let stack = Stack::new(Kind::Gru, 32, 3);
    /// let given = stack.random_weights(1)?;
    /// let model = stack.model(&given)?;
    /// assert_eq!(model.weights()["weight_hh"].shape(), [3, 32, 96]);
    /// assert_eq!(model.state_dict()?, given);
    /// let other = stack.model(&stack.random_weights(2)?)?;
    /// assert_eq!(other.with_state_dict(&given)?.weights(), model.weights());
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    pub fn state_dict(&self) -> Result<Arrays> {
        self.to_state_dict(&self.weights())
    }

    /// Does as [`state_dict`](Self::state_dict) to arrays that are like the weights, or like their gradients
    /// `NAME.grad`. Other arrays are left out.
    pub fn to_state_dict(&self, arrays: &Arrays) -> Result<Arrays> {
        let (weights, mut dict) = (self.weights(), Arrays::new().with_metadata((*self.metadata).clone()));
        for (name, array) in arrays.iter() {
            let (weight, suffix) = match name.strip_suffix(GRADIENT_SUFFIX) {
                Some(weight) if weights.get(name).is_none() => (weight, GRADIENT_SUFFIX),
                _ => (name, ""),
            };
            let Some(own) = weights.get(weight) else {
                if self.keys.iter().any(|keys| keys.keys.iter().any(|key| key == weight)) {
                    return Err(Error::weights(format!(
                        "`{name}` is of a state dict already, and not like the model's weights"
                    )));
                }
                continue;
            };
            check_shape(name, array.shape(), own.shape())?;
            let parts = match self.keys_of(weight) {
                Some(keys) => keys.split(array).collect(),
                None => vec![(weight, array.clone())],
            };
            for (key, part) in parts {
                if dict.insert(format!("{key}{suffix}"), part).is_some() {
                    return Err(clash(key));
                }
            }
        }
        self.check_transposed(&arrays.metadata, arrays.shapes()).map(|()| dict)
    }

    /// The keys and shapes that some of the model's weights have in its state dict.
    pub(crate) fn state_dict_shapes(&self, weights: &Arrays) -> Result<Vec<(String, Vec<usize>)>> {
        let mut shapes = Vec::new();
        for (name, weight) in weights.iter() {
            match self.keys_of(name) {
                Some(keys) => {
                    shapes.extend(
                        keys.keys.iter().map(|key| (key.clone(), keys.shape_of_part(weight.shape()))),
                    );
                }
                None => shapes.push((name.into(), weight.shape().into())),
            }
        }
        let mut seen = HashSet::new();
        match shapes.iter().find(|(key, _)| !seen.insert(key)) {
            Some((key, _)) => Err(clash(key)),
            None => Ok(shapes),
        }
    }

    /// What the model's state dict records of its stacks.
    pub(crate) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The same model with all its weights from such a [`state_dict`](Self::state_dict).
    pub fn with_state_dict(&self, dict: &Arrays) -> Result<Self> {
        check_untransposed(&dict.metadata)?;
        let own = self.state_dict_shapes(&self.weights())?;
        if let Some((name, _)) = dict.iter().find(|(name, _)| own.iter().all(|(key, _)| key != name)) {
            return Err(Error::weights(format!("unknown weight `{name}` in the state dict")));
        }
        for (name, shape) in &own {
            let given =
                dict.get(name).ok_or_else(|| Error::weights(format!("the state dict lacks `{name}`")))?;
            check_shape(name, given.shape(), shape)?;
        }
        self.with_weights(&self.gather(&self.weights(), |key| &dict[key])?)
    }

    /// Undoes [`to_state_dict`](Self::to_state_dict): arrays like some of the weights, from parts that have been checked.
    pub(crate) fn gather<'d>(&self, weights: &Arrays, part: impl Fn(&str) -> &'d Array) -> Result<Arrays> {
        let gathered = weights.iter().map(|(name, weight)| {
            let Some(keys) = self.keys_of(name) else { return Ok((name, part(name).clone())) };
            let layers: Vec<_> = keys.keys.iter().map(|key| part(key).transposed()).collect();
            Ok((name, Array::joined(weight.shape().into(), &layers)?))
        });
        gathered.collect()
    }

    /// The same model, with other keys and metadata in its state dict.
    pub(crate) fn with_keys(mut self, rename: impl Fn(&str) -> String, metadata: Metadata) -> Self {
        let keys = Arc::make_mut(&mut self.keys).iter_mut().flat_map(|weight| &mut weight.keys);
        keys.for_each(|key| *key = rename(key));
        Self { metadata: Arc::new(metadata), ..self }
    }

    fn keys_of(&self, weight: &str) -> Option<&Keys> {
        self.keys.iter().find(|keys| keys.weight == weight)
    }

    /// Refuses a state dict's matrix in place of a stack's weight, whose name and shape it can have.
    pub(crate) fn check_transposed<'a>(
        &self,
        metadata: &Metadata,
        mut shapes: impl Iterator<Item = (&'a str, &'a [usize])>,
    ) -> Result<()> {
        let is_state_dict = metadata.keys().any(|key| key != TRANSPOSED);
        let is_stacks_matrix = |(name, shape): &(&str, &[usize])| {
            shape.len() > 1 && self.keys_of(name).is_some_and(|keys| !keys.is_stacked)
        };
        match shapes.find(is_stacks_matrix) {
            Some((name, _)) if is_state_dict => Err(Error::weights(format!(
                "`{name}` is of a state dict, and the model holds it transposed; use `with_state_dict`"
            ))),
            _ => Ok(()),
        }
    }

    /// The weight that an array of this name and shape can replace.
    pub(crate) fn find_weight(&self, name: &str, shape: &[usize]) -> Result<InputId> {
        let named = self.program.inputs.iter().find(|(_, input)| input.name == name);
        let Some((id, weight)) = named.and_then(|(id, _)| Some((id, self.parameter(id)?))) else {
            let names = quoted(self.weights().iter().map(|(name, _)| name));
            let has = if names.is_empty() { "none" } else { &names };
            return Err(Error::weights(format!("unknown weight `{name}`; the model has {has}")));
        };
        check_shape(name, shape, weight.shape()).map(|()| id)
    }
}

fn clash(key: &str) -> Error {
    Error::weights(format!("two weights would be saved as `{key}`; rename one"))
}

/// Refuses a model's [`weights`](Model::weights) in place of its state dict.
pub(crate) fn check_untransposed(metadata: &Metadata) -> Result<()> {
    if metadata.contains_key(TRANSPOSED) {
        let problem = "these arrays are a model's `weights()`, whose matrices are transposed, and not its `state_dict()`";
        return Err(Error::weights(problem.into()));
    }
    Ok(())
}

/// Refuses a weight of another shape.
pub(crate) fn check_shape(name: &str, got: &[usize], wanted: &[usize]) -> Result<()> {
    if got != wanted {
        return Err(Error::weights(format!("weight `{name}` has shape {got:?}, but must be {wanted:?}")));
    }
    Ok(())
}
