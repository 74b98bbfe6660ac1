//! Ready-made recurrent models, written in the same language as any other.
//!
//! ```
//! use wavefold::models::{Kind, Stack};
//!
//! let stack = Stack::new(Kind::Gru, 32, 3).input_width(10);
//! let model = stack.model(&stack.random_weights(1)?)?;
//! let outputs = model.interpret(&stack.random_inputs(4, 20, 2)?)?;
//! assert_eq!(outputs["output"].shape(), [20, 4, 32]);
//! # Ok::<(), wavefold::Error>(())
//! ```

mod cells;
mod direction;
mod kind;
mod layers;
mod parameters;
mod ports;
mod record;
mod stack;

pub use direction::Direction;
pub use kind::Kind;
pub use layers::Layers;
pub(crate) use ports::Layout;
pub(crate) use record::Record;
pub use stack::Stack;
