//! The language: handles whose operations are recorded into a program. `docs/language.md` is its manual.

mod discrete;
mod dropout;
mod functions;
mod io;
mod list;
mod lookup;
mod loops;
mod ragged;
pub(crate) mod raw;
mod recorder;
mod shapes;
mod tensor;
mod value;
mod views;
mod windows;

pub use discrete::{BoolTensor, IntTensor};
pub(crate) use dropout::SEED_INPUT;
pub use dropout::Seed;
pub(crate) use io::trace;
pub use io::{Dim, Io};
pub use list::List;
pub use ragged::Ragged;
pub use recorder::Handle;
pub(crate) use recorder::{Recording, complain};
pub use tensor::Tensor;
pub use value::{Dense, Value};
