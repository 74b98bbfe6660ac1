//! Arrays by name.

use std::collections::BTreeMap;
use std::ops::Index;

use super::Array;
use crate::error::quoted;

/// What the names and shapes of saved weights do not show, such as a stack's direction.
pub(crate) type Metadata = BTreeMap<String, String>;

/// Arrays by name, in the order they were added.
///
/// A model's weights also carry what their names and shapes do not show, such as a stack's direction. A safetensors
/// file keeps that, and so does a clone; arrays that are collected anew do not.
#[derive(Clone, Debug, Default)]
pub struct Arrays {
    entries: Vec<(String, Array)>,
    pub(crate) metadata: Metadata,
}

impl Arrays {
    /// No arrays.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an array, or replaces and returns the one of that name.
    pub fn insert(&mut self, name: impl Into<String>, array: Array) -> Option<Array> {
        let name = name.into();
        match self.position(&name) {
            Some(position) => Some(std::mem::replace(&mut self.entries[position].1, array)),
            None => {
                self.entries.push((name, array));
                None
            }
        }
    }

    /// Takes out the array of this name.
    pub fn remove(&mut self, name: &str) -> Option<Array> {
        self.position(name).map(|position| self.entries.remove(position).1)
    }

    /// The array of this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.position(name).map(|position| &self.entries[position].1)
    }

    /// Each name with its array.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Array)> {
        self.entries.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// The number of arrays.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no arrays.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The largest [`Array::relative_error`] among the arrays; infinite if the names differ.
    pub fn relative_error(&self, reference: &Self) -> f64 {
        if self.len() != reference.len() {
            return f64::INFINITY;
        }
        let error = |(name, want)| self.get(name).map_or(f64::INFINITY, |got| got.relative_error(want));
        reference.iter().map(error).fold(0.0, f64::max)
    }

    pub(crate) fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.iter().map(|(name, array)| (name, array.shape()))
    }

    pub(crate) fn with_metadata(self, metadata: Metadata) -> Self {
        Self { metadata, ..self }
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.entries.iter().position(|(other, _)| other == name)
    }
}

/// Only the names and the arrays matter, in any order.
impl PartialEq for Arrays {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().all(|(name, array)| other.get(name) == Some(array))
    }
}

/// Panics if there is no such array; [`Arrays::get`] does not.
impl Index<&str> for Arrays {
    type Output = Array;

    #[track_caller]
    fn index(&self, name: &str) -> &Array {
        match self.get(name) {
            Some(array) => array,
            None => panic!("no array `{name}` among {}", quoted(self.iter().map(|(name, _)| name))),
        }
    }
}

impl<Name: Into<String>> FromIterator<(Name, Array)> for Arrays {
    fn from_iter<Entries: IntoIterator<Item = (Name, Array)>>(entries: Entries) -> Self {
        let mut arrays = Self::new();
        for (name, array) in entries {
            arrays.insert(name, array);
        }
        arrays
    }
}

impl<Name: Into<String>, const N: usize> From<[(Name, Array); N]> for Arrays {
    fn from(entries: [(Name, Array); N]) -> Self {
        entries.into_iter().collect()
    }
}
