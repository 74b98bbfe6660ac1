//! Lists that are other lists seen through an index map, and so cost no arithmetic and no copy.

use crate::{Affine, Extent, Shape, Type};

/// A rearrangement of lists that computes nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum View {
    /// `result[i0][i1]… = argument[index[0]][index[1]]…`, where the indices stay in range. Deeper levels stay.
    Reindex {
        /// The outer levels of the result.
        extents: Vec<Extent>,
        /// The index into each outer level of the argument, as a function of those.
        index: Vec<Affine>,
    },
    /// A list of the arguments.
    Stack,
    /// One list and then another, which together have this length.
    Join(Extent),
    /// The scalars 0, 1, 2 and so on; at least one.
    Positions(Extent),
}

impl View {
    /// The type of the result, or the rule that these arguments break.
    pub fn result_type(&self, args: &[&Type]) -> Result<Type, String> {
        match (self, args) {
            (Self::Reindex { extents, index }, [list]) if list.lists.len() >= index.len() => {
                Ok(Type { lists: [extents, &list.lists[index.len()..]].concat(), shape: list.shape.clone() })
            }
            (Self::Stack, [first, rest @ ..]) if rest.iter().all(|other| other == first) => {
                Ok(first.list(Extent::Fixed(args.len())))
            }
            (Self::Stack, _) => Err("a list needs at least one element, and all of one type".into()),
            (&Self::Join(reduction), [front, back]) => match (front.element(), back.element()) {
                (Some((_, a)), Some((_, b))) if a == b => Ok(a.list(reduction)),
                _ => Err("joined lists need elements of one type".into()),
            },
            (&Self::Positions(extent), []) => Ok(Type::tensor(Shape::default()).list(extent)),
            _ => Err(format!("{self:?} cannot take these arguments")),
        }
    }

    pub(super) fn extents_mut(&mut self) -> &mut [Extent] {
        match self {
            Self::Reindex { extents, .. } => extents,
            Self::Join(extent) | Self::Positions(extent) => std::slice::from_mut(extent),
            Self::Stack => &mut [],
        }
    }
}
