//! The one executor of plans: their commands at given sizes, with every argument laid out ahead of the calls.
//!
//! A call then gives only its addresses, so it allocates and looks up nothing.

use std::collections::BTreeSet;

use wavefold_codegen::{Command, KernelId, Launch, LibraryMatmul, Parameter, Plan, Storage};
use wavefold_ir::{Precision, Sizes};

use super::loaded::{Loaded, launch_shape};
use super::transfer::Transfers;
use crate::Result;
use crate::cuda::{Gpu, LaunchShape, Matrix, Operands, Product};

/// A segment may become a graph, and the driver is slow to prepare a larger one.
const LARGEST_SEGMENT: usize = 4096;

pub(super) struct Queue {
    /// The memory that it addresses, in the order of [`Addresses::storage`].
    pub storage: Vec<Storage>,
    pub segments: Vec<Segment>,
}

/// Where one call's memory lies. Each part must be as large as the plan says, and outlive the call.
pub(super) struct Addresses {
    /// That of the queue, and then the ends of any transfers.
    pub storage: Vec<u64>,
    pub error_flag: u64,
}

/// Steps that run this many times over.
pub(super) struct Segment {
    pub steps: Vec<Step>,
    pub times: usize,
}

pub(super) enum Step {
    Launch {
        kernel: KernelId,
        shape: LaunchShape,
        arguments: Vec<Argument>,
    },
    /// Its matrices' addresses are offsets into this storage: left, right and result.
    Matmul(Product, [usize; 3]),
    Transfers(Transfers),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Argument {
    Number(u64),
    /// The address at this position.
    Storage(usize),
    ErrorFlag,
}

impl Queue {
    /// The work of a call.
    pub fn of_call(plan: &Plan, sizes: &Sizes) -> Result<Self> {
        Self::new(plan, &[&plan.commands(sizes)], sizes)
    }

    /// The work that computes and packs the weights.
    pub fn of_packing(Loaded { plan, tuned_for, .. }: &Loaded) -> Result<Self> {
        Self::new(plan, &[&plan.preparation(tuned_for)], tuned_for)
    }

    /// No launch of a phase starts before the phase before it has ended.
    pub fn new(plan: &Plan, phases: &[&[Command]], sizes: &Sizes) -> Result<Self> {
        let storage = BTreeSet::from_iter(phases.iter().flat_map(|commands| plan.addressed_by(commands)));
        let mut queue = Self { storage: Vec::from_iter(storage), segments: Vec::new() };
        let is_repeat = |command: &Command| matches!(command, Command::Repeat { .. });
        let runs =
            phases.iter().flat_map(|commands| commands.chunk_by(|a, b| !is_repeat(a) && !is_repeat(b)));
        for run in runs.flat_map(|run| run.chunks(LARGEST_SEGMENT)) {
            let (times, commands) =
                if let [Command::Repeat { times, body }] = run { (*times, &body[..]) } else { (1, run) };
            let mut steps = Vec::new();
            for command in commands {
                steps.push(match command {
                    Command::Launch(launch) => queue.launch(plan, launch, sizes, steps.last())?,
                    Command::Matmul(product) => queue.library_matmul(product),
                    Command::Repeat { .. } => unreachable!("repeats do not nest"),
                });
            }
            queue.segments.push(Segment { steps, times });
        }
        Ok(queue)
    }

    /// Puts steps before and after its own, in as few segments as it can.
    pub fn surround(&mut self, before: Vec<Step>, after: Vec<Step>) {
        let [before, after] = [before, after].map(|steps| Segment { steps, times: 1 });
        let all = [before].into_iter().chain(std::mem::take(&mut self.segments)).chain([after]);
        for segment in all.filter(|segment| !segment.steps.is_empty()) {
            match self.segments.last_mut() {
                Some(last) if last.times == 1 && segment.times == 1 && last.steps.len() < LARGEST_SEGMENT => {
                    last.steps.extend(segment.steps);
                }
                _ => self.segments.push(segment),
            }
        }
    }

