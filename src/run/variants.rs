//! Calls that need one of a model's variants or probes, each of which gets a runner of its own when it is first needed.

use std::borrow::Cow;
use std::sync::PoisonError;

use super::Runner;
use crate::model::Shapes;
use crate::{Arrays, Result};

impl Runner {
    /// The runner for a call, and its inputs with any hidden ones.
    pub(super) fn for_call<'a>(&mut self, inputs: &'a Arrays) -> Result<(&mut Self, Cow<'a, Arrays>)> {
        let runner = self.suiting(&Vec::from_iter(inputs.shapes()))?;
        if runner.model().probes().is_empty() {
            return Ok((runner, Cow::Borrowed(inputs)));
        }
        let model = runner.model().clone();
        for probe in &model.probes()[runner.probes.len()..] {
            let loaded = probe.model.load(runner.device(), &runner.options)?;
            runner.probes.push(loaded);
        }
        let inputs = model.with_hidden_inputs(inputs, |at, inputs| runner.probes[at].run(inputs))?;
        Ok((runner, inputs))
    }

    /// The runner for a call with inputs of these shapes: itself, unless only a variant takes them.
    pub(super) fn suiting(&mut self, shapes: &Shapes) -> Result<&mut Self> {
        if !self.model().has_variants() || self.model().takes(shapes) {
            return Ok(self);
        }
        if let Some(known) = self.variants.iter().position(|variant| variant.model().takes(shapes)) {
            return Ok(&mut self.variants[known]);
        }
        let Some(variant) = self.load_variant(shapes)? else { return Ok(self) };
        Ok(self.variants.push_mut(variant))
    }

    /// A new runner for the variant that takes these shapes. On the CPU, all those of one variant share its weights.
    pub(super) fn load_variant(&self, shapes: &Shapes) -> Result<Option<Self>> {
        if !self.model().has_variants() || self.model().takes(shapes) {
            return Ok(None);
        }
        let mut patterns = self.variant_patterns.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pattern) = patterns.iter().find(|pattern| pattern.model().takes(shapes)) {
            return Ok(pattern.with_threads(self.options.threads));
        }
        let Some(model) = self.model().variant_for(shapes) else { return Ok(None) };
        let variant = model.load(self.device(), &self.options)?;
        patterns.extend(variant.with_threads(1));
        Ok(Some(variant))
    }
}
