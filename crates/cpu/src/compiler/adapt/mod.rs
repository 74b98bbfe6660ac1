//! Rewrites a schedule for the CPU, once for all sizes.
//!
//! | Pass | Does |
//! |---|---|
//! | `inline` | moves parallel work into the recurrence or the pool that reads it |
//! | `states` | keeps a large state only in the buffer that saves it |
//! | `forward` | reads numbers where they lie, through `views`, in place of copies that only regroup them |
//! | `prune` | drops the writes, values and stages that nothing needs any more |

mod forward;
mod inline;
mod prune;
mod states;
mod views;

use std::ops::Deref;

use wavefold_ir::nests::BufferId;
use wavefold_ir::schedule::Schedule;

pub(crate) use self::views::{View, Views};

/// A schedule in which some buffers are views of others.
pub(crate) struct Adapted {
    schedule: Schedule,
    pub views: Views,
}

impl Adapted {
    pub fn new(schedule: &Schedule) -> Self {
        let mut adapted = Self { schedule: schedule.clone(), views: Views::default() };
        inline::inline(&mut adapted.schedule);
        states::keep_once(&mut adapted.schedule);
        // What one pass saves for the other follows from the buffers that they name.
        if schedule.nests.split.is_none() {
            forward::forward(&mut adapted.schedule, &mut adapted.views);
        }
        prune::prune(&mut adapted.schedule, &mut adapted.views);
        adapted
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
