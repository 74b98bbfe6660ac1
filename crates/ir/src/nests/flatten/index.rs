//! Lists as index maps. A list's source has one extra axis for each of its list levels.

use crate::Affine;
use crate::nests::Source;

/// In the source of a list, axis `LEVEL + i` stands for the index into its `i`th list level.
pub(super) const LEVEL: usize = 1 << 16;

/// The element of a list at `index`.
pub(super) fn element(list: &Source, index: &Affine) -> Source {
    list.substitute(&|axis| match axis {
        LEVEL => index.clone(),
        _ => Affine::axis(if axis > LEVEL { axis - 1 } else { axis }),
    })
}

/// The list of `element` along a loop's axis; without an axis, of copies of it.
pub(super) fn collect(element: &Source, along: Option<usize>) -> Source {
    element.substitute(&|axis| match axis {
        LEVEL.. => Affine::axis(axis + 1),
        _ => Affine::axis(if Some(axis) == along { LEVEL } else { axis }),
    })
}
