//! wavefold's language: handles whose operations are recorded into a program. `docs/language.md` is its manual.
//!
//! Users get its types from the crate `wavefold`, which also holds their arrays. The rest has no stable interface.

mod discrete;
mod dropout;
mod functions;
mod limits;
mod list;
mod lookup;
mod loops;
mod operations;
mod ragged;
pub mod raw;
mod recorder;
mod recording;
mod shapes;
mod tensor;
mod trace;
mod value;
mod views;
mod windows;

pub use discrete::{BoolTensor, IntTensor};
pub use dropout::{SEED_INPUT, Seed};
pub use limits::element_count;
pub use list::List;
pub use ragged::Ragged;
pub use recorder::{Handle, complain};
pub use recording::{Numbers, Recording, Source, TraceError};
pub use tensor::Tensor;
pub use trace::{Dim, Trace, trace};
pub use value::{Dense, Value};
