//! The linear generator, which runs a scan parallel over time if its carries are updated elementwise and linearly.

mod choice;
mod kernels;
mod steps;

pub(crate) use choice::{separate, traffic_us};
use wavefold_ir::nests::LinearScan;
use wavefold_ir::schedule::Member;
use wavefold_ir::{Arena, Extent, Sizes};

use self::kernels::Writer;
use crate::Kernel;
use crate::plan::{Draft, KernelId, Launch, points};

const THREADS: usize = 128;
/// Chunks are added until there are this many threads.
const THREADS_PER_SM: usize = 2048;
/// A scan of no more steps is done before two further launches would be.
const LONGEST_WHOLE: usize = 64;
/// The most steps whose loads are in flight together.
const MOST_AHEAD: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Linear {
    /// They summarise the chunks, link them and replay them.
    kernels: [KernelId; 3],
    length: Extent,
    /// Their product is the number of elements that are scanned, each on its own.
    elements: Vec<Extent>,
    /// The workspace has room for this many elements times chunks.
    most_threads: usize,
}

pub(crate) fn generate(draft: &mut Draft, member: &Member, scan: &LinearScan) -> Linear {
    let nest = &draft.schedule.nests.nests[scan.nest];
    let most_threads = draft.request.target.sm_count * THREADS_PER_SM;
    let writer = Writer::new(draft, member, scan, most_threads);
    let tensor = Extent::Fixed(nest.cell[scan.carries[0].read].shape.elements());
    Linear {
        kernels: [writer.summarise(draft), writer.link(draft), writer.replay(draft)],
        length: nest.axes[scan.time].extent,
        elements: member.free_axes().map(|axis| nest.axes[axis].extent).chain([tensor]).collect(),
        most_threads,
    }
}

impl Linear {
    /// The launches of the whole scan, inside loops that stand at these indices.
    pub fn launches(&self, sizes: &Sizes, loops: &[i64]) -> Vec<Launch> {
        let length = self.length.get(sizes);
        let elements = points(&self.elements, sizes);
        // Each chunk is walked twice and the chunks once, which is shortest at this root.
        let wanted = (self.most_threads / elements).min((2 * length).isqrt());
        // Two chunks would only run one after the other.
        let wanted = if length <= LONGEST_WHOLE || wanted <= 2 { 1 } else { wanted };
        let steps = length.div_ceil(wanted).next_multiple_of(MOST_AHEAD);
        let chunks = length.div_ceil(steps);

        // Nothing follows the last chunk, so it needs no summary.
        let copies = [chunks - 1, usize::from(chunks > 1), chunks];
        let launches = self.kernels.into_iter().zip(copies).filter(|&(_, copies)| copies > 0);
        let launch = |(kernel, copies): (KernelId, usize)| Launch {
            kernel,
            blocks: elements.saturating_mul(copies).div_ceil(THREADS),
            integers: [&[steps as i64, chunks as i64], loops].concat(),
        };
        launches.map(launch).collect()
    }

    pub fn describe(&self, kernels: &Arena<KernelId, Kernel>) -> Vec<String> {
        let heading = "linear, so parallel over chunks of time; one chunk needs only the last of:".into();
        let lines = self.kernels.map(|kernel| format!("  {}", kernels[kernel].summary()));
        [heading].into_iter().chain(lines).collect()
    }
}
