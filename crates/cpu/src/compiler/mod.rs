//! Decides all that can be known before a call runs.
//!
//! Once for a schedule, `adapt` rewrites it for the CPU, and `packing` packs its matrices.
//! For the sizes of a call, `plan` runs the rest in this order:
//!
//! | Pass | Decides |
//! |---|---|
//! | `loops`, `folds` | which axes of a member are the rows of its tiles |
//! | `dependences` | which rows, tracks and blocks of steps may run apart |
//! | `partition` | tiles, blocks and threads |
//! | `storage`, `saved`, `buffer_reuse` | the layout of each buffer, and whose memory it lies in |
//! | `cell`, `reduction` | the code of each member, in which an `address` is a function of the point |

mod adapt;
pub(crate) mod address;
mod buffer_reuse;
pub(crate) mod cell;
mod dependences;
mod folds;
mod loops;
mod origins;
mod packing;
mod partition;
mod plan;
mod ranges;
pub(crate) mod reduction;
mod saved;
mod stage;
mod storage;

pub(crate) use self::adapt::{Adapted, Combining};
pub(crate) use self::buffer_reuse::Alias;
pub use self::origins::Origins;
pub(crate) use self::packing::{Formats, pack};
pub(crate) use self::partition::Partition;
pub use self::partition::Tuning;
pub(crate) use self::plan::{ChunkLoop, Plan, Purpose, Request, nests_of, plan};
pub(crate) use self::saved::SavedLayout;
pub use self::saved::saved_words;
pub(crate) use self::stage::{CompiledMember, CompiledStage, Guard, StageCode};
pub(crate) use self::storage::Pieces;
