//! Thin wrappers over the CUDA driver, NVRTC and cuBLAS, each loaded when first used.

mod blas;
mod cache;
mod context;
mod driver;
mod gpu;
mod graph;
mod launch;
pub(crate) mod libraries;
mod mapped;
mod memory;
mod module;
mod nvrtc;
mod nvrtc_fitness;
mod nvtx;
mod record;
mod search_path;
mod staging;
mod survey;
mod timing;

pub use blas::{Blas, Matrix, Operands, Product};
pub use cache::compile_cached;
pub(crate) use driver::Raw;
pub use gpu::{Gpu, Properties};
pub use graph::Graph;
pub use launch::LaunchShape;
pub use mapped::HostFlag;
pub use memory::Memory;
pub use module::{Function, Module, Resources};
pub use nvrtc::{Compiled, check_compiles_for, compile, spilled_bytes};
pub use nvtx::{Nvtx, OpenRange};
pub use record::Record;
pub use search_path::prefer_packages;
pub use staging::Staging;
pub use survey::Survey;
pub use timing::Event;
