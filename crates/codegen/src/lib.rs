//! Internal to wavefold, with no stable interface: plans a schedule for a GPU and writes its CUDA.
//!
//! Nothing here needs a GPU. The modules are layers, and each imports only those before it:
//!
//! | Module | Holds |
//! |---|---|
//! | `hardware` | facts about the target GPU, and every fitted constant |
//! | `request`, `storage` | what is asked for, and the names of memory |
//! | `cuda` | the syntax of kernels, their printer and the prelude that all share |
//! | `plan` | a finished plan as plain data, and its expansion into commands |
//! | `context` | all that a generator may read |
//! | `emit` | all that a generator may write: the builders of plans and of kernels |
//! | `cell` | the evaluation of a cell's values, which the generators share |
//! | `mapped` | the same through index maps, element by element, with matmuls that load their operands in that way |
//! | `tile` | the tile IR: a cell in index notation, with the axes along which nothing mixes |
//! | `matrix` | the rewrite that gives each linear matrix state a scan of its own |
//! | `generator` | the interface between the generators and the planner |
//! | `generators` | one folder for each way to run a stage; none knows another |
//! | `planner` | the passes that choose among them |

mod cell;
mod context;
mod cuda;
mod emit;
mod generator;
mod generators;
mod hardware;
mod mapped;
mod matrix;
mod plan;
mod planner;
mod request;
mod storage;
mod tile;

pub use cell::faults::fault_of_flag;
pub use context::{Ranges, typical_sizes};
pub use cuda::{Blocks, Engine, Format, Kernel, KernelId, PRELUDE_START, Parameter, Role};
pub use hardware::{ResidentCosts, Target};
pub use matrix::{separate_matrix_states, with_alternatives};
pub use plan::{
    CellLayout, Command, Exchanged, Launch, Layout, LibraryMatmul, MatmulLayout, Plan, Rejection, Scope,
    ShortCalls, Work, phases, protocol,
};
pub use planner::{Ranked, least_saved, plan, rankings};
pub use request::{Request, Strategy};
pub use storage::{ScratchId, Storage};
