//! Adds one stage's work to a plan. A generator cannot see what others have added.

use std::collections::HashMap;

use wavefold_ir::Arena;
use wavefold_ir::nests::{BufferId, NestId, NodeId};

use crate::context::Context;
use crate::cuda::{Instruction, Kernel, KernelId, Prelude};
use crate::plan::phases::Phases;
use crate::plan::protocol::Protocol;
use crate::plan::{CellLayout, Formula, HostStatement, Launch, LibraryMatmul, Scratch, VariableId, Work};
use crate::storage::ScratchId;

/// What all stages of a plan add to.
#[derive(Default)]
pub(crate) struct Emitted {
    pub kernels: Arena<KernelId, Kernel>,
    pub scratch: Arena<ScratchId, Scratch>,
    /// By the read of their carry.
    pub checkpoints: HashMap<(NestId, NodeId), ScratchId>,
    /// By the buffer that they take the place of, and their names.
    pub substitutes: HashMap<(BufferId, String), ScratchId>,
    pub packing: Vec<Launch>,
    pub prelude: Prelude,
    pub variables: Arena<VariableId, ()>,
}

pub(crate) struct PlanBuilder<'a> {
    pub context: &'a Context,
    pub(super) emitted: &'a mut Emitted,
    loops: &'a [Formula],
    work: Work,
}

impl<'a> PlanBuilder<'a> {
    /// For a stage inside loops with these indices.
    pub fn new(context: &'a Context, emitted: &'a mut Emitted, loops: &'a [Formula]) -> Self {
        Self { context, emitted, loops, work: Work::default() }
    }

    pub fn finish(self) -> Work {
        self.work
    }

    pub fn scratch(&mut self, scratch: Scratch) -> ScratchId {
        self.emitted.scratch.push(scratch)
    }

    /// The memory in which one stage leaves some values of a carry for another. The first to ask says how large it is.
    pub fn checkpoints(&mut self, nest: NestId, read: NodeId, scratch: Scratch) -> ScratchId {
        let Emitted { checkpoints, scratch: all, .. } = &mut *self.emitted;
        *checkpoints.entry((nest, read)).or_insert_with(|| all.push(scratch))
    }

    /// Memory in which one stage leaves another what a buffer would have told it. The first to ask says how large it is.
    pub fn in_place_of(&mut self, buffer: BufferId, scratch: Scratch) -> ScratchId {
        let Emitted { substitutes, scratch: all, .. } = &mut *self.emitted;
        *substitutes.entry((buffer, scratch.name.clone())).or_insert_with(|| all.push(scratch))
    }

    /// Has the prelude define a matrix instruction of warpgroups.
    pub fn use_instruction(&mut self, instruction: Instruction) {
        self.emitted.prelude.instructions.insert(instruction);
    }
}

/// Launches, in the order in which they are queued.
impl PlanBuilder<'_> {
    /// The indices of the schedule's loops around the stage, outermost first.
    pub fn loop_indices(&self) -> Vec<Formula> {
        self.loops.to_vec()
    }

    /// `integers` are those that the kernel declared, in that order. With no blocks, nothing is launched.
    pub fn launch(&mut self, kernel: KernelId, blocks: impl Into<Formula>, integers: Vec<Formula>) {
        self.work.launches.push(HostStatement::Launch { kernel, blocks: blocks.into(), integers });
    }

    /// A launch that runs whenever the weights have changed, rather than in each call.
    pub fn launch_for_weights(&mut self, kernel: KernelId, blocks: usize) {
        self.emitted.packing.push(Launch { kernel, blocks, integers: Vec::new() });
    }

    /// A matmul by cuBLAS, for the batches `[first, end]` if there are any.
    pub fn call_library(&mut self, template: LibraryMatmul, rows: Formula, batches: [Formula; 2]) {
        self.work.launches.push(HostStatement::Matmul { template, rows, batches });
    }

    /// A variable for a value that is used several times.
    pub fn define(&mut self, value: Formula) -> Formula {
        let variable = self.emitted.variables.push(());
        self.work.launches.push(HostStatement::Let { variable, value });
        Formula::Variable(variable)
    }

    pub fn either(
        &mut self,
        condition: Formula,
        then: impl FnOnce(&mut Self),
        otherwise: impl FnOnce(&mut Self),
    ) {
        let (then, otherwise) = (self.nested(then), self.nested(otherwise));
        self.work.launches.push(HostStatement::If { condition, then, otherwise });
    }

    /// A loop over `[from, to, by]`.
    pub fn for_each(&mut self, range: [Formula; 3], write: impl FnOnce(&mut Self, Formula)) {
        let variable = self.emitted.variables.push(());
        let body = self.nested(|plan| write(plan, Formula::Variable(variable)));
        self.work.launches.push(HostStatement::For { variable, range, body });
    }

    /// The same launches several times over, which must count their progress on the device. Repeats do not nest.
    pub fn repeat(&mut self, times: Formula, write: impl FnOnce(&mut Self)) {
        let body = self.nested(write);
        self.work.launches.push(HostStatement::Repeat { times, body });
    }

    fn nested(&mut self, write: impl FnOnce(&mut Self)) -> Vec<HostStatement> {
        let outer = std::mem::take(&mut self.work.launches);
        write(self);
        std::mem::replace(&mut self.work.launches, outer)
    }
}

/// What the plan says about the stage.
impl PlanBuilder<'_> {
    /// Adds a line to the report.
    pub fn note(&mut self, line: impl Into<String>) {
        self.work.notes.push(line.into());
    }

    /// Adds a line that `write` makes of one of the stage's kernels.
    pub fn note_kernel(&mut self, kernel: KernelId, write: impl FnOnce(&Kernel) -> String) {
        self.note(write(&self.emitted.kernels[kernel]));
    }

    /// Adds a kernel's name and purpose, under the heading before it.
    pub fn list_kernel(&mut self, kernel: KernelId) {
        self.note_kernel(kernel, |kernel| format!("  {}", kernel.summary()));
    }

    pub fn record_cell(&mut self, cell: CellLayout) {
        self.work.cells.push(cell);
    }

    pub fn record_protocol(&mut self, protocol: Protocol) {
        self.work.protocol = Some(protocol);
    }

    pub fn record_phases(&mut self, phases: Phases) {
        self.work.phases = Some(phases);
    }
}
