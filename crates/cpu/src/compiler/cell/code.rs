//! What a cell is compiled to: tasks over slots.

use wavefold_ir::{Arena, DType, id};

use crate::compiler::address::{AddressMap, FixedAxes};
use crate::kernels::scalar::Operation;
use crate::kernels::{RowKernel, StridedCopy};
use crate::subnormals::Underflow;

id!(
    /// A place for a value.
    SlotId, "s"
);

/// A matmul with more rows in its matrix than this is summed in parts, which keeps it accurate.
pub(crate) const LONGEST_SUM: usize = 1024;

/// A compiled cell. Its columns, widths and distances are in words. Whatever a kernel of f32 vectors takes, but for the
/// left side of a matmul, has room for a whole number of vectors from the start of each row.
pub(crate) struct Code {
    /// One for each phase.
    pub routines: [Routine; 3],
    /// What is read ahead, to be copied together for all the steps of a block: from where, how far into scratch,
    /// and as which slot.
    pub collected: Vec<(AddressMap, usize, SlotId)>,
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
    /// The slot holds every step of the block, from this far into scratch.
    Block(usize),
}

/// How the tensors of a value lie.
pub(crate) struct SlotLayout {
    /// How far into scratch, unless they lie in a buffer.
    pub start: Option<usize>,
    /// The distances between points and between rows.
    pub point: isize,
    pub row: usize,
    pub rows: usize,
    pub width: usize,
    /// Whether all the points of a tile have the same tensor.
    pub is_shared: bool,
    /// Whether it holds only the current strip.
    pub is_local: bool,
}

/// Some columns of a slot.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub slot: SlotId,
    pub column: usize,
    pub width: usize,
}

pub(crate) enum Task {
    MatMuls(MatMuls),
    /// Instructions that run one after another on each strip of this many points.
    Fused {
        instructions: Vec<Instruction>,
        strip: usize,
    },
    /// A read whose rows are not one stride apart.
    Gather {
        map: AddressMap,
        out: Operand,
    },
    /// The same for a write.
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

/// Matmuls added to a value. One with several blocks or a long sum is alone, and has no addend.
pub(crate) struct MatMuls {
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
    Copy(Operand),
    Rearrange(Box<StridedCopy>, Operand),
    /// An operation that has no kernel.
    Other(Box<Operation>, Vec<Operand>),
}

/// A call of a row kernel, whose fields are as in [`RowWork`](crate::kernels::RowWork).
pub(crate) struct Kernel {
    pub run: RowKernel,
    /// Arguments that it does not take repeat the first.
    pub args: [Operand; 3],
    pub steps: [u8; 3],
    pub width: usize,
    pub dtype: DType,
    /// Whether it takes rows that lie end to end as one long row, which fills its vectors however narrow they are.
    pub joins_rows: bool,
}

impl Action {
    pub fn args(&self) -> &[Operand] {
        match self {
            Self::Kernel(kernel) => &kernel.args,
            Self::Copy(arg) | Self::Rearrange(_, arg) => std::slice::from_ref(arg),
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
            &Self::Lookup { index, out, .. } => vec![index, out],
            &(Self::Gather { out: only, .. }
            | Self::Position { out: only }
            | Self::Check { value: only, .. }
            | Self::Scatter { value: only, .. }) => {
                vec![only]
            }
        };
        operands.iter().map(|operand| operand.slot).collect()
    }
}
