//! ONNX graphs, translated onto wavefold's language. `docs/onnx.md` is the manual. The crate has no stable interface.
//!
//! Nodes are evaluated in order while a model is traced. What follows from constants and shapes alone is computed
//! there and then (`known`), and the rest is recorded (`data`).

mod call;
mod context;
mod data;
mod edge;
mod float_twins;
mod folder;
mod graph;
mod item;
mod known;
mod limits;
mod measure;
mod movement;
mod ops;
mod proto;
mod size;
mod size_tests;
mod sorting;
mod stored;
mod survey;
mod term;
mod value;
mod wire;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use wavefold_dsl::raw::{self, Outcome};
use wavefold_dsl::{Dim, Recording};
use wavefold_ir::SizeId;

use self::context::Context;
use self::edge::Signature;
use self::folder::Folder;
use self::measure::Measuring;
use self::size::Size;

/// Tracing shows which input dimensions the graph ties together, and is repeated with what it has shown.
const MOST_PASSES: usize = 4;
/// How many run-time sizes are tried as the one that a Squeeze must remove.
const MOST_TRIES: usize = 4;

/// The name and shape of each input of one call. It may be empty.
pub type Example = [(String, Vec<usize>)];

/// The main graph of a file whose operators are all supported.
pub struct Graph {
    graph: proto::Graph,
    functions: Vec<proto::Function>,
    opset: i64,
    folder: Folder,
    squeezes_by_size: AtomicBool,
}

/// A graph as programs.
pub struct Translation {
    /// It computes the graph's outputs.
    pub whole: Recording,
    /// For each size that depends on data, in order: the name of the hidden input that has this length, and the
    /// program that computes it from the graph's inputs and the hidden ones before.
    pub probes: Vec<(String, Recording)>,
}

/// What one trace of a graph has made and shown.
struct Pass {
    recording: Outcome<Recording>,
    sizes: Vec<(SizeId, Dim)>,
    equalities: Vec<(Size, Size)>,
    measures: usize,
}

impl Graph {
    /// From the bytes of a file. Its external data lies beside `path`, and without one it can have none.
    pub fn decode(bytes: Vec<u8>, path: Option<&Path>) -> Outcome<Self> {
        let mut file = wire::decode(bytes)?;
        let mut graph = file.graph.take().ok_or("the ONNX file is incomplete: it has no graph")?;
        let opset = survey::check(&file, &graph)?;
        sorting::sort(&mut graph);
        Ok(Self {
            graph,
            functions: file.functions,
            opset,
            folder: Folder::of(path),
            squeezes_by_size: false.into(),
        })
    }

    /// The program whose dynamic dimensions are run-time sizes. One is fixed at 1 if the graph needs a Squeeze to remove it.
    pub fn trace(&self, example: &Example) -> Outcome<Translation> {
        self.translate(Signature::new(&self.graph, example)?).or_else(|problem| {
            let places = 0..if self.squeezes_by_size() { MOST_TRIES } else { 0 };
            let mut tries =
                places.map_while(|place| Signature::new(&self.graph, example).ok()?.with_one_at(place));
            tries.find_map(|signature| self.translate(signature).ok()).ok_or(problem)
        })
    }

    /// The program in which the example's dimensions that `is_fixed` picks are fixed, if there is one.
    pub fn trace_fixed(&self, example: &Example, is_fixed: fn(usize) -> bool) -> Option<Translation> {
        self.translate(Signature::new(&self.graph, example).ok()?.fixed_at(example, is_fixed)?).ok()
    }

    /// The other files that its weights have come from.
    pub fn external_files(&self) -> Vec<PathBuf> {
        self.folder.opened()
    }

    /// Whether tracing has met a Squeeze whose result has another rank where a run-time size is 1.
    pub fn squeezes_by_size(&self) -> bool {
        self.squeezes_by_size.load(Ordering::Relaxed)
    }

    fn translate(&self, mut signature: Signature) -> Outcome<Translation> {
        let mut passes = 1;
        let mut pass = self.pass(&signature, None);
        // Each pass shows more of the dimensions that must be equal.
        while passes < MOST_PASSES && signature.learn(&pass.sizes, &pass.equalities) {
            (pass, passes) = (self.pass(&signature, None), passes + 1);
        }
        let whole = pass.recording?;
        let probes =
            (0..pass.measures).map(|at| Ok((measure::name(at), self.pass(&signature, Some(at)).recording?)));
        Ok(Translation { probes: probes.collect::<Outcome<_>>()?, whole })
    }

    /// Traces the whole graph, or the probe of one size.
    fn pass(&self, signature: &Signature, probed: Option<usize>) -> Pass {
        let (used, mut outcome) = (self.used_names(), Ok(()));
        let (mut sizes, mut equalities, mut measures) = Default::default();
        let recording = wavefold_dsl::trace(|trace| {
            let context = Context::new(&self.folder, &self.functions, &used, Measuring::new(&trace, probed));
            outcome = signature.declare(&trace, &mut sizes).and_then(|inputs| {
                let outputs = graph::evaluate_main(&context, &self.graph, self.opset, inputs)?;
                edge::declare_outputs(&context, &trace, &self.graph, outputs)
            });
            if context.measuring.has_probed() {
                outcome = Ok(());
            } else if outcome.is_err() {
                raw::abandon();
            }
            self.squeezes_by_size.fetch_or(context.squeezes_by_size.get(), Ordering::Relaxed);
            (equalities, measures) = (context.equalities.take(), context.measuring.count());
        });
        Pass { recording: outcome.and(recording.map_err(|error| error.problem)), sizes, equalities, measures }
    }

    fn used_names(&self) -> HashSet<&str> {
        let nodes = self.graph.node.iter().chain(self.functions.iter().flat_map(|function| &function.node));
        let returned = self.graph.output.iter().map(|info| &info.name);
        let returned = returned.chain(self.functions.iter().flat_map(|function| &function.output));
        nodes.flat_map(proto::uses).chain(returned.map(String::as_str)).collect()
    }
}
