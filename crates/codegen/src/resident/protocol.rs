//! A resident kernel's synchronisation as plain data, so that it can be checked without a GPU.

pub use super::group::Span;
pub use super::tick::{Action, LoaderAction};
use super::{RING, Resident};
use crate::Plan;

/// The waits, signals and slots of one launch, for one tile of the batch.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Protocol {
    pub blocks: usize,
    /// The compute warps of a block are `shares` for each of these.
    pub chunks: usize,
    pub shares: usize,
    /// The shares that send and hand over. The others only add to their sums.
    pub owners: usize,
    /// Those that fill the inbox.
    pub loaders: usize,
    pub couriers: usize,
    /// The loaders that share a tick.
    pub team: usize,
    pub subtiles: usize,
    pub inbox: usize,
    pub ring: usize,
    pub span: Span,
    /// The stages that run at once. If there are more, the groups take them in passes.
    pub groups: usize,
    pub stages: Vec<Stage>,
}

/// What the warps of one stage do in each tick.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Stage {
    pub loader: Vec<LoaderAction>,
    pub compute: Vec<Action>,
    /// The slots of each exchange, and how many ticks after it was sent it is used.
    pub exchanges: Vec<(usize, usize)>,
    /// Whether it gets values from the stage below.
    pub is_fed: bool,
    /// Whether some of its inputs land after the loaders have moved on.
    pub copies_inputs: bool,
}

impl Plan {
    /// The protocol of each resident kernel.
    pub fn protocols(&self) -> Vec<Protocol> {
        self.resident().map(Resident::protocol).collect()
    }
}

impl Resident {
    fn protocol(&self) -> Protocol {
        let (Self { recurrence, layout, .. }, group) = (self, self.layout.group);
        let runs = recurrence.chain.runs.iter().flat_map(|run| run.stages.clone().map(move |_| run));
        let stages = runs.map(|run| {
            let tick = &recurrence.ticks[run.cell];
            let carried = tick.exchanges.iter().map(|exchange| exchange.phase == 0);
            Stage {
                loader: LoaderAction::ALL.into(),
                compute: tick.actions(group),
                exchanges: carried.map(|is| (group.slots(is), if is { group.subtiles } else { 0 })).collect(),
                is_fed: !run.feeds.is_empty(),
                copies_inputs: layout.placements[run.cell].loaded_bytes(tick, run, group)
                    < layout.placements[run.cell].inbox.bytes,
            }
        });
        Protocol {
            blocks: group.blocks,
            chunks: group.chunks,
            shares: group.shares,
            owners: group.owners(),
            loaders: group.fillers(),
            couriers: group.couriers(),
            team: layout.team,
            subtiles: group.subtiles,
            inbox: group.inbox,
            ring: RING,
            span: group.span,
            groups: layout.stages,
            stages: stages.collect(),
        }
    }
}
