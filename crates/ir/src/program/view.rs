//! Lists that are other lists seen through an index map, and so cost no arithmetic and no copy.

use crate::{Affine, DType, Extent, Shape, Type};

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
    /// The scalars 0, 1, 2 and so on, in `I64`; at least one.
    Positions(Extent),
}

impl View {
    /// The type of the result, or the rule that these arguments break.
    pub fn result_type(&self, args: &[&Type]) -> Result<Type, String> {
        match (self, args) {
            (Self::Reindex { extents, index }, [list]) if list.lists.len() >= index.len() => {
                Ok(list.with_lists([extents, &list.lists[index.len()..]].concat()))
            }
            (Self::Stack, [first, rest @ ..])
                if rest.iter().all(|other| other.computed_as() == first.computed_as()) =>
            {
                Ok(Type { dtype: promoted(args), ..first.list(Extent::Fixed(args.len())) })
            }
            (Self::Stack, _) => Err("a list needs at least one element, and all of one type".into()),
            (&Self::Join(length), [front, back]) => match (front.element(), back.element()) {
                (Some((_, a)), Some((_, b))) if a.computed_as() == b.computed_as() => {
                    Ok(Type { dtype: promoted(args), ..a.list(length) })
                }
                _ => Err("joined lists need elements of one type".into()),
            },
            (&Self::Positions(extent), []) => Ok(Type::tensor(Shape::default(), DType::I64).list(extent)),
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

fn promoted(types: &[&Type]) -> DType {
    types.iter().map(|ty| ty.dtype).fold(types[0].dtype, DType::promoted)
}
