//! A cell as instructions over tiles: when each value is computed, where it lies, and what is fused.

mod emit;
mod flush;
mod fusion;
mod phases;
mod scratch;

use wavefold_ir::{Arena, Op, id};

use super::denormals::Underflow;
use super::kernels::RowKernel;
use super::memory::{Aligned, View};
use super::order::Loops;
use super::route::{Motion, Route};
use super::storage::Storage;
use crate::Result;

pub(super) use self::phases::{Phase, phases};

id!(
    /// A place for a value.
    SlotId, "s"
);

/// A product with more rows in its matrix than this is summed in parts, which keeps it accurate.
pub(super) const LONGEST_SUM: usize = 1024;

/// Compiles a member for tiles of `points` rows. It computes ahead for that many steps, if they are several.
pub(super) fn compile(loops: &Loops, storage: &Storage, points: usize, steps_ahead: usize) -> Result<Code> {
    let phases = phases(loops);
    let forms = fusion::fuse(loops, &phases, storage.vectors);
    // Only a product repays the copies.
    let looks_ahead = steps_ahead > 1 && loops.nest.products().any(|(id, ..)| phases[id] == Phase::Ahead);
    let phases = phases.map(|&phase| if phase == Phase::Ahead && !looks_ahead { Phase::Step } else { phase });
    let draft = emit::emit(loops, storage, &phases, &forms, &flush::flushing(loops));
    scratch::allocate(draft, storage.vectors, points, steps_ahead)
}

/// A compiled cell with its scratch. Whatever a kernel takes, but for the left side of a product, has room for a whole
/// number of vectors in each row.
pub(super) struct Code {
    /// One for each phase.
    pub routines: [Routine; 3],
    /// What is read ahead, to be copied together for all the steps of a block: from where, how far into scratch,
    /// and as which slot.
    pub collected: Vec<(Route, usize, SlotId)>,
    pub slots: Arena<SlotId, Slot>,
    pub scratch: Aligned,
    /// The mode that it runs in.
    pub underflow: Underflow,
}

#[derive(Default)]
pub(super) struct Routine {
    /// The slots that move from step to step.
    pub bindings: Vec<(SlotId, Binding)>,
    pub tasks: Vec<Task>,
}

/// Axes held at one value each.
pub(super) type Pins = Vec<(usize, i64)>;

pub(super) enum Binding {
    /// The slot lies in a buffer, at the points where the pins hold.
    Memory(Box<Route>, Pins),
    /// The slot holds every step of the block, from this far into scratch.
    Block(usize),
}

/// Where a value lies at the current step.
pub(super) struct Slot {
    pub view: View,
    pub motion: Motion,
    /// Whether all the points of a tile have the same tensor.
    pub is_shared: bool,
    /// Whether it holds only the current strip.
    pub is_local: bool,
    /// Whether nothing is stored at this step.
    pub is_idle: bool,
}

// SAFETY: it holds only addresses, of scratch that moves with it or of a buffer of the current call.
unsafe impl Send for Slot {}

/// Some columns of a slot.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub slot: SlotId,
    pub column: usize,
    pub width: usize,
}

pub(super) enum Task {
    Sum(Sum),
    /// Instructions that run one after another on each strip of this many points.
    Fused {
        instructions: Vec<Instruction>,
        strip: usize,
    },
    /// A read whose rows are not one stride apart.
    Gather {
        route: Route,
        out: Operand,
    },
    /// The same for a write.
    Scatter {
        value: Operand,
        route: Route,
        only_at: Pins,
    },
    Lookup {
        index: Operand,
        route: Route,
        length: usize,
        fault: String,
        out: Operand,
    },
    Position {
        out: Operand,
    },
}

/// Products added to a value. One with several blocks or a long sum is alone, and has no addend.
pub(super) struct Sum {
    pub terms: Vec<Factors>,
    pub addend: Option<Operand>,
    pub blocks: usize,
    /// The columns of each block.
    pub n: usize,
    pub out: Operand,
}

pub(super) struct Factors {
    pub left: Operand,
    pub right: Operand,
    pub k: usize,
    /// The columns of a panel, if the matrix is packed.
    pub panel: Option<usize>,
}

pub(super) struct Instruction {
    pub action: Action,
    pub out: Operand,
}

pub(super) enum Action {
    /// Arguments that it does not take repeat the first.
    Kernel {
        run: RowKernel,
        args: [Operand; 3],
        steps: [u8; 3],
        width: usize,
    },
    Copy(Operand),
    /// An operation that has no kernel.
    Other(Op, Vec<Operand>),
}

impl Action {
    pub fn args(&self) -> &[Operand] {
        match self {
            Self::Kernel { args, .. } => args,
            Self::Copy(arg) => std::slice::from_ref(arg),
            Self::Other(_, args) => args,
        }
    }
}

impl Task {
    /// The slots that it reads or writes.
    fn slots(&self) -> Vec<SlotId> {
        let operands = match self {
            Self::Sum(Sum { terms, addend, out, .. }) => {
                terms.iter().flat_map(|term| [term.left, term.right]).chain(*addend).chain([*out]).collect()
            }
            Self::Fused { instructions, .. } => instructions
                .iter()
                .flat_map(|each| each.action.args().iter().copied().chain([each.out]))
                .collect(),
            &Self::Lookup { index, out, .. } => vec![index, out],
            &(Self::Gather { out: only, .. }
            | Self::Position { out: only }
            | Self::Scatter { value: only, .. }) => {
                vec![only]
            }
        };
        operands.iter().map(|operand| operand.slot).collect()
    }
}
