//! The ways in which a stepped kernel can multiply.

use std::fmt;

use super::tiling::Tiling;
use crate::cell::pre_tiled;

/// Of a block without warpgroups, which may have to pre-tile operands too.
pub(super) const THREADS: usize = pre_tiled::THREADS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    /// Each warp multiplies a small tile by weights that it loads itself.
    Warps,
    /// Warpgroups multiply large tiles, and both sides arrive by bulk copies.
    Warpgroups(Tiling),
    LibraryFused,
    LibraryUnfused,
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Warps => write!(f, "small tiles by single warps"),
            Self::Warpgroups(tiling) => write!(
                f,
                "tiles of {} rows and {} units by warpgroups, copied {} steps at a time",
                tiling.rows,
                tiling.units(),
                tiling.steps
            ),
            Self::LibraryFused | Self::LibraryUnfused => write!(f, "matmuls by cuBLAS"),
        }
    }
}
