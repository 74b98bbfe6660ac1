//! The plan itself, and what executors ask of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wavefold_ir::nests::{BufferId, BufferKind};
use wavefold_ir::schedule::Schedule;
use wavefold_ir::{Arena, Sizes, join};

use super::commands::{Command, Launch};
use super::formula::Bindings;
use super::protocol::Protocol;
use super::scratch::Scratch;
use super::stages::{self, PlannedStage, Work};
use crate::cuda::{self, Kernel, KernelId, Prelude, Role, identifier};
use crate::request::Request;
use crate::storage::{ScratchId, Storage};

/// Everything needed to run a schedule on one kind of GPU, at any sizes.
#[derive(Clone, Debug)]
pub struct Plan {
    /// As the planner has rewritten it.
    pub(crate) schedule: Arc<Schedule>,
    /// What it was made for.
    pub request: Request,
    /// The sizes that it was tuned for.
    pub sizes: Sizes,
    /// Its kernels.
    pub kernels: Arena<KernelId, Kernel>,
    pub(crate) prelude: Prelude,
    pub(crate) buffers: Arena<BufferId, BufferUse>,
    pub(crate) scratch: Arena<ScratchId, Scratch>,
    /// The work on weights, and the launches that pack them afterwards.
    pub(crate) prepare: Vec<PlannedStage>,
    pub(crate) packing: Vec<Launch>,
    pub(crate) run: Vec<PlannedStage>,
}

/// How a plan stores one of its schedule's buffers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BufferUse {
    pub element_bytes: usize,
    pub holds_weights: bool,
}

pub(super) fn expanded(stages: &[PlannedStage], sizes: &Sizes) -> Vec<Command> {
    let mut commands = Vec::new();
    stages::expand(stages, &mut Bindings::new(sizes), &mut commands);
    commands
}

/// Launches.
impl Plan {
    /// One CUDA C++ file with every kernel, those that do most of a call's work first. It includes only itself.
    pub fn cuda(&self) -> String {
        let work = stages::work(&self.run);
        let launched = work.iter().flat_map(|work| work.kernels().into_iter().map(move |id| (id, work)));
        let stages = BTreeMap::from_iter(launched);
        let mut kernels = Vec::from_iter(self.kernels.iter());
        kernels.sort_by_cached_key(|&(id, kernel)| {
            (stages.get(&id).map_or(2, |work| u8::from(!work.is_recurrent)), kernel.role == Role::Gather)
        });
        cuda::source(
            &self.request,
            &self.prelude,
            &Vec::from_iter(kernels.into_iter().map(|(_, kernel)| kernel)),
        )
    }

    /// A file of the same kind with one kernel, so that all can be compiled side by side.
    pub fn cuda_of(&self, kernel: KernelId) -> String {
        cuda::source(&self.request, &self.prelude, &[&self.kernels[kernel]])
    }

    /// For each kernel, the first that differs from it only in names. Compiling that one serves both.
    pub fn first_alike(&self) -> Arena<KernelId, KernelId> {
        cuda::first_alike(&self.prelude, &self.kernels)
    }

    /// What computes and packs the weights, before the first call and again whenever they change.
    pub fn preparation(&self, sizes: &Sizes) -> Vec<Command> {
        let packing = self.packing.iter().cloned().map(Command::Launch);
        expanded(&self.prepare, sizes).into_iter().chain(packing).collect()
    }

    /// As much of that as some commands need.
    pub fn preparation_for(&self, commands: &[Command], sizes: &Sizes) -> Vec<Command> {
        let is_given = |storage: &Storage| match *storage {
            Storage::Buffer(id) => matches!(self.schedule.nests.buffers[id].kind, BufferKind::Weights(_)),
            Storage::Scratch(_) => false,
        };
        let (mut needed, mut kept) = (self.addressed_by(commands), Vec::new());
        for command in self.preparation(sizes).into_iter().rev() {
            let addressed = self.addressed_by(std::slice::from_ref(&command));
            if addressed.iter().any(|storage| needed.contains(storage) && !is_given(storage)) {
                needed.extend(addressed);
                kept.push(command);
            }
        }
        kept.reverse();
        kept
    }

    /// The work of a call's forward pass and that of its backward pass, if they can run apart.
    pub fn passes(&self, sizes: &Sizes) -> Option<[Vec<Command>; 2]> {
        let (forward, backward) = self.run.split_at(self.schedule.forward_stages()?);
        Some([forward, backward].map(|stages| expanded(stages, sizes)))
    }

    /// The memory in which the first of those passes leaves something for the second.
    pub fn saved(&self, passes: &[Vec<Command>; 2]) -> BTreeSet<Storage> {
        let is_input = |id: BufferId| matches!(self.schedule.nests.buffers[id].kind, BufferKind::Input(_));
        let mut shared = &self.addressed_by(&passes[0]) & &self.addressed_by(&passes[1]);
        shared.retain(|&it| !self.holds_weights(it) && !matches!(it, Storage::Buffer(id) if is_input(id)));
        shared
    }

