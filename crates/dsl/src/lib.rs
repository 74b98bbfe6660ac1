//! wavefold's language: handles whose operations are recorded into a program. `docs/language.md` is its manual.
//!
//! Users get its types from the crate `wavefold`, which also holds their arrays. The rest has no stable interface.

mod axes;
mod composite;
mod constants;
mod convolution;
mod discrete;
mod dropout;
mod einsum;
mod factorisations;
mod functions;
mod gradient;
mod indexing;
mod integers;
mod joins;
mod limits;
mod linalg;
mod list;
mod lookup;
mod loops;
mod math;
mod operations;
mod ragged;
mod random;
pub mod raw;
mod recorder;
mod recording;
mod reductions;
mod shapes;
mod sorting;
mod tensor;
mod trace;
mod typed;
mod until;
mod value;
mod views;
mod windows;

pub use axes::{Axes, Axis, Keep};
pub use convolution::Window;
pub use discrete::{BoolTensor, IntTensor};
pub use dropout::{SEED_INPUT, Seed};
pub use factorisations::Triangle;
pub use limits::element_count;
pub use list::List;
pub use ragged::Ragged;
pub use recorder::{Handle, complain};
pub use recording::{Numbers, Recording, Source, TraceError};
pub use tensor::Tensor;
pub use trace::{Dim, Trace, trace};
pub use value::{Dense, Value};
