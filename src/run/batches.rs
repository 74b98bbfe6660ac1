//! Many calls from host memory, whose copies overlap their neighbours' computing.
//!
//! While one batch computes, the next arrives and the one before leaves, each on its own stream. Only one computes
//! at a time, so a failure on the device belongs to that one.

use std::collections::HashMap;
use std::iter::Fuse;
use std::mem::swap;

use wavefold_ir::Sizes;
use wavefold_runtime::cuda::{Gpu, Memory, Staging};
use wavefold_runtime::gpu::Call;

use super::Runner;
use crate::array::reserve;
use crate::{Arrays, Result};

impl Runner {
    /// Gives for each batch, in order, what [`run`](Self::run) would. Batches may differ in size, and one that fails
    /// leaves the others unharmed.
    ///
    /// A GPU holds the inputs and outputs of two batches at a time, and copies them through pinned memory while it
    /// computes. For that, batches are taken up to two ahead of the result being given.
    pub fn run_batches(
        &mut self,
        batches: impl IntoIterator<Item = Arrays>,
    ) -> impl Iterator<Item = Result<Arrays>> {
        // A GPU that cannot open streams makes plain calls, which report what is wrong with it.
        let overlap = self
            .device()
            .gpu()
            .filter(|_| self.model().probes().is_empty())
            .and_then(|gpu| Overlap::new(gpu).ok());
        Batches { runner: self, source: batches.into_iter().fuse(), overlap, computing: None, arriving: None }
    }
}

struct Batches<'r, Source> {
    runner: &'r mut Runner,
    source: Fuse<Source>,
    overlap: Option<Overlap>,
    computing: Option<Batch>,
    arriving: Option<Batch>,
}

enum Batch {
    OnGpu(Sizes),
    /// It failed, or has a size of 0.
    Settled(Result<Arrays>),
}

impl Batch {
    fn then(self, step: impl FnOnce(&Sizes) -> Result<()>) -> Self {
        match &self {
            Self::OnGpu(sizes) => step(sizes).map_or_else(|error| Self::Settled(Err(error)), |()| self),
            Self::Settled(_) => self,
        }
    }
}

impl<Source: Iterator<Item = Arrays>> Iterator for Batches<'_, Source> {
    type Item = Result<Arrays>;

    fn next(&mut self) -> Option<Result<Arrays>> {
        let Self { runner, source, overlap, computing, arriving } = self;
        let Some(overlap) = overlap else { return source.next().map(|inputs| runner.run(&inputs)) };
        loop {
            let leaving = computing.take().map(|batch| batch.then(|sizes| overlap.download(runner, sizes)));
            *computing = arriving.take().map(|batch| batch.then(|sizes| overlap.compute(runner, sizes)));
            *arriving = source.next().map(|inputs| overlap.admit(runner, &inputs));
            match leaving {
                Some(Batch::OnGpu(sizes)) => return Some(overlap.results(runner, &sizes)),
                Some(Batch::Settled(result)) => return Some(result),
                None if computing.is_none() && arriving.is_none() => return None,
                None => {}
            }
        }
    }
}

impl<Source> Drop for Batches<'_, Source> {
    fn drop(&mut self) {
        // The failure of a batch that nobody asked for must not fall on the runner's next call.
        if matches!(self.computing, Some(Batch::OnGpu(_))) {
            _ = self.runner.finish();
        }
    }
}

/// Device memory by the name of an input or output. It may be larger than the batch needs.
type Buffers = HashMap<String, Memory>;

/// The streams and the memory that batches pass through.
struct Overlap {
    gpu: Gpu,
    up: Staging,
    down: Staging,
    arriving: Buffers,
    read: Buffers,
    written: Buffers,
    leaving: Buffers,
}

impl Overlap {
    fn new(gpu: &Gpu) -> Result<Self> {
        let (arriving, read, written, leaving) = Default::default();
        let (up, down) = (Staging::new(gpu)?, Staging::new(gpu)?);
        Ok(Self { gpu: gpu.clone(), up, down, arriving, read, written, leaving })
    }

    fn admit(&mut self, runner: &mut Runner, inputs: &Arrays) -> Batch {
        match runner.sizes_of(inputs) {
            Ok(sizes) if sizes.values().all(|&size| size > 0) => {
                Batch::OnGpu(sizes).then(|_| self.upload(&runner.model().convert_inputs(inputs)?))
            }
            Ok(_) => Batch::Settled(runner.run(inputs)),
            Err(error) => Batch::Settled(Err(error)),
        }
    }

    fn upload(&mut self, inputs: &Arrays) -> Result<()> {
        fit(&self.gpu, &mut self.arriving, inputs.iter().map(|(name, array)| (name, array.words().len())))?;
        let copies: Vec<_> =
            inputs.iter().map(|(name, array)| (&self.arriving[name], array.words())).collect();
        Ok(self.up.start_upload(&copies)?)
    }

    fn compute(&mut self, runner: &mut Runner, sizes: &Sizes) -> Result<()> {
        self.up.wait()?;
        swap(&mut self.arriving, &mut self.read);
        let queued = self.enqueue(runner, sizes);
        if queued.is_err() {
            // A batch that was too large must leave room for the next.
            self.read.clear();
            self.written.clear();
        }
        queued
    }

    fn enqueue(&mut self, runner: &mut Runner, sizes: &Sizes) -> Result<()> {
        let engine = runner.gpu_for(sizes)?.expect("the runner is on a GPU, and no size is 0");
        let (inputs, specs) = (&runner.model().program().inputs, runner.model().output_specs(sizes));
        fit(&self.gpu, &mut self.written, specs.values().map(|spec| (spec.name, spec.words())))?;
        let call = Call {
            sizes,
            inputs: inputs.map(|input| self.read.get(&input.name)),
            outputs: specs.values().map(|spec| &self.written[spec.name]).collect(),
        };
        engine.executor().enqueue(&call)?;
        Ok(())
    }

    fn download(&mut self, runner: &Runner, sizes: &Sizes) -> Result<()> {
        runner.finish()?;
        swap(&mut self.written, &mut self.leaving);
        let specs = runner.model().output_specs(sizes);
        let copies = specs.values().map(|spec| (&self.leaving[spec.name], spec.words()));
        Ok(self.down.start_download(&copies.collect::<Vec<_>>())?)
    }

    fn results(&mut self, runner: &Runner, sizes: &Sizes) -> Result<Arrays> {
        let (mut rest, mut results) = (&*self.down.wait()?, Arrays::new());
        for spec in runner.model().output_specs(sizes).values() {
            let numbers;
            (numbers, rest) = rest.split_at(spec.words());
            let mut data = reserve(numbers.len())?;
            data.extend_from_slice(numbers);
            results.insert(spec.name, spec.array(data)?);
        }
        Ok(results)
    }
}

/// Leaves `buffers` with room for exactly the arrays named, of so many words each, in their old memory where it
/// suffices, or else empty.
fn fit<'a>(gpu: &Gpu, buffers: &mut Buffers, arrays: impl Iterator<Item = (&'a str, usize)>) -> Result<()> {
    let mut old = std::mem::take(buffers);
    let fitted = arrays.map(|(name, words)| {
        let bytes = words.saturating_mul(size_of::<f32>());
        let reused = old.remove(name).filter(|memory| memory.bytes() >= bytes);
        Ok((name.to_owned(), reused.map_or_else(|| gpu.alloc(bytes), Ok)?))
    });
    *buffers = fitted.collect::<Result<_>>()?;
    Ok(())
}
