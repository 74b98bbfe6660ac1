//! Sums over whole lists, such as the gradient of a weight over every row and step.

use std::fmt;

use super::checked_index;
use crate::{Extent, Scalar, Shape, Type};

/// A sum of floats over the inner levels of some lists, which all have the same levels.
///
/// Its arguments are the factors of its [`Summand`], and then any number of *guards*. Those are scalars, and a term
/// counts only where none of them is 0, whatever its factors hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ListReduction {
    /// What is summed.
    pub summand: Summand,
    /// How many outer levels are not summed over.
    pub kept: usize,
}

/// One term of a [`ListReduction`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Summand {
    /// The only factor.
    Plain,
    /// The first factor, transposed, times the second: a matrix of this shape, or its diagonal blocks.
    Outer(Shape),
    /// Lists of these lengths that hold the first factor where the other factors point in `I64`, and zeros elsewhere.
    Scatter(Vec<Extent>),
}

impl Summand {
    /// How many arguments come before the guards.
    pub fn factors(&self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Outer(_) => 2,
            Self::Scatter(extents) => 1 + extents.len(),
        }
    }

    /// The list levels of one term.
    pub fn lists(&self) -> &[Extent] {
        if let Self::Scatter(extents) = self { extents } else { &[] }
    }

    /// The shape of the tensors in one term, or the rule that these arguments break.
    pub fn shape(&self, args: &[&Shape]) -> Result<Shape, String> {
        let (shape, scalars) = match (self, args) {
            (Self::Outer(shape), [left, right, guards @ ..]) => {
                let fits = shape.as_matrix().is_some_and(|[blocks, k, n]| {
                    (left.rows(), left.width(), right.width()) == (right.rows(), blocks * k, blocks * n)
                });
                (fits.then_some(shape), guards)
            }
            (Self::Plain | Self::Scatter(_), [value, rest @ ..]) => (Some(*value), rest),
            _ => (None, args),
        };
        let are_scalars = args.len() >= self.factors() && scalars.iter().all(|shape| shape.elements() == 1);
        shape.filter(|_| are_scalars).cloned().ok_or_else(|| format!("{self:?} cannot take these arguments"))
    }

    /// The definition: adds one term to `sum`. `lengths` are those of [`lists`](Self::lists).
    pub(super) fn add(&self, sum: &mut [f64], args: &[&[Scalar]], lengths: &[usize]) {
        if args[self.factors()..].iter().any(|guard| guard[0].float() == 0.0) {
            return;
        }
        let add_to = |sum: &mut [f64], terms: &[Scalar], factor: f64| {
            sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term.float());
        };
        if let Self::Outer(shape) = self {
            let [blocks, k, n] = shape.as_matrix().expect("verified");
            for (left, right) in args[0].chunks(blocks * k).zip(args[1].chunks(blocks * n)) {
                for (i, row) in sum.chunks_mut(n).enumerate() {
                    add_to(row, &right[i / k * n..], left[i].float());
                }
            }
        } else if let Some(at) = (args[1..].iter().zip(lengths)).try_fold(0, |outer, (index, &length)| {
            Some(outer * length + checked_index(index[0].integer(), length)?)
        }) {
            add_to(&mut sum[at * args[0].len()..], args[0], 1.0);
        }
    }
}

impl ListReduction {
    /// The type of the result, or the rule that these arguments break.
    pub fn result_type(&self, args: &[&Type]) -> Result<Type, String> {
        let shape = self.summand.shape(&Vec::from_iter(args.iter().map(|arg| &arg.shape)))?;
        let levels = &args[0].lists;
        if levels.len() < self.kept || args.iter().any(|arg| arg.lists != *levels) {
            return Err("a list reduction needs lists with the same levels".into());
        }
        Ok(Type {
            lists: [&levels[..self.kept], self.summand.lists()].concat(),
            shape,
            dtype: args[0].dtype.computed_as(),
        })
    }

    /// The list levels of the result.
    pub fn levels(&self) -> usize {
        self.kept + self.summand.lists().len()
    }
}

impl fmt::Display for ListReduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.summand {
            Summand::Plain => "total",
            Summand::Outer(_) => "total of outer products",
            Summand::Scatter(_) => "scattered total",
        };
        write!(f, "{what} below level {} of", self.kept)
    }
}
