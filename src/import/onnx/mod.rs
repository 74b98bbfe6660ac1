//! ONNX graphs, translated onto the DSL. `docs/onnx.md` is the manual.
//!
//! Nodes are evaluated in order while a model is traced. What follows from constants and shapes alone is computed
//! there and then ([`known`]), and the rest is recorded ([`data`]).

mod call;
mod context;
mod data;
mod edge;
mod folder;
mod graph;
mod known;
mod limits;
mod ops;
mod proto;
mod size;
mod stored;
mod survey;
mod term;
mod value;
mod wire;

use std::path::Path;

use self::context::Context;
use self::edge::Signature;
use self::folder::Folder;
use super::Imported;
use crate::dsl::raw::{self, Outcome};
use crate::{Error, Model};

/// Tracing shows which input dimensions the graph ties together, and is repeated with what it has shown.
const MOST_PASSES: usize = 4;

/// The model in the bytes of the file at `path`. `example` has the shapes of one call's inputs, if any.
pub(super) fn read(bytes: Vec<u8>, path: &Path, example: &[(String, Vec<usize>)]) -> Outcome<Imported> {
    let folder = Folder::of(path);
    let model = model(bytes, &folder, example)?;
    Ok(Imported { model, external_files: folder.into_opened(), hidden_size_and_depth: None })
}

fn model(bytes: Vec<u8>, folder: &Folder, example: &[(String, Vec<usize>)]) -> Outcome<Model> {
    let file = wire::decode(bytes)?;
    let graph = file.graph.as_ref().ok_or("the ONNX file is incomplete: it has no graph")?;
    let opset = survey::check(&file, graph)?;
    let translate = |signature| translate(&file, graph, opset, folder, signature);
    let general = translate(Signature::new(graph, example)?);
    let suits = |model: &Model| model.bind(example.iter().map(|(name, shape)| (&**name, &shape[..]))).is_ok();
    if general.as_ref().is_ok_and(suits) {
        return general;
    }
    // Some graphs have a meaning only at known sizes, as when a run-time dimension of 1 is broadcast or squeezed.
    let particular =
        Signature::new(graph, example)?.fixed_at(example).and_then(|fixed| translate(fixed).ok());
    particular.map_or(general, Ok)
}

fn translate(
    file: &proto::Model,
    graph: &proto::Graph,
    opset: i64,
    folder: &Folder,
    mut signature: Signature,
) -> Outcome<Model> {
    let mut passes = 0;
    loop {
        let (context, mut outcome) = (Context::new(folder, &file.functions), Ok(()));
        let mut sizes = Vec::new();
        let model = Model::trace(|io| {
            outcome = signature.declare(io, &mut sizes).and_then(|inputs| {
                let outputs = graph::evaluate_main(&context, graph, opset, inputs)?;
                edge::declare_outputs(&context, io, graph, outputs)
            });
            if outcome.is_err() {
                raw::abandon();
            }
        });
        passes += 1;
        if passes == MOST_PASSES || !signature.learn(&sizes, &context.equalities.take()) {
            return outcome.and(model.map_err(|error| match error {
                Error::Trace { problem, .. } => problem,
                other => other.to_string(),
            }));
        }
    }
}
