//! A cell as instructions over tiles: when each value is computed, where it lies, and what is fused.

mod code;
mod emit;
mod flush;
mod fusion;
mod liveness;
mod phases;
mod scratch;
mod slots;

pub(crate) use self::code::{
    Action, Binding, Code, Factors, Instruction, Kernel, LONGEST_SUM, MatMuls, Operand, SlotId, SlotLayout,
    Task,
};
pub(crate) use self::phases::{Phase, phases};
use super::dependences::Loops;
use super::storage::Storage;

/// Compiles a member for tiles of `points` rows. It computes ahead for that many steps, if they are several.
pub(super) fn compile(loops: &Loops, storage: &Storage, points: usize, steps_ahead: usize) -> Code {
    let phases = phases(loops);
    let forms = fusion::fuse(loops, &phases, storage.vectors);
    // Only a matmul repays the copies.
    let looks_ahead = steps_ahead > 1 && loops.nest.matmuls().any(|(id, ..)| phases[id] == Phase::Ahead);
    let phases = phases.map(|&phase| if phase == Phase::Ahead && !looks_ahead { Phase::Step } else { phase });
    let draft = emit::emit(loops, storage, &phases, &forms, &flush::flushing(loops));
    scratch::allocate(draft, storage.vectors, points, steps_ahead)
}
