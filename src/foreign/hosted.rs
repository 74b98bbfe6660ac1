//! An interface on a device: the checks of a call's arrays, and the call.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use wavefold_cpu::ThreadPool;
use wavefold_ir::program::{Program, ValueId};
use wavefold_ir::{Arena, DType, Extent, Id, Sizes};
use wavefold_runtime::foreign::{CpuCall, CpuHost, Lent, Pass, Piece, Signature, Strided};
use wavefold_runtime::gpu::{GpuCall, GpuHost};

use super::{Interface, Part};
use crate::{Device, Error, Options, Result, pipeline};

/// An interface on a device.
pub struct Hosted {
    interface: Arc<Interface>,
    host: Host,
    pool: ThreadPool,
    /// On the CPU, what takes the calls that need checkpoints.
    checkpointed: OnceLock<Option<Box<Self>>>,
}

enum Host {
    Cpu(Arc<Mutex<CpuHost>>),
    Gpu(Arc<GpuHost>),
}

/// All that is known of a foreign array but its address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Described {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// None if it is dense, as it must be on the CPU.
    pub strides: Option<Vec<usize>>,
    /// Whether its address is a multiple of what the device asks.
    pub is_aligned: bool,
}

/// Makes any number of calls with arrays that are described alike.
pub struct Prepared {
    /// What the caller must allocate for the results.
    pub outputs: Vec<Described>,
    work: Work,
}

enum Work {
    /// A size is 0.
    Nothing,
    Cpu {
        host: Arc<Mutex<CpuHost>>,
        call: CpuCall,
    },
    Gpu {
        host: Arc<GpuHost>,
        call: GpuCall,
    },
}

impl Hosted {
    /// Schedules the model. Kernels are compiled by [`prepare`](Self::prepare). Only the CPU uses the `pool`.
    pub fn new(
        interface: &Arc<Interface>,
        device: &Device,
        options: &Options,
        pool: ThreadPool,
    ) -> Result<Self> {
        let model = &interface.model;
        let host = match device.gpu().zip(device.target()) {
            Some((gpu, target)) => {
                let request = pipeline::request(model, options, target.clone());
                let schedule = model.schedule_for(&request).clone();
                Host::Gpu(Arc::new(GpuHost::new(gpu, schedule, &|input| model.weight_data(input), request)?))
            }
            None => {
                let (program, schedule) = (Arc::new(model.program().clone()), model.schedule().clone());
                Host::Cpu(Arc::new(Mutex::new(CpuHost::new(program, schedule, pool.clone()))))
            }
        };
        Ok(Self { interface: interface.clone(), host, pool, checkpointed: OnceLock::new() })
    }

    /// Whether a caller's graph has recorded a call. This must then outlive that graph.
    pub fn was_captured(&self) -> bool {
        matches!(&self.host, Host::Gpu(host) if host.was_captured())
    }

    /// Checks the shape of each input, of which an absent one is zeros, and compiles if need be.
    ///
    /// `dtype` is that of the forward pass's outputs that have none of their own. A gradient has that of its array.
    pub fn prepare(
        &self,
        pass: Pass,
        inputs: &[Option<Described>],
        dtype: DType,
        threads: usize,
    ) -> Result<Prepared> {
        let (signature, outputs) = self.interface.signature(pass, inputs, dtype)?;
        if let Some(checkpointed) = self.checkpointed_for(&signature.sizes) {
            return checkpointed.prepare(pass, inputs, dtype, threads);
        }
        let work = match &self.host {
            _ if self.interface.is_empty(pass, &signature, &outputs)? => Work::Nothing,
            Host::Cpu(host) => {
                let call = host.lock().unwrap_or_else(PoisonError::into_inner).prepare(
                    signature,
                    pass,
                    threads.max(1),
                );
                Work::Cpu { host: host.clone(), call }
            }
            Host::Gpu(host) => Work::Gpu { host: host.clone(), call: host.prepare(signature, pass)? },
        };
        Ok(Prepared { outputs, work })
    }

