//! The model that an ONNX graph describes.

use std::path::Path;
use std::sync::Arc;

use wavefold_onnx::{Example, Graph, Translation};

use super::Imported;
use crate::Model;
use crate::model::{Probe, Shapes, Variants};

/// The model in the bytes of a file, with its `path` if it has one.
pub(super) fn read(bytes: Vec<u8>, path: Option<&Path>, example: &Example) -> Result<Imported, String> {
    let graph = Graph::decode(bytes, path)?;
    let shapes = Vec::from_iter(example.iter().map(|(name, shape)| (&**name, &shape[..])));
    let fixed = |is_fixed| graph.trace_fixed(example, is_fixed).map(translated);
    let model = match graph.trace(example).map(translated) {
        Ok(general) if general.takes(&shapes) => general,
        // Some graphs have a meaning only at known sizes, as when a run-time dimension of 1 is broadcast or squeezed.
        general => {
            let ones = fixed(is_one).filter(|model| model.takes(&shapes));
            ones.or_else(|| fixed(|_| true)).map_or(general, Ok)?
        }
    };
    let external_files = graph.external_files();
    let variants = graph.squeezes_by_size().then(|| variants(graph));
    Ok(Imported { model: model.with_variants(variants), external_files, hidden_size_and_depth: None })
}

fn translated(Translation { whole, probes }: Translation) -> Model {
    let probes = probes.into_iter().map(|(input, probe)| Probe { input, model: Model::recorded(probe) });
    Model::recorded(whole).with_probes(probes.collect())
}

fn is_one(length: usize) -> bool {
    length == 1
}

fn variants(graph: Graph) -> Variants {
    Arc::new(move |shapes: &Shapes| {
        let example = Vec::from_iter(shapes.iter().map(|&(name, shape)| (name.into(), shape.into())));
        graph.trace_fixed(&example, is_one).or_else(|| graph.trace(&example).ok()).map(translated)
    })
}
