//! What ties a value to the user's source, for messages and for names in generated code.

use std::fmt::{self, Display, Formatter};
use std::panic::Location;
use std::sync::Arc;

/// What the user called a value and where they made it. It never affects meaning.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Label {
    /// The user's name for the value: arbitrary text.
    pub name: Option<String>,
    /// Where the user made it.
    pub location: Option<Place>,
}

/// Somewhere in the user's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// A line of Rust.
    Line(&'static Location<'static>),
    /// What another front end calls it, such as an ONNX node or a line of Python: arbitrary text.
    Named(Arc<str>),
}

impl Label {
    /// ` (at PLACE)`, to follow a mention of the value in a sentence. Empty if the place is unknown.
    pub fn at(&self) -> String {
        self.location.as_ref().map(|place| format!(" (at {place})")).unwrap_or_default()
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => line.fmt(f),
            Self::Named(name) => name.fmt(f),
        }
    }
}
