//! A plan's commands with their addresses filled in, replayed as graphs of bounded size.

use std::collections::HashMap;

use wavefold_codegen::{Command, KernelId, LibraryProduct, Parameter, Storage};
use wavefold_ir::{Precision, Sizes};

use super::labels::Labels;
use super::loaded::Loaded;
use crate::Result;
use crate::cuda::{Gpu, Graph, LaunchShape, Matrix, Operands, Product};
use crate::error::narrow;

const LARGEST_GRAPH: usize = 4096;

pub(super) struct Queue {
    segments: Vec<Segment>,
    has_run: bool,
    /// The address and size of each array of the call.
    pub arrays: Vec<Option<(u64, usize)>>,
}

struct Segment {
    steps: Vec<Step>,
    times: usize,
    graph: Option<Graph>,
}

pub(super) enum Step {
    Launch { kernel: KernelId, shape: LaunchShape, args: Vec<u64> },
    Product(Product),
}

impl Queue {
    /// The memory at `addresses` must be as large as the plan says, and outlive the queue's runs.
    pub fn new(
        loaded: &Loaded,
        commands: Vec<Command>,
        sizes: &Sizes,
        addresses: HashMap<Storage, u64>,
        alarm: u64,
    ) -> Result<Self> {
        let mut segments: Vec<Segment> = Vec::new();
        let is_repeat = |command: &Command| matches!(command, Command::Repeat { .. });
        for run in
            commands.chunk_by(|a, b| !is_repeat(a) && !is_repeat(b)).flat_map(|run| run.chunks(LARGEST_GRAPH))
        {
            let (times, commands) =
                if let [Command::Repeat { times, body }] = run { (*times, &body[..]) } else { (1, run) };
            let mut steps = Vec::new();
            for command in commands {
                steps.push(match command {
                    Command::Launch(launch) => {
                        let kernel = &loaded.plan.kernels[launch.kernel];
                        let argument = |parameter| match parameter {
                            Parameter::Storage(storage) => addresses.get(&storage).copied().expect("every storage of a command is bound"),
                            Parameter::Size(size) => sizes[size] as u64,
                            Parameter::Integer(position) => launch.integers[position] as u64,
                            Parameter::Alarm => alarm,
                        };
                        let shape = LaunchShape {
                            grid: [narrow::<i32, _>("the number of blocks", launch.blocks)? as u32, 1, 1],
                            threads: kernel.blocks.threads as u32,
                            shared_bytes: kernel.blocks.shared_bytes as u32,
                            cluster: kernel.blocks.cluster as u32,
                            cooperative: kernel.blocks.cooperative,
                            overlap_previous: kernel.blocks.overlaps && matches!(steps.last(), Some(Step::Launch { shape, .. }) if !shape.cooperative),
                        };
                        Step::Launch { kernel: launch.kernel, shape, args: kernel.parameters().map(argument).collect() }
                    }
                    Command::Product(product) => Step::Product(library_product(product, &addresses)),
                    Command::Repeat { .. } => unreachable!("repeats do not nest"),
                });
            }
            segments.push(Segment { steps, times, graph: None });
        }
        Ok(Self { segments, has_run: false, arrays: Vec::new() })
    }

    pub fn for_arrays(self, arrays: Vec<Option<(u64, usize)>>) -> Self {
        Self { arrays, ..self }
    }

    /// Every launch, in order.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.segments.iter().flat_map(|segment| std::iter::repeat_n(&segment.steps, segment.times).flatten())
    }

    pub fn run_directly(&self, gpu: &Gpu, loaded: &Loaded) -> Result<()> {
        self.steps().try_for_each(|step| step.run(gpu, loaded))
    }

    /// Even one launch starts sooner from a graph, but recording one pays only if it is replayed.
    pub fn run(&mut self, gpu: &Gpu, loaded: &Loaded) -> Result<()> {
        let _range = loaded.labels.as_ref().map(Labels::open_call);
        let is_repeated = std::mem::replace(&mut self.has_run, true);
        for Segment { steps, times, graph } in &mut self.segments {
            let launch = || steps.iter().try_for_each(|step| step.run(gpu, loaded));
            if graph.is_none() && (is_repeated || *times > 1) {
                *graph = Some(gpu.capture(launch)?);
            }
            (0..*times).try_for_each(|_| graph.as_ref().map_or_else(launch, |graph| gpu.replay(graph)))?;
        }
        Ok(())
    }
}

impl Step {
    pub fn run(&self, gpu: &Gpu, loaded: &Loaded) -> Result<()> {
        match self {
            Self::Launch { kernel, shape, args } => {
                let _range = loaded.labels.as_ref().map(|labels| labels.open_launch(*kernel));
                // SAFETY: the plan made the kernel, its arguments and the sizes of the memory that they address.
                unsafe { gpu.launch(&loaded.functions[*kernel], shape, args) }
            }
            // SAFETY: the plan sized the three distinct allocations for this product.
            Self::Product(product) => unsafe {
                loaded.blas.as_ref().expect("a plan with products loads cuBLAS").product(product)
            },
        }
    }
}

fn library_product(product: &LibraryProduct, addresses: &HashMap<Storage, u64>) -> Product {
    let &LibraryProduct { rows, depth, columns, .. } = product;
    let (operands, bytes) = match product.precision {
        Precision::F32 => (Operands::F32, 4),
        Precision::Tf32 => (Operands::Tf32, 4),
        Precision::F16 => (Operands::F16, 2),
        Precision::Bf16 => (Operands::Bf16, 2),
    };
    let matrix = |scratch, row_stride: usize, batch_stride: usize, bytes: usize| {
        let address =
            addresses[&Storage::Scratch(scratch)] + (product.batches.start * batch_stride * bytes) as u64;
        Matrix { address, row_stride, batch_stride }
    };
    Product {
        operands,
        rows,
        columns,
        depth,
        batches: product.batches.len(),
        left: matrix(product.left, depth, rows * depth, bytes),
        right: matrix(product.right, columns, if product.shares_right { 0 } else { depth * columns }, bytes),
        result: matrix(product.result, columns, rows * columns, size_of::<f32>()),
    }
}
