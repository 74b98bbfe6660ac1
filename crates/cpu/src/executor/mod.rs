//! Follows the compiler's plans.
//!
//! An [`Executor`] holds the weights, and makes a [`Call`] for each set of sizes. That owns the memory, and a
//! `worker_set` for each group of stages that run at once. Each `worker` takes items from its stage's `work_queue`. For
//! a cell it moves a `tile` along with `cursor`s or in `patches`, and hands its work to the kernels: `points` does
//! that for instructions, `matmuls` for those, `strips` for loop nests, and `row_tasks` for the rest. A `reduction` has
//! its own loops.

mod call;
mod context;
mod cursor;
mod load;
mod matmuls;
mod patches;
mod points;
mod reduction;
mod row_tasks;
mod shared;
mod split_n;
mod strips;
mod tile;
mod work_queue;
mod worker;
mod worker_set;

pub use self::call::{Call, Outputs, Profile, Saved, StageProfile};
pub use self::load::{Executor, Loader};
