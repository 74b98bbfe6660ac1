//! Sizes that depend on a call's numbers, as the length of what an ONNX Loop collects until it ends.
//!
//! Each is the length of a hidden input. A smaller model, its probe, computes it before the model itself runs.

use std::borrow::Cow;

use super::Model;
use crate::{Array, Arrays, DType, Error, Result};

/// A loop is refused that would take more iterations.
const LARGEST_SIZE: i64 = 1 << 24;

/// What computes one size.
pub(crate) struct Probe {
    /// The name of the hidden input, and of the probe's only output.
    pub input: String,
    /// It takes the call's inputs, and the hidden ones before this.
    pub model: Model,
}

impl Model {
    pub(crate) fn with_probes(self, probes: Vec<Probe>) -> Self {
        Self { probes: probes.into(), ..self }
    }

    pub(crate) fn probes(&self) -> &[Probe] {
        &self.probes
    }

    pub(crate) fn is_hidden(&self, input: &str) -> bool {
        self.probes.iter().any(|probe| probe.input == input)
    }

    /// Refuses something that only a model without probes can do, in words that follow "cannot".
    pub(crate) fn refuse_probes(&self, action: &str) -> Result<()> {
        match self.probes.is_empty() {
            true => Ok(()),
            false => Err(Error::argument(format!(
                "a size of this model depends on the values of its inputs, so it cannot {action}"
            ))),
        }
    }

    /// A call's inputs with the hidden ones. `run` runs the probe at a position.
    pub(crate) fn with_hidden_inputs<'a>(
        &self,
        inputs: &'a Arrays,
        mut run: impl FnMut(usize, &Arrays) -> Result<Arrays>,
    ) -> Result<Cow<'a, Arrays>> {
        let mut inputs = Cow::Borrowed(inputs);
        for (position, Probe { input, .. }) in self.probes.iter().enumerate() {
            let size = run(position, &inputs)?[&**input].to_vec::<i64>()?[0].max(0);
            if size > LARGEST_SIZE {
                let limit = LARGEST_SIZE.ilog2();
                return Err(Error::input(format!(
                    "the inputs give a size of {size}, beyond the limit of 2^{limit}"
                )));
            }
            inputs.to_mut().insert(input, Array::try_zeros_of(vec![size as usize], DType::Bool)?);
        }
        Ok(inputs)
    }
}
