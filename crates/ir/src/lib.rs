//! Internal to wavefold, with no stable interface: its intermediate representations, interpreter and scheduler.
//!
//! Nothing here knows a device.

mod affine;
mod dtype;
mod ids;
pub mod nests;
mod numbers;
mod op;
pub mod program;
mod scale;
pub mod schedule;
mod sizes;
mod types;

use std::fmt::Display;

pub use affine::{Affine, Var, dot, replacing};
pub use dtype::DType;
#[doc(hidden)]
pub use ids::entity_impl;
pub use ids::{Arena, Id};
pub use numbers::{Data, Number, Scalar};
pub use op::{
    Argument, Binary, Decay, Feedback, GradientRuleId, Layout, MatrixOperand, MatrixResult, MatrixStep, Op,
    Reduction, Unary, apply,
};
pub use sizes::{Formula, Formulas};
pub use types::{Extent, Precision, Shape, SizeId, Sizes, Type};

/// A level of the compiler that can check its own invariants.
pub trait Verify: Display + Sized {
    /// Says which invariant is broken, if one is.
    fn verify(&self) -> Result<(), String>;

    /// Returns `self`, which `pass` has just made.
    ///
    /// # Panics
    /// If an invariant is broken, which is a bug in that pass.
    fn verified_after(self, pass: &str) -> Self {
        if let Err(problem) = self.verify() {
            panic!("bug in wavefold's `{pass}` pass: {problem}\n{self}");
        }
        self
    }
}

/// Returns a formatted `Err(String)` unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}

/// The items as text, with a separator between them.
pub fn join(items: impl IntoIterator<Item: Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
