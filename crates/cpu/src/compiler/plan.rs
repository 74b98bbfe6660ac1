//! Runs the compiler's passes for the sizes of one call.

use std::collections::BTreeSet;
use std::ops::Range;

use wavefold_ir::nests::{BufferId, BufferKind, Nest, Source};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Arena, Sizes};

use super::adapt::Adapted;
use super::buffer_reuse::{Alias, reuse_buffers};
use super::dependences::Dependences;
use super::packing::Formats;
use super::partition::{Partition, Tuning};
use super::saved::SavedLayout;
use super::stage::CompiledStage;
use super::storage::Storage;
use crate::kernels::Vectors;

/// What to plan.
pub(crate) struct Request<'a> {
    pub schedule: &'a Adapted,
    pub purpose: Purpose,
    pub sizes: &'a Sizes,
    pub vectors: Vectors,
    pub formats: &'a Formats,
    pub tuning: Tuning,
}

/// Which of a schedule's stages a call runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// The work on weights, whose temporaries are its results.
    Prepare,
    Run,
    /// One pass of a schedule that is split. The caller holds what is saved between them.
    Forward,
    Backward,
}

/// The memory and code of calls of one size. It holds no addresses.
pub(crate) struct Plan {
    /// The words in each buffer.
    pub lengths: Arena<BufferId, usize>,
    /// The temporaries that need memory of their own.
    pub is_allocated: Arena<BufferId, bool>,
    pub aliases: Vec<Alias>,
    /// The inputs and outputs that the caller must give.
    pub is_lent: Arena<BufferId, bool>,
    /// What it holds between two passes.
    pub saved: SavedLayout,
    /// The stages of a group run at once.
    pub groups: Vec<Vec<CompiledStage>>,
    pub chunk_loops: Vec<ChunkLoop>,
}

/// Consecutive groups that run once for each chunk. Outside a checkpointed loop there is one chunk.
pub(crate) struct ChunkLoop {
    pub groups: Range<usize>,
    pub chunks: usize,
}

/// A stage that has been analysed and partitioned.
struct Partitioned<'a> {
    analysis: Dependences<'a>,
    partition: Partition,
}

pub(crate) fn plan(request: &Request) -> Plan {
    let &Request { schedule, purpose, sizes, vectors, formats, .. } = request;
    let buffers = &schedule.nests.buffers;
    let passes =
        || schedule.run.split_at(schedule.forward_stages().expect("only a split schedule has passes"));
    let (stages, saved) = match purpose {
        Purpose::Prepare => (&schedule.prepare[..], SavedLayout::default()),
        Purpose::Run => (&schedule.run[..], SavedLayout::default()),
        Purpose::Forward => (passes().0, SavedLayout::new(schedule, sizes)),
        Purpose::Backward => (passes().1, SavedLayout::new(schedule, sizes)),
    };
    let is_result = |id| matches!(buffers[id].kind, BufferKind::Output(_)) || saved.starts.contains_key(&id);
    let mut is_written = buffers.map(|_| false);
    for write in nests_of(schedule, stages).flat_map(|nest| &nest.writes) {
        is_written[write.target.buffer] = true;
    }

    let mut is_lent = is_written.map(|&is_written| is_written || purpose == Purpose::Run);
    for access in nests_of(schedule, stages).flat_map(Nest::sources).flat_map(Source::accesses) {
        is_lent[schedule.viewed(access.buffer)] = true;
    }

    let mut storage = Storage::new(schedule, sizes, vectors, formats);
    let stages =
        stages.iter().filter(|stage| !storage.elide_concat(stage, |it| is_written[it] && !is_result(it)));
    let (groups, chunk_loops) = partition_stages(request, &Vec::from_iter(stages));
    widen_rings(&groups, &mut storage);
    let aliases = match purpose {
        Purpose::Prepare => Vec::new(),
        _ => reuse_buffers(with_times(&groups, &chunk_loops), &storage, is_result),
    };

    let reusing = BTreeSet::from_iter(aliases.iter().map(|alias| alias.buffer));
    let is_allocated = buffers.ids().map(|id| {
        let lies_elsewhere = is_result(id) || storage.aliases.host(id) != id || reusing.contains(&id);
        is_written[id] && !lies_elsewhere
    });
    let compile = |stage: &Partitioned| CompiledStage::new(&stage.analysis, stage.partition, &storage);
    Plan {
        lengths: buffers.ids().map(|buffer| storage.words(buffer)).collect(),
        is_allocated: is_allocated.collect(),
        groups: groups.iter().map(|group| group.iter().map(compile).collect()).collect(),
        aliases,
        is_lent,
        saved,
        chunk_loops,
    }
}

/// Opens each checkpointed loop, and groups and partitions the stages in it and between such loops.
fn partition_stages<'a>(
    request: &Request<'a>,
    outermost: &[&'a Stage],
) -> (Vec<Vec<Partitioned<'a>>>, Vec<ChunkLoop>) {
    let &Request { schedule, sizes, tuning, .. } = request;
    let is_plain = |stage: &Stage| stage.chunk(&schedule.nests).is_none();
    let (mut groups, mut chunk_loops) = (Vec::new(), Vec::new());
    for run in outermost.chunk_by(|a, b| is_plain(a) && is_plain(b)) {
        let (stages, chunks) = match run[0] {
            Stage::Loop { extent, body } if !is_plain(run[0]) => (body.iter().collect(), extent.get(sizes)),
            _ => (run.to_vec(), 1),
        };
        let analyses =
            Vec::from_iter(stages.into_iter().map(|stage| Dependences::new(stage, schedule, sizes)));
        let (first, partitions) = (groups.len(), tuning.concurrent_groups(&analyses));
        let mut analyses = analyses.into_iter();
        for group in partitions {
            let pairs = group.into_iter().zip(&mut analyses);
            groups.push(pairs.map(|(partition, analysis)| Partitioned { analysis, partition }).collect());
        }
        chunk_loops.push(ChunkLoop { groups: first..groups.len(), chunks });
    }
    (groups, chunk_loops)
}

/// Makes room for the hyperplanes by which a track may be ahead of its readers.
fn widen_rings(groups: &[Vec<Partitioned>], storage: &mut Storage) {
    for Partitioned { analysis, partition } in groups.iter().flatten() {
        for buffer in analysis.handed_over() {
            storage.windows[buffer] += partition.blocks_in_flight * partition.steps - 1;
        }
    }
}

/// Each stage with its time for liveness. What any stage of a loop touches is alive throughout it.
fn with_times<'a>(
    groups: &'a [Vec<Partitioned<'a>>],
    chunk_loops: &'a [ChunkLoop],
) -> impl Iterator<Item = (usize, &'a Dependences<'a>)> {
    chunk_loops.iter().flat_map(move |looped| {
        looped.groups.clone().flat_map(move |group| {
            let time = if looped.chunks > 1 { looped.groups.start } else { group };
            groups[group].iter().map(move |stage| (time, &stage.analysis))
        })
    })
}

pub(crate) fn nests_of<'a>(schedule: &'a Schedule, stages: &'a [Stage]) -> impl Iterator<Item = &'a Nest> {
    stages.iter().flat_map(Stage::members).map(|member| &schedule.nests.nests[member.nest])
}
