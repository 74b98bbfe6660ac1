//! Kernels as small trees that call the prelude, and the one printer of CUDA.

mod alike;
mod dtypes;
mod expr;
mod formats;
mod kernel;
mod names;
mod prelude;
mod print;
mod prune;
mod source;
mod warpgroups;
mod wrap;

pub(crate) use alike::first_alike;
pub(crate) use dtypes::{const_pointer, function, held_type, literal, number_type, pointer};
pub(crate) use expr::{Expr, exprs, wf};
pub use formats::{Engine, Format};
pub(crate) use kernel::Statement;
pub use kernel::{Blocks, Kernel, KernelId, Parameter, Role};
pub(crate) use names::{Names, identifier};
pub(crate) use prelude::Prelude;
pub(crate) use prune::remove_unused_constants;
pub use source::PRELUDE_START;
pub(crate) use source::source;
pub(crate) use warpgroups::Instruction;
