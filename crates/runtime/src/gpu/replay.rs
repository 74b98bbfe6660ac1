//! A queue at addresses that stay the same from call to call, replayed as graphs.

use std::sync::Arc;

use super::labels::Labels;
use super::loaded::Loaded;
use super::queue::{Addresses, Queue, Segment};
use crate::Result;
use crate::cuda::{Gpu, Graph};

pub(super) struct Replay {
    pub queue: Arc<Queue>,
    pub addresses: Addresses,
    /// One for each segment, once it has been recorded.
    graphs: Vec<Option<Graph>>,
    has_run: bool,
}

impl Replay {
    pub fn new(queue: Arc<Queue>, addresses: Addresses) -> Self {
        Self { graphs: queue.segments.iter().map(|_| None).collect(), queue, addresses, has_run: false }
    }

    /// Even one launch starts sooner from a graph, but recording one pays only if it is replayed.
    pub fn run(&mut self, gpu: &Gpu, loaded: &Loaded) -> Result<()> {
        let _range = loaded.labels.as_ref().map(Labels::open_call);
        let is_repeated = std::mem::replace(&mut self.has_run, true);
        for (Segment { steps, times }, graph) in self.queue.segments.iter().zip(&mut self.graphs) {
            let launch = || steps.iter().try_for_each(|step| step.run(gpu, loaded, &self.addresses));
            if graph.is_none() && (is_repeated || *times > 1) {
                *graph = Some(gpu.capture(launch)?);
            }
            (0..*times).try_for_each(|_| graph.as_ref().map_or_else(launch, |graph| gpu.replay(graph)))?;
        }
        Ok(())
    }
}
