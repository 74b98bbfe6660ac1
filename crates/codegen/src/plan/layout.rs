//! How a stage is spread over the GPU, in terms that all generators share. Tests pick and check layouts by these.

use std::ops::Range;

use crate::cuda::{Engine, Format};

/// What an exchange has to cross.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The group is one block, or its blocks hold whole heads of a block-diagonal matmul.
    OneBlock,
    /// Stores into the other blocks' shared memory.
    Cluster,
    /// Tagged words, which the compute warps poll.
    ThroughL2,
    /// Plain tiles in L2, behind flags. All-gather warps fetch them by bulk copies.
    Copied,
}

/// The facts of one way to run a stage. Those that do not apply to it are `None` or false.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The name of the generator that runs it.
    pub generator: &'static str,
    /// Whether the stage is first replaced by several others. The other facts are those of their last recurrence.
    pub is_rewritten: bool,
    /// Whether a launch runs many steps of a recurrence, with its weights on chip throughout.
    pub is_resident: bool,
    /// What multiplies, unless a library does.
    pub engine: Option<Engine>,
    /// What blocks exchange values through within a launch.
    pub exchange: Option<Scope>,
    /// The rows of the batch that are multiplied together.
    pub tile_rows: Option<usize>,
    /// How many such tiles take turns in one block.
    pub subtiles: Option<usize>,
    /// The units, or columns of each gate, that one block computes.
    pub block_units: Option<usize>,
    /// The warps that divide the length of each sum.
    pub split_k: Option<usize>,
    /// Whether operands from memory are tiled ahead, and arrive by bulk copies.
    pub has_pre_tiled_operands: bool,
    /// Whether operands that have no bound get a scale for each row at each step.
    pub rescales: bool,
    /// Whether blocks exchange the partial sums of some matmuls, rather than their operands.
    pub scatters: bool,
    /// The heads that run apart from each other, as the rows of the batch do.
    pub heads: Option<usize>,
    /// Whether it loads through index maps, rather than storing transposes, joins and windows.
    pub follows_index_maps: bool,
    /// Whether it skips the steps beyond a tile's longest row.
    pub skips_idle_steps: bool,
}

/// The generators that a plan's reasons refer to.
impl Layout {
    pub(crate) const RESIDENT: &str = "resident";
    pub(crate) const STEPPED: &str = "stepped";
    pub(crate) const TILE: &str = "tile";
}

/// What some consecutive layers of a resident kernel multiply and exchange.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct CellLayout {
    pub layers: Range<usize>,
    pub matmuls: Vec<MatmulLayout>,
    pub exchanged: Vec<Exchanged>,
}

/// The matmul of one operand by weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatmulLayout {
    /// The operand's name.
    pub operand: String,
    /// Whether that comes from memory or the layer below, rather than from the layer itself.
    pub is_input: bool,
    /// The columns of weights that each unit has.
    pub gates: usize,
    /// What it is held as.
    pub format: Format,
}

/// A value that all blocks of a group contribute to and need.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exchanged {
    /// The value's name.
    pub name: String,
    /// Whether it crosses L2 with a mark in a spare bit, rather than beside a tag.
    pub is_marked: bool,
}