    fn checkpointed_for(&self, sizes: &Sizes) -> Option<&Self> {
        let checkpoints =
            self.interface.checkpoints.as_ref().filter(|_| matches!(self.host, Host::Cpu(_)))?;
        let hosted = || {
            let interface = Arc::new(self.interface.with_checkpoints()?);
            Self::new(&interface, &Device::cpu(), &Options::new(), self.pool.clone()).ok()
        };
        checkpoints
            .are_needed(sizes)
            .then(|| self.checkpointed.get_or_init(|| hosted().map(Box::new)).as_deref())?
    }
}

impl Prepared {
    /// Whether a call does nothing, and its results are to be zeros.
    pub fn is_empty(&self) -> bool {
        matches!(self.work, Work::Nothing)
    }

    /// The memory that each call borrows.
    pub fn workspace_bytes(&self) -> usize {
        if let Work::Gpu { call, .. } = &self.work { call.workspace_bytes } else { 0 }
    }

    /// How much of its room the forward pass fills.
    pub fn saved_bytes(&self) -> usize {
        match &self.work {
            Work::Nothing => 0,
            Work::Cpu { call, .. } => call.saved_bytes(),
            Work::Gpu { call, .. } => call.saved_bytes,
        }
    }

    /// Runs a call on the CPU, or queues one on a GPU's `stream`.
    ///
    /// # Safety
    ///
    /// Each address must be an array on the device, as it was described, or as many bytes as this says. They must last,
    /// and no other code may write to them, until the call has run. Outputs overlap nothing. A backward pass with room
    /// must be given what a forward pass of the same host and inputs has saved.
    pub unsafe fn run(&self, lent: &Lent, stream: u64) -> Result<()> {
        // SAFETY: the caller vouches for all that the hosts ask.
        Ok(unsafe {
            match &self.work {
                Work::Nothing => Ok(()),
                Work::Cpu { host, call } => {
                    host.lock().unwrap_or_else(PoisonError::into_inner).run(call, lent)
                }
                Work::Gpu { host, call } => host.enqueue(call, lent, stream),
            }
        }?)
    }
}

impl Interface {
    /// That of a pass, with its outputs.
    pub(super) fn signature(
        &self,
        pass: Pass,
        given: &[Option<Described>],
        dtype: DType,
    ) -> Result<(Signature, Vec<Described>)> {
        let (program, backward) = (self.model.program(), &self.backward);
        let (forward_inputs, forward_outputs) = self.forward_arrays();
        let (inputs, returned) = match pass {
            Pass::Forward { .. } => (&self.inputs[..forward_inputs], 0..forward_outputs),
            Pass::Backward { .. } => (&self.inputs[..], forward_outputs..self.outputs.len()),
        };
        if given.len() != inputs.len() {
            return Err(Error::input(format!(
                "the model takes {} arrays, not {}",
                inputs.len(),
                given.len()
            )));
        }
        let sizes = self.sizes(given)?;
        let pieces = inputs.iter().zip(given).map(|((id, part), given)| {
            given
                .as_ref()
                .map(|given| self.piece(*id, program.inputs[*id].value, part, given, &sizes))
                .transpose()
        });
        let pieces = pieces.collect::<Result<_>>()?;

        let of_input = |at: usize| given[at].as_ref().map(|given| given.dtype);
        let of_output = |at: usize| self.outputs[at].1.dtype.unwrap_or(dtype);
        let gradients = backward.wanted.iter().map(|&at| of_input(at).unwrap_or(dtype));
        let output_dtypes = Vec::from_iter((0..forward_outputs).map(of_output).chain(gradients));
        let seeds = backward.seeded.iter().map(|&at| Some(of_output(at)));
        let input_dtypes = (0..forward_inputs).map(of_input).chain(seeds);

        let (mut outputs, mut results) = (Vec::new(), Vec::new());
        for ((id, part), &dtype) in self.outputs[returned.clone()].iter().zip(&output_dtypes[returned]) {
            let value = program.outputs[*id].value;
            let result =
                Described { dtype, shape: self.shape(value, part, &sizes), strides: None, is_aligned: true };
            outputs.push(self.piece(*id, value, part, &result, &sizes)?);
            results.push(result);
        }
        let signature = Signature {
            input_dtypes: common(program, program.inputs.map(|it| it.value), &self.inputs, input_dtypes),
            output_dtypes: common(
                program,
                program.outputs.map(|it| it.value),
                &self.outputs,
                output_dtypes.into_iter().map(Some),
            ),
            inputs: pieces,
            outputs,
            sizes,
        };
        Ok((signature, results))
    }

