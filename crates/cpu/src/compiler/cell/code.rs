//! What a cell is compiled to: tasks over slots.

use wavefold_ir::{Arena, DType, id};

use super::strips::Strips;
use crate::compiler::address::{AddressMap, FixedAxes};
use crate::kernels::scalar::Operation;
use crate::kernels::{Format, MatMulKernel, RowKernel, StridedCopy, TapKernel};
use crate::subnormals::Underflow;

id!(
    /// A place for a value.
    SlotId, "s"
);

/// A compiled cell. Its columns, widths and distances are in words.
pub(crate) struct Code {
    /// One for each phase.
    pub routines: [Routine; 3],
    /// The axes along which the results of the first of them can differ.
    pub once_axes: Vec<usize>,
    /// What is read ahead, to be copied together for all the steps of a block: from where, and as which slot.
    pub collected: Vec<(AddressMap, SlotId)>,
    pub slots: Arena<SlotId, SlotLayout>,
    /// The words in each worker's scratch.
    pub scratch_length: usize,
    /// The mode that it runs in.
    pub underflow: Underflow,
}

#[derive(Default)]
pub(crate) struct Routine {
    /// The slots that move from step to step.
    pub bindings: Vec<(SlotId, Binding)>,
    pub tasks: Vec<Task>,
}

pub(crate) enum Binding {
    /// The slot lies in a buffer, at the points where the only_at hold.
    Memory(Box<AddressMap>, FixedAxes),
    /// It lies in a buffer for the tiles whose tensors are evenly spaced there. For others they are copied to scratch.
    Gathered(Box<AddressMap>),
    /// It holds the address of each point's row.
    Listed(Box<AddressMap>),
    /// The slot holds every step of the block.
    Block,
}

/// How the tensors of a value lie.
pub(crate) struct SlotLayout {
    /// How far into scratch, unless they lie in a buffer.
    pub start: Option<usize>,
    /// The distance between points there, and the words of a tensor without its padding.
    pub point: isize,
    pub words: usize,
    /// Whether all the points of a tile have the same tensor.
    pub is_shared: bool,
    /// Whether it holds only the current strip.
    pub is_local: bool,
    pub is_listed: bool,
}

/// Evenly spaced rows of a slot.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub slot: SlotId,
    pub column: usize,
    pub width: usize,
    pub rows: usize,
    /// The distance between rows.
    pub row: usize,
}

pub(crate) enum Task {
    MatMuls(MatMuls),
    /// Instructions that run one after another on each strip of this many points.
    Fused {
        instructions: Vec<Instruction>,
        strip: usize,
    },
    Taps(Taps),
    Strips(Strips),
    /// Combines the rows of a tile with the total of those before them.
    Fold {
        run: RowKernel,
        terms: Operand,
        initial: Box<AddressMap>,
        total: Box<AddressMap>,
    },
    /// A write whose tensors are not one stride apart.
    Scatter {
        value: Operand,
        map: AddressMap,
        only_at: FixedAxes,
    },
    Lookup {
        index: Operand,
        map: AddressMap,
        length: usize,
        fault: String,
        out: Operand,
    },
    /// Fails if any number is 0.
    Check {
        value: Operand,
        fault: String,
    },
    Position {
        out: Operand,
    },
}

/// A value combined with each of some others in turn, element by element. All are single rows.
pub(crate) struct Taps {
    pub run: TapKernel,
    pub first: Operand,
    /// Each with its weights, if the terms are products.
    pub terms: Vec<(Operand, Option<Operand>)>,
    pub out: Operand,
}

/// Sets the first numbers of a slot.
pub(crate) struct Fill {
    pub slot: SlotId,
    pub elements: usize,
    pub number: f32,
}

/// Matmuls added to a value. One with a long sum, or with blocks that end within a vector, is alone and has no addend.
pub(crate) struct MatMuls {
    pub run: MatMulKernel,
    /// That of all its matrices.
    pub format: Format,
    pub terms: Vec<Factors>,
    pub addend: Option<Operand>,
    pub blocks: usize,
    /// The columns of each block.
    pub n: usize,
    /// Whether some matrix differs between the points of a tile.
    pub has_own_matrices: bool,
    pub out: Operand,
}

pub(crate) struct Factors {
    pub left: Operand,
    pub right: Operand,
    pub k: usize,
    /// The columns of a panel, if the matrix is packed.
    pub panel: Option<usize>,
}

pub(crate) struct Instruction {
    pub action: Action,
    pub out: Operand,
}

/// A plain tag is quicker to test than one that is hidden in a field.
#[repr(u8)]
pub(crate) enum Action {
    Kernel(Kernel),
    Copy(Box<StridedCopy>, Operand),
    /// An operation that has no kernel.
    Other(Box<Operation>, Vec<Operand>),
}

/// A call of a row kernel, whose fields are as in [`RowWork`](crate::kernels::RowWork).
pub(crate) struct Kernel {
    pub run: RowKernel,
    /// Arguments that it does not take repeat the first.
    pub args: [Operand; 3],
    pub repeats: [bool; 3],
    pub width: usize,
    /// The same in whole vectors, if all its rows have room for that.
    pub rounded_width: usize,
    pub dtype: DType,
    /// If it is elementwise, and so can [join rows](crate::kernels::RowWork::join_rows), what that needs.
    pub words: Option<[u8; 4]>,
}

impl Action {
    pub fn args(&self) -> &[Operand] {
        match self {
            Self::Kernel(kernel) => &kernel.args,
            Self::Copy(_, arg) => std::slice::from_ref(arg),
            Self::Other(_, args) => args,
        }
    }
}

impl Task {
    /// The slots that it reads or writes.
    pub(super) fn slots(&self) -> Vec<SlotId> {
        let operands = match self {
            Self::MatMuls(MatMuls { terms, addend, out, .. }) => {
                terms.iter().flat_map(|term| [term.left, term.right]).chain(*addend).chain([*out]).collect()
            }
            Self::Fused { instructions, .. } => instructions
                .iter()
                .flat_map(|each| each.action.args().iter().copied().chain([each.out]))
                .collect(),
            Self::Taps(Taps { first, terms, out, .. }) => terms
                .iter()
                .flat_map(|&(rows, weights)| weights.into_iter().chain([rows]))
                .chain([*first, *out])
                .collect(),
            Self::Strips(strips) => {
                return strips.instructions.iter().flat_map(|each| each.slots()).collect();
            }
            &Self::Lookup { index, out, .. } => vec![index, out],
            &(Self::Fold { terms: only, .. }
            | Self::Position { out: only }
            | Self::Check { value: only, .. }
            | Self::Scatter { value: only, .. }) => {
                vec![only]
            }
        };
        operands.iter().map(|operand| operand.slot).collect()
    }

    /// Those that it writes.
    pub(super) fn results(&self) -> Vec<SlotId> {
        match self {
            Self::MatMuls(MatMuls { out, .. })
            | Self::Taps(Taps { out, .. })
            | Self::Lookup { out, .. }
            | Self::Position { out } => vec![out.slot],
            Self::Fused { instructions, .. } => instructions.iter().map(|each| each.out.slot).collect(),
            Self::Strips(strips) => strips.instructions.iter().map(|each| each.out.slot).collect(),
            Self::Fold { .. } | Self::Scatter { .. } | Self::Check { .. } => Vec::new(),
        }
    }
}
