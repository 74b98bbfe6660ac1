//! Internal to wavefold, with no stable interface: the back end for CPUs.
//!
//! Each module uses only those above it:
//!
//! | Module | Job |
//! |---|---|
//! | `error`, `memory`, `subnormals` | errors, aligned and shared memory, the processor's floating-point mode |
//! | `threads` | the threads that help the caller's |
//! | `kernels` | the inner loops, once for each set of vector instructions |
//! | `compiler` | decides all that the sizes of a call settle, and returns it as a plan |
//! | `executor` | holds weights, memory and threads, and follows a plan |
//!
//! The work of a schedule's stage is divided like this:
//!
//! | Word | Meaning |
//! |---|---|
//! | track | one member of the stage with one set of matrices, such as a layer |
//! | block | some consecutive steps, which a track takes before the next track does |
//! | slice | some rows of the batch, which read no others |
//! | shard | a slice of a group of tracks, which needs nothing of other shards |
//! | tile | the rows of a slice that one track computes together, each of which is a *point* |
//! | strip | the points of a tile, or the rows of a large tensor, that go through a run of instructions together |
//! | panel | some columns of a matrix, stored row after row |
//! | chunk | one iteration of a checkpointed loop over time |

mod compiler;
mod error;
mod executor;
mod kernels;
mod memory;
mod subnormals;
mod threads;

pub use self::compiler::{Origins, Tuning, saved_words};
pub use self::error::{Error, Result};
pub use self::executor::{Call, Executor, Loader, Outputs, Profile, Saved, StageProfile};
pub use self::kernels::Vectors;
pub use self::memory::{prefer_huge_pages, zeros};
pub use self::threads::{Copiers, OpenMp, Parallel, ThreadPool};
