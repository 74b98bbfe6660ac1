//! Stacks of traced cells.
//!
//! The program takes the sequences, then each layer's carries, rows and weights in the order of its operations, and
//! last a seed if it draws random numbers. It returns each layer's carries, and then the top layer's sequences.

mod description;
mod first_form;
mod operations;
mod stack;
mod step;

use wavefold::Result;
use wavefold::internal::Interface;

pub use self::description::Description;
pub use self::first_form::FirstLayer;

pub fn interface(description: &Description) -> Result<Interface> {
    stack::interface(description, step::evaluate)
}

/// For a program that an earlier release has exported.
pub fn first_interface(layers: Vec<FirstLayer>) -> Result<Interface> {
    stack::interface(&first_form::migrated(layers), first_form::evaluate)
}
