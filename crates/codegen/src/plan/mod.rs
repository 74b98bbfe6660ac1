//! A finished plan as plain data: kernels, memory, and launches whose sizes are formulas of a call's sizes.

mod commands;
mod formula;
mod launches;
mod layout;
pub mod phases;
mod print;
pub mod protocol;
mod scratch;
mod stages;
mod summary;
mod verify;
mod whole;

pub use commands::{Command, Launch, LibraryMatmul};
pub(crate) use formula::{Formula, VariableId};
pub(crate) use launches::HostStatement;
pub use layout::{CellLayout, Exchanged, Layout, MatmulLayout, Scope};
pub(crate) use scratch::Scratch;
pub(crate) use stages::PlannedStage;
pub use stages::{Rejection, ShortCalls, Work};
pub(crate) use whole::BufferUse;
pub use whole::Plan;
