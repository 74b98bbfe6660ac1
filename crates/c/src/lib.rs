//! wavefold's C interface. `docs/c.md` is the manual, and `include/wavefold.h` is generated from these declarations.

// Every function asks the same of its pointers, which the header says once.
#![allow(clippy::missing_safety_doc)]

mod model;
mod pointers;
mod ports;
mod status;
mod stream;
mod tensors;

pub use model::*;
pub use ports::{Dimension, Port};
pub use status::{Status, wavefold_last_error};
pub use stream::*;
pub use tensors::*;