    /// The first input that has a size sets it.
    fn sizes(&self, given: &[Option<Described>]) -> Result<Sizes> {
        let program = self.model.program();
        let mut sizes = program.sizes.map(|_| 0);
        for ((id, part), given) in self.inputs.iter().zip(given).rev() {
            let lengths = given.iter().flat_map(|given| &given.shape);
            for (extent, &length) in self.extents(program.inputs[*id].value, part).into_iter().zip(lengths) {
                if let Extent::Named(size) = extent {
                    sizes[size] = length;
                }
            }
        }
        self.model.complete_sizes(sizes)
    }

    fn shape(&self, value: ValueId, part: &Part, sizes: &Sizes) -> Vec<usize> {
        self.extents(value, part).into_iter().map(|extent| extent.get(sizes)).collect()
    }

    fn piece<I>(
        &self,
        array: I,
        value: ValueId,
        part: &Part,
        given: &Described,
        sizes: &Sizes,
    ) -> Result<Piece<I>> {
        let (Described { dtype, shape, strides, is_aligned }, wanted) =
            (given, self.shape(value, part, sizes));
        let name = || {
            format!("`{}`{}", part.array, part.layer.map(|at| format!(" of layer {at}")).unwrap_or_default())
        };
        if *shape != wanted {
            return Err(Error::input(format!("{} has shape {shape:?}, but must be {wanted:?}", name())));
        }
        let stride =
            |at: usize| strides.as_ref().map_or_else(|| shape[at + 1..].iter().product(), |all| all[at]);
        let mut dimensions = Vec::from_iter((0..shape.len()).map(|at| (shape[at], stride(at))));
        if part.is_transposed {
            dimensions.reverse();
        }
        let elements = shape.iter().product::<usize>();
        let layout =
            if elements == 0 { Some(Strided::dense(0)) } else { Strided::new(dimensions.into_iter()) };
        Ok(Piece {
            array,
            start: part.layer.unwrap_or(0) * elements,
            layout: layout.ok_or_else(|| Error::input(format!("{} must be contiguous", name())))?,
            is_aligned: *is_aligned,
            dtype: *dtype,
            model_dtype: self.model.program().ty(value).dtype,
        })
    }

    /// Whether a size is 0. No kernel takes that, so the forward pass must then have nothing to return.
    fn is_empty(&self, pass: Pass, signature: &Signature, outputs: &[Described]) -> Result<bool> {
        let program = self.model.program();
        let mut given = signature.sizes.iter().filter(|&(size, _)| !program.formulas.derives(size));
        let Some((size, _)) = given.find(|(_, length)| **length == 0) else { return Ok(false) };
        if matches!(pass, Pass::Forward { .. }) && outputs.iter().any(|output| !output.shape.contains(&0)) {
            let name = &program.sizes[size];
            return Err(Error::input(format!(
                "the {name} is 0, which it can be only if every result is then empty"
            )));
        }
        Ok(true)
    }
}

/// For each of the model's arrays, the float dtype that all its parts have, if they share one and need no other rounding.
fn common<I: Id>(
    program: &Program,
    values: Arena<I, ValueId>,
    parts: &[(I, Part)],
    dtypes: impl Iterator<Item = Option<DType>>,
) -> Arena<I, Option<DType>> {
    let mut found = values.map(|_| None);
    for (&(array, _), dtype) in parts.iter().zip(dtypes) {
        let is_exact = |dtype: &DType| [DType::F32, *dtype].contains(&program.ty(values[array]).dtype);
        let agrees = found[array].is_none_or(|earlier| earlier == dtype);
        found[array] = Some(dtype.filter(|dtype| agrees && is_exact(dtype)));
    }
    found.map(|dtype| dtype.flatten())
}
