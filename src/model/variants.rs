//! Other programs for calls that a model's own cannot take, as when an ONNX Squeeze removes a batch of 1.

use std::sync::Arc;

use super::Model;

/// The name and shape of each input of a call.
pub(crate) type Shapes<'a> = [(&'a str, &'a [usize])];

/// Translates a model's file again, with the dimensions that are 1 in a call fixed.
pub(crate) type Variants = Arc<dyn Fn(&Shapes) -> Option<Model> + Send + Sync + std::panic::RefUnwindSafe>;

impl Model {
    /// Variants have the file's weights and program, so whatever changes either takes them away.
    pub(crate) fn with_variants(self, variants: Option<Variants>) -> Self {
        Self { variants, ..self }
    }

    pub(crate) fn has_variants(&self) -> bool {
        self.variants.is_some()
    }

    pub(crate) fn takes(&self, shapes: &Shapes) -> bool {
        let first = self.probes().first().map_or(self, |probe| &probe.model);
        first.bind(shapes.iter().copied().filter(|(name, _)| !self.is_hidden(name))).is_ok()
    }

    /// A variant that takes a call which this model does not.
    pub(crate) fn variant_for(&self, shapes: &Shapes) -> Option<Self> {
        let translate = self.variants.as_ref().filter(|_| !self.takes(shapes))?;
        Some(translate(shapes).filter(|variant| variant.takes(shapes))?.with_name(&self.name))
    }
}
