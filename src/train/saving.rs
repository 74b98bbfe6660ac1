//! A trainer's state in a file.
//!
//! It holds `KEY.value` for each key of the model's state dict, `KEY.exp_avg` and the like for each that is trained, and a
//! few numbers. Its metadata is that of the state dict.

use std::path::Path;

use super::update::{COUNTS, LEARNING_RATE, LOSS_SCALE, SEED, WEIGHTS};
use super::{Trainer, count, number};
use crate::files::{TRAINER_VERSION_KEY as VERSION_KEY, write_safetensors};
use crate::{Array, Arrays, DType, Error, Result, read_arrays};

const VERSION: f32 = 2.0;
const STEPS: &str = "steps";

type KeysAndShapes = [(String, Vec<usize>)];

impl Trainer {
    /// Saves all that [`resume`](Self::resume) needs as safetensors, whole or not at all.
    /// For the weights alone, save the [`state_dict`](crate::Model::state_dict) of [`model`](Self::model).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut saved = Arrays::from([(VERSION_KEY, number(VERSION)), (STEPS, count(self.steps as i64))]);
        let mut add = |arrays: Arrays, kind: &str| {
            arrays.iter().for_each(|(name, array)| _ = saved.insert(format!("{name}.{kind}"), array.clone()));
        };
        self.runner.finish()?;
        add(self.model.state_dict()?, WEIGHTS);
        // Trained weights are saved as the trainer has them, which is more exact than a weight of 16 bits.
        for kind in [&[WEIGHTS], self.moments].concat() {
            add(self.model.to_state_dict(&self.flat.split(self.array(kind))?.download()?)?, kind);
        }
        for name in COUNTS.into_iter().chain([LEARNING_RATE]).chain(self.is_scaled.then_some(LOSS_SCALE)) {
            saved.insert(name, self.array(name).download()?);
        }
        if let Some((name, _)) =
            saved.iter().find(|(_, array)| array.numbers().any(|number| number.get().is_nan()))
        {
            return Err(Error::weights(format!(
                "training has diverged: `{name}` holds NaN, so nothing was saved"
            )));
        }
        write_safetensors(path.as_ref(), &saved.with_metadata(self.model.metadata().clone()))
    }

    /// Goes on from what a trainer of the same weights and kind of optimiser has saved, on any device and in any
    /// precision. That restores the weights, the optimiser's state, the learning rate, the seed and the counts of steps.
    /// If the file is refused, nothing changes.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let saved = self.upgraded(read_arrays(&path)?);
        let all = self.model.weights();
        let trained =
            Arrays::from_iter(self.flat.slots.iter().map(|slot| (&slot.name, all[&slot.name].clone())));
        self.check(&saved, &self.model.state_dict_shapes(&all)?, &self.model.state_dict_shapes(&trained)?)
            .map_err(|problem| Error::file(path.as_ref(), problem))?;
        let of_kind = |like, kind| self.model.gather(like, |key| &saved[&format!("{key}.{kind}")]);
        let (weights, mut state) = (of_kind(&all, WEIGHTS)?, Arrays::new());
        for kind in [&[WEIGHTS], self.moments].concat() {
            state.insert(kind, self.flat.join(&of_kind(&trained, kind)?)?);
        }
        let has_scale = self.is_scaled && saved.get(LOSS_SCALE).is_some();
        for name in COUNTS.into_iter().chain([LEARNING_RATE]).chain(has_scale.then_some(LOSS_SCALE)) {
            state.insert(name, saved[name].cast(self.array(name).dtype()));
        }
        let steps = saved[STEPS].to_vec()?[0];
        let (mut uploaded, model) = (self.device.upload(&state)?, self.model.with_weights(&weights)?);
        self.runner.set_weights(&self.device.upload(&weights)?)?;
        for (name, _) in state.iter() {
            self.state.feed(name, &mut uploaded, name)?;
        }
        self.steps = steps;
        (self.model, self.has_stepped) = (model, false);
        self.publish_weights()
    }

    /// A file of version 1 as one of version 2. Any other stays as it is.
    fn upgraded(&self, mut saved: Arrays) -> Arrays {
        if saved.get(VERSION_KEY).map(Array::data) != Some(&[1.0]) {
            return saved;
        }
        saved.insert(VERSION_KEY, number(VERSION));
        // Its steps are two digits of 24 bits, the higher first.
        if let Some(Ok(&[high, low])) =
            saved.get(STEPS).map(Array::to_vec::<u32>).as_ref().map(Result::as_deref)
        {
            saved.insert(STEPS, count((i64::from(high) << 24) + i64::from(low)));
        }
        // It has moments even of weights that are not trained, because they hold integers or booleans.
        for (name, _) in self.model.weights().iter().filter(|(_, weight)| !weight.dtype().is_float()) {
            self.moments.iter().for_each(|moment| _ = saved.remove(&format!("{name}.{moment}")));
        }
        saved
    }

    /// `all` describes the model's state dict, and `trained` a part of it.
    fn check(&self, saved: &Arrays, all: &KeysAndShapes, trained: &KeysAndShapes) -> Result<(), String> {
        match saved.get(VERSION_KEY).map(Array::data) {
            Some([VERSION]) => {}
            Some([version]) => {
                return Err(format!(
                    "its format is version {version}, but this wavefold reads up to {VERSION}"
                ));
            }
            _ => return Err("it was not written by `Trainer::save`".into()),
        }
        for (fact, own) in self.model.metadata() {
            if let Some(recorded) = saved.metadata.get(fact).filter(|&recorded| recorded != own) {
                return Err(format!(
                    "it is of another model: its `{fact}` is `{recorded}`, and this one's is `{own}`"
                ));
            }
        }
        // Each array's name and shape, and the least of its numbers.
        let mut wanted =
            Vec::from([VERSION_KEY, STEPS, LEARNING_RATE].map(|name| (name.to_owned(), vec![1], 0.0)));
        wanted.extend(COUNTS.map(|name| (name.into(), vec![1], if name == SEED { 1.0 } else { 0.0 })));
        wanted.extend(saved.get(LOSS_SCALE).map(|_| (LOSS_SCALE.into(), vec![1], f32::MIN_POSITIVE)));
        for (name, shape) in all {
            wanted.push((format!("{name}.{WEIGHTS}"), shape.clone(), f32::NEG_INFINITY));
        }
        for ((name, shape), moment) in
            trained.iter().flat_map(|entry| self.moments.iter().map(move |it| (entry, it)))
        {
            let least = if moment.ends_with("_sq") { 0.0 } else { f32::MIN };
            wanted.push((format!("{name}.{moment}"), shape.clone(), least));
        }
        let hint = "it is of another model or optimiser, or other weights were trained";
        for (name, shape, least) in &wanted {
            let array = saved.get(name).ok_or_else(|| format!("tensor `{name}` is missing: {hint}"))?;
            if array.shape() != shape {
                return Err(format!("tensor `{name}` has shape {:?}, but must be {shape:?}", array.shape()));
            }
            // A weight may be infinite, as a mask is.
            let range = *least..=f32::MAX.max(-least);
            if let Some(number) = array.data().iter().find(|number| !range.contains(number)) {
                return Err(format!("tensor `{name}` holds {number}: the file is damaged"));
            }
        }
        for name in COUNTS.into_iter().chain([STEPS]) {
            if saved[name].converted(DType::I64).is_err() {
                return Err(format!("tensor `{name}` holds {}: the file is damaged", saved[name].data()[0]));
            }
        }
        let mut names = saved.iter().map(|(name, _)| name);
        let unknown = names.find(|name| wanted.iter().all(|(known, ..)| known != name));
        unknown.map_or(Ok(()), |name| Err(format!("tensor `{name}` has no place here: {hint}")))
    }
}
