//! Typed indices and the arenas they point into.

use std::ops::{Deref, DerefMut};

pub use cranelift_entity::{EntityRef as Id, entity_impl};
use cranelift_entity::{Keys, PrimaryMap};

/// Declares a `u32` id type that prints with a prefix.
#[macro_export]
macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(u32);
        $crate::entity_impl!($name, $prefix);
    };
}

/// A growing list indexed by one id type: a [`PrimaryMap`] that can also be mapped.
#[derive(Clone, Debug, PartialEq)]
pub struct Arena<I: Id, T>(PrimaryMap<I, T>);

impl<I: Id, T> Arena<I, T> {
    /// Adds an item and returns its id. Through `DerefMut`, the item could not be computed from the arena.
    pub fn push(&mut self, item: T) -> I {
        self.0.push(item)
    }

    /// Every id, in order.
    pub fn ids(&self) -> Keys<I> {
        self.0.keys()
    }

    /// An arena with the same ids and other items.
    pub fn map<U>(&self, item: impl FnMut(&T) -> U) -> Arena<I, U> {
        self.0.values().map(item).collect()
    }
}

impl<I: Id, T> Default for Arena<I, T> {
    fn default() -> Self {
        Self(PrimaryMap::new())
    }
}

impl<I: Id, T> FromIterator<T> for Arena<I, T> {
    fn from_iter<Items: IntoIterator<Item = T>>(items: Items) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<I: Id, T> Deref for Arena<I, T> {
    type Target = PrimaryMap<I, T>;
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<I: Id, T> DerefMut for Arena<I, T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
