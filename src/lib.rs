//! A tensor DSL and compiler for fused recurrent networks.
//!
//! [`Model::trace`] records a model written with [`Tensor`] and [`List`]; [`Model::open`] and [`models`] give
//! ready-made ones. [`Model::load`] puts one on a [`Device`], and the [`Runner`] that it returns computes
//! [`Arrays`] from [`Arrays`]. [`Model::interpret`] defines what the results should be. A [`Trainer`] trains one.

mod array;
mod convert;
mod draw;
mod error;
mod files;
mod foreign;
mod gradient;
mod import;
mod inspect;
#[doc(hidden)]
pub mod internal;
mod model;
pub mod models;
mod options;
mod peer;
mod pipeline;
mod ports;
mod precision;
mod report;
mod run;
mod train;

pub use array::{Array, Arrays};
pub use convert::Element;
pub use draw::PictureFormat;
pub use error::{Error, Result};
pub use files::{read_array, read_arrays, write_arrays};
pub use gradient::Gradient;
pub use import::{Import, Nonlinearity};
pub use inspect::{Scenario, Stage};
pub use model::{Io, Model};
pub use options::{Options, Strategy};
pub use ports::Port;
pub use precision::Precision;
pub use run::{
    Device, DeviceArray, DeviceArrays, KernelProfile, KernelResources, Profile, Role, Runner, SharedRunner,
    Stream, Tuning, TuningProgress, TuningTrial,
};
pub use train::{Optimizer, Trainer, TrainingProgress};
#[doc(inline)]
pub use wavefold_dsl::{
    Axes, Axis, BoolTensor, Dense, Dim, IntTensor, Keep, List, Ragged, Seed, Tensor, Triangle, Value, Window,
    dims, record,
};
#[doc(inline)]
pub use wavefold_ir::DType;

// Programs may rely on these, so no field may take them away.
const _: () = {
    const fn is_sent<T: Send>() {}
    const fn is_shared<T: Send + Sync>() {}
    is_sent::<(Runner, Stream, Trainer)>();
    is_shared::<(Model, Device, Arrays, DeviceArrays, SharedRunner, Error)>();
};

#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial.md")]
struct Tutorial;

#[cfg(doctest)]
#[doc = include_str!("../docs/language.md")]
struct LanguageManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/operations.md")]
struct OperationsManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/running.md")]
struct RunningManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/inspecting.md")]
struct InspectingManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/training.md")]
struct TrainingManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/importing.md")]
struct ImportingManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/cpu.md")]
struct CpuManual;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
