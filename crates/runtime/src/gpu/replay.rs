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
    runs: usize,
}

impl Replay {
    pub fn new(queue: Arc<Queue>, addresses: Addresses) -> Self {
        Self { graphs: queue.segments.iter().map(|_| None).collect(), queue, addresses, runs: 0 }
    }

    /// Even one launch starts sooner from a graph, but recording one pays only if it is replayed.
    pub fn run(&mut self, gpu: &Gpu, loaded: &Loaded) -> Result<()> {
        self.run_on(gpu, gpu, loaded, 1)
    }

    /// Runs on a stream that may be unable to record, and uses `recorder` for that after so many plain runs.
    pub fn run_on(&mut self, gpu: &Gpu, recorder: &Gpu, loaded: &Loaded, plain_runs: usize) -> Result<()> {
        let _range = loaded.labels.as_ref().map(Labels::open_call);
        let is_repeated = self.runs >= plain_runs;
        self.runs += 1;
        for (Segment { steps, times }, graph) in self.queue.segments.iter().zip(&mut self.graphs) {
            let launch = |gpu| steps.iter().try_for_each(|step| step.run(gpu, loaded, &self.addresses));
            if graph.is_none() && (is_repeated || *times > 1) {
                *graph = Some(recorder.capture(|| launch(recorder))?);
            }
            (0..*times)
                .try_for_each(|_| graph.as_ref().map_or_else(|| launch(gpu), |graph| gpu.replay(graph)))?;
        }
        Ok(())
    }
}
