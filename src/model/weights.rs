//! A model's weights: as it holds them, and as PyTorch would.

use std::sync::Arc;

use wavefold_ir::program::InputId;

use super::{Model, Source};
use crate::error::quoted;
use crate::{Array, Arrays, Error, Result};

/// What follows a name to make that of its gradient.
pub(crate) const GRADIENT_SUFFIX: &str = ".grad";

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
    fn split(&self, array: &Array) -> impl Iterator<Item = (&str, Array)> {
        let shape = &array.shape()[usize::from(self.is_stacked)..];
        let layers = array.data().chunks(array.data().len() / self.keys.len());
        let layers = layers.map(move |data| Array::from_fn(shape, |index| data[index]).transposed());
        self.keys.iter().map(String::as_str).zip(layers)
    }
}

impl Model {
    /// The weights, named and shaped as [`Io::weight`](crate::Io::weight) got them, or as
    /// [`Stack::layers`](crate::models::Stack::layers) describes. To save them, use [`state_dict`](Self::state_dict).
    pub fn weights(&self) -> Arrays {
        let inputs = self.program.inputs.iter();
        inputs.filter_map(|(id, input)| Some((&input.name, self.parameter(id)?.clone()))).collect()
    }

    /// The same model with other values for some or all of its [`weights`](Self::weights).
    pub fn with_weights(&self, weights: &Arrays) -> Result<Self> {
        let mut sources = (*self.sources).clone();
        for (name, array) in weights.iter() {
            sources[self.find_weight(name, array.shape())?] = Source::Weight(array.clone());
        }
        Ok(Self { sources: Arc::new(sources), ..self.clone() })
    }

    /// The [`weights`](Self::weights), with PyTorch's names and layout.
    ///
    /// That changes the weights of the library's stacks, and of a model opened from a state dict, which get the keys
    /// that its file had. All other weights stay as they are.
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
        let (weights, mut dict) = (self.weights(), Arrays::new());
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
            let parts = match self.keys.iter().find(|keys| keys.weight == weight) {
                Some(keys) => keys.split(array).collect(),
                None => vec![(weight, array.clone())],
            };
            for (key, part) in parts {
                if dict.insert(format!("{key}{suffix}"), part).is_some() {
                    return Err(Error::weights(format!("two weights would be saved as `{key}`; rename one")));
                }
            }
        }
        Ok(dict)
    }

    /// The same model with all its weights from such a [`state_dict`](Self::state_dict).
    pub fn with_state_dict(&self, dict: &Arrays) -> Result<Self> {
        let own = self.state_dict()?;
        if let Some((name, _)) = dict.iter().find(|(name, _)| own.get(name).is_none()) {
            return Err(Error::weights(format!("unknown weight `{name}` in the state dict")));
        }
        for (name, own) in own.iter() {
            let given =
                dict.get(name).ok_or_else(|| Error::weights(format!("the state dict lacks `{name}`")))?;
            check_shape(name, given.shape(), own.shape())?;
        }
        self.with_weights(&self.gather(&self.weights(), |key| &dict[key])?)
    }

    /// Undoes [`to_state_dict`](Self::to_state_dict): arrays like some of the weights, from parts that have been checked.
    pub(crate) fn gather<'d>(&self, weights: &Arrays, part: impl Fn(&str) -> &'d Array) -> Result<Arrays> {
        let gathered = weights.iter().map(|(name, weight)| {
            let data = match self.keys.iter().find(|keys| keys.weight == name) {
                Some(keys) => keys.keys.iter().flat_map(|key| part(key).transposed().into_data()).collect(),
                None => part(name).data().to_vec(),
            };
            Ok((name, Array::new(weight.shape(), data)?))
        });
        gathered.collect()
    }

    /// The same model, with other keys in its state dict.
    pub(crate) fn with_keys(mut self, rename: impl Fn(&str) -> String) -> Self {
        let keys = Arc::make_mut(&mut self.keys).iter_mut().flat_map(|weight| &mut weight.keys);
        keys.for_each(|key| *key = rename(key));
        self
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

/// Refuses a weight of another shape.
pub(crate) fn check_shape(name: &str, got: &[usize], wanted: &[usize]) -> Result<()> {
    if got != wanted {
        return Err(Error::weights(format!("weight `{name}` has shape {got:?}, but must be {wanted:?}")));
    }
    Ok(())
}
