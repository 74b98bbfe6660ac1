//! The model that an ONNX graph describes.

use std::path::Path;

use wavefold_onnx::{Example, Graph};

use super::Imported;
use crate::Model;

/// The model in the bytes of the file at `path`.
pub(super) fn read(bytes: Vec<u8>, path: &Path, example: &Example) -> Result<Imported, String> {
    let graph = Graph::decode(bytes, path)?;
    let suits = |model: &Model| model.bind(example.iter().map(|(name, shape)| (&**name, &shape[..]))).is_ok();
    let model = match graph.trace(example).map(Model::recorded) {
        Ok(general) if suits(&general) => general,
        // Some graphs have a meaning only at known sizes, as when a run-time dimension of 1 is broadcast or squeezed.
        general => graph.trace_fixed(example).map(Model::recorded).map_or(general, Ok)?,
    };
    Ok(Imported { model, external_files: graph.into_external_files(), hidden_size_and_depth: None })
}
