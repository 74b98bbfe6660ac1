//! Calls that need one of a model's variants or probes, each of which gets a runner of its own when it is first needed.

use std::borrow::Cow;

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

    pub(super) fn load_variant(&self, shapes: &Shapes) -> Result<Option<Self>> {
        self.model().variant_for(shapes).map(|model| model.load(self.device(), &self.options)).transpose()
    }
}
