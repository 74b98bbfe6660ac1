//! Rewrites a schedule for the CPU, once for all sizes.
//!
//! | Pass | Does |
//! |---|---|
//! | `scatters` | visits each update of a scatter once, in place of comparing it with every place |
//! | `inline` | moves parallel work into the recurrence or the pool that reads it |
//! | `pools` | takes a pool's maximum before the activation |
//! | `states` | keeps a large state only in the buffer that saves it |
//! | `forward` | reads numbers where they lie, through `views`, in place of copies that only regroup them |
//! | `joins` | joins the parts of a tensor, in place of adding them up padded with zeros |
//! | `columns` | leaves out the columns of a matmul that nothing reads |
//! | `prune` | drops the writes, values and stages that nothing needs any more |
//! | `branches` | finds the stages that only one side of a choice needs |

mod branches;
mod columns;
mod forward;
mod inline;
mod joins;
mod pools;
mod prune;
mod rewrite;
mod scatters;
mod states;
mod views;

use std::collections::HashMap;
use std::ops::Deref;

use wavefold_ir::nests::{BufferId, NestId};
use wavefold_ir::schedule::{Schedule, Stage};

pub(crate) use self::branches::Branch;
pub(crate) use self::scatters::Combining;
pub(crate) use self::views::{View, Views};

/// A schedule in which some buffers are views of others.
pub(crate) struct Adapted {
    schedule: Schedule,
    pub views: Views,
    /// The reductions that are no sums of floats.
    pub combinings: HashMap<NestId, Combining>,
    /// The stages that a call may skip, by their first nests.
    pub branches: HashMap<NestId, Branch>,
}

impl Adapted {
    pub fn new(schedule: &Schedule) -> Self {
        let (mut schedule, mut views) = (schedule.clone(), Views::default());
        // What one pass saves for the other follows from the buffers that they name.
        let is_whole = schedule.nests.split.is_none();
        let combinings = if is_whole { scatters::scatter(&mut schedule) } else { HashMap::new() };
        inline::inline(&mut schedule);
        schedule.nests.nests.values_mut().for_each(pools::activate_last);
        states::keep_once(&mut schedule);
        if is_whole {
            forward::forward(&mut schedule, &mut views);
        }
        for member in schedule.run.iter().flat_map(Stage::members) {
            joins::join_padded(&mut schedule.nests.nests[member.nest]);
        }
        columns::drop_unread(&mut schedule);
        prune::prune(&mut schedule, &mut views);
        let branches = if is_whole { branches::branches(&schedule, &views) } else { HashMap::new() };
        Self { schedule, views, combinings, branches }
    }

    /// The buffer whose numbers are read through this one.
    pub fn viewed(&self, buffer: BufferId) -> BufferId {
        self.views.viewed(buffer)
    }
}

impl Deref for Adapted {
    type Target = Schedule;

    fn deref(&self) -> &Schedule {
        &self.schedule
    }
}
