//! The kinds of number that a graph tells apart.

/// What is left of an element type, since the model holds every number as a float.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Float,
    Integer,
    Bool,
}
