//! A cell as instructions over tiles: when each value is computed, where it lies, and what is fused.

mod code;
mod emit;
mod expression;
mod flush;
mod fusion;
mod layouts;
mod liveness;
mod nest;
mod phases;
mod scratch;
mod slots;
mod strips;

use std::collections::BTreeSet;

pub(crate) use self::code::{
    Action, Binding, Code, Factors, Instruction, Kernel, MatMuls, Operand, SlotId, SlotLayout, Taps, Task,
};
pub(crate) use self::phases::{Phase, phases};
pub(crate) use self::strips::{StridedOperand, Strips};
use super::loops::Loops;
use super::storage::Storage;

/// Compiles a member for tiles of `points` rows. It computes ahead for that many steps, if they are several.
pub(super) fn compile(loops: &Loops, storage: &Storage, points: usize, steps_ahead: usize) -> Code {
    let phases = phases(loops);
    let forms = fusion::fuse(loops, &phases, storage);
    // Only a matmul repays the copies. Loop nests would fuse differently with them, and so round differently.
    let looks_ahead = steps_ahead > 1
        && loops.nest.matmuls().any(|(id, ..)| phases[id] == Phase::Ahead)
        && loops.nest.cell.iter().all(|(id, node)| !slots::is_large(node) || phases[id] == Phase::Once);
    let phases = phases.map(|&phase| if phase == Phase::Ahead && !looks_ahead { Phase::Step } else { phase });
    let draft = emit::emit(loops, storage, &phases, &forms, &flush::flushing(loops));
    let once =
        phases.iter().filter(|(_, phase)| **phase == Phase::Once).flat_map(|(id, _)| &loops.varying[id]);
    let once_axes = BTreeSet::from_iter(once.copied()).into_iter().collect();
    Code { once_axes, ..scratch::allocate(draft, storage.vectors, points, steps_ahead) }
}
