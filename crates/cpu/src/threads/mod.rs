//! The threads that help the caller's: our own, or those of a host program's OpenMP.

mod helper;
mod openmp;
mod pool;

pub(crate) use self::helper::{HelperThread, wait_until};
pub use self::openmp::{OpenMp, Parallel};
pub(crate) use self::pool::Lease;
pub use self::pool::{Copiers, ThreadPool};
