//! Internal to wavefold, with no stable interface: its devices, kernel cache and executors.

pub mod cuda;
pub mod cudnn;
mod error;
pub mod foreign;
pub mod gpu;

pub use error::{Error, Result};
