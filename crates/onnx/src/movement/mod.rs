//! Moves a value's elements without computing on them: at import if they are known, and otherwise in the model.
//!
//! These are methods of the context, since they spend its budgets and declare its weights.

mod constants;
mod fit;
mod ranges;
mod regroup;

pub(crate) use ranges::Windows;