    fn position(&self, storage: Storage) -> usize {
        self.storage.binary_search(&storage).expect("the plan lists all that its commands address, in order")
    }

    fn launch(&self, plan: &Plan, launch: &Launch, sizes: &Sizes, previous: Option<&Step>) -> Result<Step> {
        let kernel = &plan.kernels[launch.kernel];
        let arguments = kernel.parameters().map(|parameter| match parameter {
            Parameter::Storage(storage) => Argument::Storage(self.position(storage)),
            Parameter::Size(size) => Argument::Number(sizes[size] as u64),
            Parameter::Integer(position) => Argument::Number(launch.integers[position] as u64),
            Parameter::ErrorFlag => Argument::ErrorFlag,
        });
        let overlap_previous = kernel.blocks.overlaps
            && matches!(previous, Some(Step::Launch { shape, .. }) if !shape.cooperative);
        let shape = LaunchShape { overlap_previous, ..launch_shape(plan, launch)? };
        Ok(Step::Launch { kernel: launch.kernel, shape, arguments: arguments.collect() })
    }

    fn library_matmul(&self, product: &LibraryMatmul) -> Step {
        let &LibraryMatmul { rows, depth, columns, left, right, result, .. } = product;
        let (operands, bytes) = match product.precision {
            Precision::F32 => (Operands::F32, 4),
            Precision::Tf32 => (Operands::Tf32, 4),
            Precision::F16 => (Operands::F16, 2),
            Precision::Bf16 => (Operands::Bf16, 2),
        };
        let matrix = |row_stride: usize, batch_stride: usize, bytes: usize| Matrix {
            address: (product.batches.start * batch_stride * bytes) as u64,
            row_stride,
            batch_stride,
        };
        let at_offsets = Product {
            operands,
            rows,
            columns,
            depth,
            batches: product.batches.len(),
            left: matrix(depth, rows * depth, bytes),
            right: matrix(columns, if product.shares_right { 0 } else { depth * columns }, bytes),
            result: matrix(columns, rows * columns, size_of::<f32>()),
        };
        Step::Matmul(at_offsets, [left, right, result].map(|scratch| self.position(scratch.into())))
    }

    /// Every launch, in order.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.segments.iter().flat_map(|segment| std::iter::repeat_n(&segment.steps, segment.times).flatten())
    }

    pub fn run(&self, gpu: &Gpu, loaded: &Loaded, addresses: &Addresses) -> Result<()> {
        self.steps().try_for_each(|step| step.run(gpu, loaded, addresses))
    }
}

impl Step {
    pub fn run(&self, gpu: &Gpu, loaded: &Loaded, addresses: &Addresses) -> Result<()> {
        match self {
            Self::Launch { kernel, shape, arguments } => {
                let _range = loaded.labels.as_ref().map(|labels| labels.open_launch(*kernel));
                let values = arguments.iter().map(|argument| match argument {
                    Argument::Number(number) => number,
                    Argument::Storage(position) => &addresses.storage[*position],
                    Argument::ErrorFlag => &addresses.error_flag,
                });
                // SAFETY: the plan made the kernel, its arguments and the sizes of the memory that they address.
                unsafe { gpu.launch(&loaded.kernels.functions[*kernel], shape, values) }
            }
            &Self::Matmul(mut product, positions) => {
                for (matrix, position) in
                    [&mut product.left, &mut product.right, &mut product.result].into_iter().zip(positions)
                {
                    matrix.address += addresses.storage[position];
                }
                let blas = loaded.kernels.blas.as_ref().expect("a plan with products loads cuBLAS");
                // SAFETY: the plan sized the three distinct allocations for this product.
                unsafe { blas.product(&product) }
            }
            // SAFETY: the addresses are as large as the pieces that the transfers were made from.
            Self::Transfers(transfers) => unsafe { transfers.run(gpu, &addresses.storage) },
        }
    }
}
