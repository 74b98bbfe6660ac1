//! Calls that a model leaves to one of its variants, each of which gets a runner of its own when it is first needed.

use super::Runner;
use crate::Result;
use crate::model::Shapes;

impl Runner {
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
