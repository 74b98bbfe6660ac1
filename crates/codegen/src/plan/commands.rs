//! A plan at given sizes, as the list of what to queue on the GPU.

use std::collections::BTreeSet;

use wavefold_ir::{Precision, Sizes, join};

use super::{KernelId, Plan, ScratchId, Storage, Work};

/// Work for the GPU's queue.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Command {
    Launch(Launch),
    Product(LibraryProduct),
    /// The same commands several times over; they count their progress on the device. Repeats do not nest.
    Repeat {
        times: usize,
        body: Vec<Command>,
    },
}

/// One launch of a kernel.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Launch {
    pub kernel: KernelId,
    pub blocks: usize,
    /// The values of the kernel's integer parameters.
    pub integers: Vec<i64>,
}

/// A strided batched product for cuBLAS, of dense row-major matrices.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct LibraryProduct {
    pub precision: Precision,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// Which matrices of `left` and `result` take part.
    pub batches: std::ops::Range<usize>,
    pub left: ScratchId,
    pub right: ScratchId,
    /// Whether `right` has one matrix for all batches.
    pub shares_right: bool,
    pub result: ScratchId,
}

impl Plan {
    /// What computes and packs the weights, before the first call and again whenever they change.
    pub fn preparation(&self, sizes: &Sizes) -> Vec<Command> {
        let mut commands = Vec::new();
        self.expand(&self.prepare, sizes, &[], &mut commands);
        commands.extend(self.packing.iter().cloned().map(Command::Launch));
        commands
    }

    /// The work of one call, whose sizes are all at least 1.
    pub fn commands(&self, sizes: &Sizes) -> Vec<Command> {
        let mut commands = Vec::new();
        self.expand(&self.run, sizes, &[], &mut commands);
        commands
    }

    /// The nests of each stage of a call, as the schedule heads them, and the kernels that run them.
    pub fn stage_kernels(&self) -> Vec<(String, BTreeSet<KernelId>)> {
        fn kernels(command: &Command) -> Vec<KernelId> {
            match command {
                Command::Launch(launch) => vec![launch.kernel],
                Command::Product(_) => Vec::new(),
                Command::Repeat { body, .. } => body.iter().flat_map(kernels).collect(),
            }
        }
        let stages = self.schedule.run.iter().zip(self.run.chunks(1)).map(|(stage, work)| {
            let mut commands = Vec::new();
            self.expand(work, &self.sizes, &[], &mut commands);
            let nests = stage.members().into_iter().map(|member| self.schedule.heading(member.nest));
            (join(nests, ", "), commands.iter().flat_map(kernels).collect())
        });
        stages.collect()
    }

    /// The memory that some commands address.
    pub fn addressed_by(&self, commands: &[Command]) -> BTreeSet<Storage> {
        let addressed = commands.iter().flat_map(|command| match command {
            Command::Launch(launch) => self.kernels[launch.kernel].storage().collect(),
            Command::Product(product) => {
                [product.left, product.right, product.result].map(Storage::from).into()
            }
            Command::Repeat { body, .. } => self.addressed_by(body),
        });
        addressed.collect()
    }

    fn expand(&self, stages: &[Work], sizes: &Sizes, loops: &[i64], commands: &mut Vec<Command>) {
        for work in stages {
            match work {
                Work::Stepped(stepped, _) => {
                    commands.extend(stepped.commands(&self.schedule.nests, sizes, loops))
                }
                Work::Resident(resident, Some((stepped, longest))) if resident.steps(sizes) <= *longest => {
                    commands.extend(stepped.commands(&self.schedule.nests, sizes, loops))
                }
                Work::Resident(resident, _) => commands.extend(
                    resident.launches(&self.schedule.nests, sizes, loops).into_iter().map(Command::Launch),
                ),
                Work::Linear(linear) => {
                    commands.extend(linear.launches(sizes, loops).into_iter().map(Command::Launch))
                }
                Work::Fused(fused) => commands.push(Command::Launch(fused.launch(sizes))),
                Work::Totals(totals) => commands.extend(
                    totals.launches(&self.schedule.nests, sizes, loops).into_iter().map(Command::Launch),
                ),
                Work::Enclosed => {}
                Work::Loop(extent, body) => {
                    for index in 0..extent.get(sizes) as i64 {
                        self.expand(body, sizes, &[loops, &[index]].concat(), commands);
                    }
                }
            }
        }
    }
}

impl Command {
    /// How many kernels and library calls it queues.
    pub fn launches(&self) -> usize {
        match self {
            Self::Repeat { times, body } => times * body.len(),
            _ => 1,
        }
    }
}
