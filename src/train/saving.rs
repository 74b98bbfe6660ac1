//! A trainer's state in a file.
//!
//! It holds `KEY.value` for each key of the model's state dict, `KEY.exp_avg` and the like for each that is trained, and a
//! few numbers. Its metadata is that of the state dict.

use std::path::Path;

use super::update::{LEARNING_RATE, LOSS_SCALE, SEED, SKIPPED, STREAK, UPDATES, WEIGHTS};
use super::{Trainer, number};
use crate::files::{TRAINER_VERSION_KEY as VERSION_KEY, write_safetensors};
use crate::{Array, Arrays, Error, Result, read_arrays};

const VERSION: f32 = 1.0;
/// Two digits of `DIGIT_BITS` each, the higher first, since `f32` could not count far enough.
const STEPS: &str = "steps";
const DIGIT_BITS: u32 = 24;
const COUNTERS: [&str; 5] = [LEARNING_RATE, UPDATES, SKIPPED, SEED, STREAK];

type KeysAndShapes = [(String, Vec<usize>)];

impl Trainer {
    /// Saves all that [`resume`](Self::resume) needs as safetensors, whole or not at all.
    /// For the weights alone, save the [`state_dict`](crate::Model::state_dict) of [`model`](Self::model).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let steps = [self.steps >> DIGIT_BITS, self.steps % (1 << DIGIT_BITS)].map(|digit| digit as f32);
        let mut saved = Arrays::from([(VERSION_KEY, number(VERSION)), (STEPS, Array::new([2], steps)?)]);
        let mut add = |arrays: Arrays, kind: &str| {
            arrays.iter().for_each(|(name, array)| _ = saved.insert(format!("{name}.{kind}"), array.clone()));
        };
        add(self.model()?.state_dict()?, WEIGHTS);
        for moment in self.moments {
            add(self.model.to_state_dict(&self.flat.split(self.array(moment))?.download()?)?, moment);
        }
        for name in COUNTERS.into_iter().chain(self.is_scaled.then_some(LOSS_SCALE)) {
            saved.insert(name, self.array(name).download()?);
        }
        if let Some((name, _)) =
            saved.iter().find(|(_, array)| array.data().iter().any(|number| number.is_nan()))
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
        let saved = read_arrays(&path)?;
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
        for name in COUNTERS.into_iter().chain(has_scale.then_some(LOSS_SCALE)) {
            state.insert(name, saved[name].clone());
        }
        let (mut uploaded, model) = (self.device.upload(&state)?, self.model.with_weights(&weights)?);
        self.runner.set_weights(&self.device.upload(&weights)?)?;
        for (name, _) in state.iter() {
            self.state.feed(name, &mut uploaded, name)?;
        }
        self.steps = saved[STEPS].data().iter().fold(0, |high, &digit| high << DIGIT_BITS | digit as u64);
        (self.model, self.has_stepped) = (model, false);
        Ok(())
    }

    /// `all` describes the model's state dict, and `trained` a part of it.
    fn check(&self, saved: &Arrays, all: &KeysAndShapes, trained: &KeysAndShapes) -> Result<(), String> {
        match saved.get(VERSION_KEY).map(Array::data) {
            Some([VERSION]) => {}
            Some([version]) => {
                return Err(format!("its format is version {version}, but this wavefold reads {VERSION}"));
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
        let mut wanted = vec![(VERSION_KEY.to_owned(), vec![1], 0.0), (STEPS.into(), vec![2], 0.0)];
        wanted.extend(COUNTERS.map(|name| (name.into(), vec![1], 0.0)));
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
        let counts = [(STEPS, 0.0), (UPDATES, 0.0), (SKIPPED, 0.0), (STREAK, 0.0), (SEED, 1.0)];
        for (name, least) in counts {
            let is_count =
                |number: &&f32| number.fract() == 0.0 && (least..=(1 << DIGIT_BITS) as f32).contains(*number);
            if let Some(number) = saved[name].data().iter().find(|number| !is_count(number)) {
                return Err(format!("tensor `{name}` holds {number}: the file is damaged"));
            }
        }
        let mut names = saved.iter().map(|(name, _)| name);
        let unknown = names.find(|name| wanted.iter().all(|(known, ..)| known != name));
        unknown.map_or(Ok(()), |name| Err(format!("tensor `{name}` has no place here: {hint}")))
    }
}
