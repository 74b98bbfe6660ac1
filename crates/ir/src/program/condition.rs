//! What a program needs of its run-time sizes taken together.

use crate::{Affine, Arena, SizeId, Sizes};

/// How one function of sizes must compare with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Relation {
    Equals,
    AtLeast,
}

/// A relation between two functions of sizes, checked before each call.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Condition {
    pub left: Affine,
    pub relation: Relation,
    pub right: Affine,
    /// The part of the user's model that needs it.
    pub subject: String,
}

impl Condition {
    /// Says what is wrong with these sizes, if anything is.
    pub fn check(&self, sizes: &Sizes, names: &Arena<SizeId, String>) -> Result<(), String> {
        let (left, right) = (self.left.at(&[], sizes), self.right.at(&[], sizes));
        let verb = match self.relation {
            Relation::Equals if left != right => "equal",
            Relation::AtLeast if left < right => "be at least",
            _ => return Ok(()),
        };
        let show = |side: &Affine, value: i64| match side.as_constant() {
            Some(_) => value.to_string(),
            None => format!("`{}` ({value} here)", side.show(names)),
        };
        Err(format!(
            "{} needs {} to {verb} {}",
            self.subject,
            show(&self.left, left),
            show(&self.right, right)
        ))
    }
}