    /// The work of one call, whose sizes are all at least 1.
    pub fn commands(&self, sizes: &Sizes) -> Vec<Command> {
        expanded(&self.run, sizes)
    }

    /// The nests of each stage of a call, as the schedule heads them, and the kernels that run them.
    pub fn stage_kernels(&self) -> Vec<(String, BTreeSet<KernelId>)> {
        fn kernels(command: &Command) -> Vec<KernelId> {
            match command {
                Command::Launch(launch) => vec![launch.kernel],
                Command::Matmul(_) => Vec::new(),
                Command::Repeat { body, .. } => body.iter().flat_map(kernels).collect(),
            }
        }
        let stages = self.schedule.run.iter().zip(self.run.chunks(1)).map(|(stage, work)| {
            let commands = expanded(work, &self.sizes);
            let nests = stage.members().into_iter().map(|member| self.schedule.heading(member.nest));
            (join(nests, ", "), commands.iter().flat_map(kernels).collect())
        });
        stages.collect()
    }

    /// The memory that some commands address.
    pub fn addressed_by(&self, commands: &[Command]) -> BTreeSet<Storage> {
        let addressed = commands.iter().flat_map(|command| match command {
            Command::Launch(launch) => self.kernels[launch.kernel].storage().collect(),
            Command::Matmul(matmul) => [matmul.left, matmul.right, matmul.result].map(Storage::from).into(),
            Command::Repeat { body, .. } => self.addressed_by(body),
        });
        addressed.collect()
    }
}

/// Memory.
impl Plan {
    /// All the memory that its kernels address.
    pub fn storage(&self) -> Vec<Storage> {
        let addressed = self.kernels.values().flat_map(Kernel::storage);
        let mut storage: Vec<_> = addressed.chain(self.scratch.ids().map(Storage::Scratch)).collect();
        storage.sort();
        storage.dedup();
        storage
    }

    /// The size of some memory in a call; saturates instead of overflowing.
    pub fn bytes(&self, storage: Storage, sizes: &Sizes) -> usize {
        match storage {
            Storage::Buffer(id) => self.schedule.elements(id, sizes).saturating_mul(self.element_bytes(id)),
            Storage::Scratch(id) => self.scratch[id].bytes.at(sizes),
        }
    }

    /// The size of each number of a buffer.
    pub fn element_bytes(&self, buffer: BufferId) -> usize {
        self.buffers[buffer].element_bytes
    }

    /// Whether some memory is filled once, by [`preparation`](Self::preparation), rather than by each call.
    pub fn holds_weights(&self, storage: Storage) -> bool {
        match storage {
            Storage::Buffer(id) => self.buffers[id].holds_weights,
            Storage::Scratch(id) => self.scratch[id].holds_weights,
        }
    }

    /// Whether its kernels rely on finding zeros in some memory, or else what a call of the same sizes left there.
    pub fn starts_as_zeros(&self, storage: Storage) -> bool {
        matches!(storage, Storage::Scratch(id) if self.scratch[id].starts_as_zeros)
    }

    /// What the plan's report calls some memory.
    pub fn name(&self, storage: Storage) -> String {
        identifier(match storage {
            Storage::Buffer(id) => &self.schedule.nests.buffers[id].name,
            Storage::Scratch(id) => &self.scratch[id].name,
        })
    }
}

/// Layouts.
impl Plan {
    /// How each wavefront of a call runs, in order. Those that another's kernel encloses are left out.
    pub fn work(&self) -> Vec<&Work> {
        stages::work(&self.run)
    }

    /// Whether it calls cuBLAS.
    pub fn uses_library(&self) -> bool {
        self.work().into_iter().any(Work::uses_library)
    }

    /// Whether it has a recurrence, and every one runs resident.
    pub fn is_resident(&self) -> bool {
        let is_resident = |stage: &[PlannedStage]| {
            let mut recurrences = stages::work(stage).into_iter().filter(|work| work.is_recurrent).peekable();
            match recurrences.peek() {
                // A loop of parallel work is a recurrence too.
                None => matches!(stage, [PlannedStage::Loop { .. }]).then_some(false),
                Some(_) => Some(recurrences.all(|work| work.layout.is_resident)),
            }
        };
        self.run.chunks(1).filter_map(is_resident).reduce(|a, b| a && b) == Some(true)
    }

    /// The protocol of each resident kernel.
    pub fn protocols(&self) -> Vec<Protocol> {
        self.work().into_iter().filter_map(|work| work.protocol.clone()).collect()
    }
}
