//! Foreign calls on a GPU.
//!
//! A call keeps nothing on the device. It packs the weights anew, in a workspace that its caller lends, and only queues
//! launches on its caller's stream. So no weight can be stale, calls need no order among them, and one can be captured.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use wavefold_codegen::{Command, Ranges, Request, Storage, plan, typical_sizes};
use wavefold_ir::Sizes;
use wavefold_ir::nests::BufferKind;
use wavefold_ir::program::InputId;
use wavefold_ir::schedule::Schedule;

use super::alarm::Alarm;
use super::check_sizes;
use super::loaded::Loaded;
use super::queue::Queue;
use super::transfer::Mover;
use crate::cuda::{Gpu, Memory};
use crate::foreign::{Signature, Transfer};
use crate::{Error, Result};

/// What the workspace, and each input and output that is no weight, must be aligned to.
pub const FOREIGN_ALIGNMENT: usize = 256;

/// A model whose weights come with each call. It must outlive every graph that has captured one.
pub struct GpuHost {
    gpu: Gpu,
    schedule: Arc<Schedule>,
    ranges: Ranges,
    request: Request,
    mover: Mover,
    loaded: Mutex<Vec<Arc<Loaded>>>,
    /// The one in use is the last. Captured graphs may still write to the others.
    alarms: Mutex<Vec<Arc<Alarm>>>,
}

/// The work and the memory of calls of one signature.
pub struct GpuCall {
    signature: Signature,
    loaded: Arc<Loaded>,
    /// The packing of the weights, and then the call itself.
    phases: Vec<Phase>,
    /// For each piece that is copied in, its position among the addresses and the place of its array.
    imports: Vec<(usize, Place)>,
    exports: Vec<(usize, Place)>,
    /// The workspace starts with what must be zeros.
    zeroed_bytes: usize,
    other_bytes: usize,
}

struct Phase {
    commands: Vec<Command>,
    sizes: Sizes,
    places: HashMap<Storage, Place>,
}

/// An offset into one part of the workspace, or a position among the addresses.
#[derive(Clone, Copy)]
enum Place {
    Zeroed(usize),
    Uninitialised(usize),
    Input(usize),
    Output(usize),
}

impl GpuHost {
    /// Only the sizes of `weights` matter.
    pub fn new<'w>(
        gpu: &Gpu,
        schedule: Arc<Schedule>,
        weights: &dyn Fn(InputId) -> &'w [f32],
        request: Request,
    ) -> Result<Self> {
        let mut ranges = Ranges::new(&schedule.nests, weights);
        ranges.forget_weights();
        let (mover, alarms) =
            (Mover::new(gpu, &request.target.arch)?, Mutex::new(vec![Alarm::new(gpu, &schedule)?]));
        Ok(Self { gpu: gpu.clone(), schedule, ranges, request, mover, loaded: Mutex::default(), alarms })
    }

    /// Compiles if need be, and lays out the workspace.
    pub fn prepare(&self, signature: Signature) -> Result<GpuCall> {
        check_sizes(&self.schedule, &signature.sizes)?;
        let loaded = self.load(typical_sizes(&self.schedule, &signature.sizes))?;
        let work = [
            (loaded.plan.preparation(&loaded.tuned_for), loaded.tuned_for.clone()),
            (loaded.plan.commands(&signature.sizes), signature.sizes.clone()),
        ];
        let (phases, imports, exports) = Default::default();
        let mut call = GpuCall {
            signature,
            loaded: loaded.clone(),
            phases,
            imports,
            exports,
            zeroed_bytes: 0,
            other_bytes: 0,
        };
        let mut weights = HashMap::new();
        for (commands, sizes) in work {
            let mut places = HashMap::new();
            for storage in loaded.plan.addressed_by(&commands) {
                let kind = match storage {
                    // A plan may add temporaries of its own.
                    Storage::Buffer(buffer) => self.schedule.nests.buffers.get(buffer).map(|it| &it.kind),
                    Storage::Scratch(_) => None,
                };
                let place = match loaded.plan.holds_weights(storage) {
                    true => *weights.entry(storage).or_insert_with(|| {
                        call.place(kind, loaded.plan.bytes(storage, &loaded.tuned_for), false)
                    }),
                    false => call.place(kind, loaded.plan.bytes(storage, &sizes), true),
                };
                places.insert(storage, place);
            }
            call.phases.push(Phase { commands, sizes, places });
        }
        Ok(call)
    }

    /// Many sizes come to the same kernels, which are then loaded once.
    fn load(&self, typical: Sizes) -> Result<Arc<Loaded>> {
        let mut all = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.iter().find(|loaded| loaded.tuned_for == typical) {
            return Ok(known.clone());
        }
        let plan =
            plan(&self.schedule, &self.ranges, &self.request, &typical).map_err(Error::InvalidArgument)?;
        if plan.uses_library() {
            return Err(Error::InvalidArgument("cuBLAS cannot follow a foreign call's stream".into()));
        }
        let source = plan.cuda();
        let loaded = match all.iter().find(|loaded| loaded.source == source) {
            Some(twin) => twin.with_plan(plan, typical),
            None => Loaded::new(&self.gpu, plan, source, &self.request.target.arch, typical)?,
        };
        Ok(all.push_mut(Arc::new(loaded)).clone())
    }

    /// Queues a call that this has prepared. It reports, once, an earlier one that has failed on the device.
    ///
    /// # Safety
    ///
    /// `stream` must belong to this GPU's primary context. Each address must hold its piece, and `workspace` as many
    /// bytes as the call says, until the stream has run the call. Nothing that is written may overlap anything else.
    pub unsafe fn enqueue(
        &self,
        call: &GpuCall,
        inputs: &[u64],
        outputs: &[u64],
        workspace: u64,
        stream: u64,
    ) -> Result<()> {
        let signature = &call.signature;
        signature.check_addresses(inputs, outputs)?;
        let alarm = self.alarm()?;
        let address = |place| match place {
            Place::Zeroed(offset) => workspace + offset as u64,
            Place::Uninitialised(offset) => workspace + (call.zeroed_bytes + offset) as u64,
            Place::Input(index) => inputs[index],
            Place::Output(index) => outputs[index],
        };
        let queues = call.phases.iter().map(|Phase { commands, sizes, places }| {
            let addresses: HashMap<_, _> =
                places.iter().map(|(&storage, &place)| (storage, address(place))).collect();
            if addresses.values().any(|address| !address.is_multiple_of(FOREIGN_ALIGNMENT as u64)) {
                return Err(Error::InvalidArgument(format!(
                    "an array is not aligned to {FOREIGN_ALIGNMENT} bytes"
                )));
            }
            Queue::new(&call.loaded, commands.clone(), sizes, addresses, alarm)
        });
        let queues = queues.collect::<Result<Vec<_>>>()?;
        let imports = Vec::from_iter(call.imports.iter().filter_map(|&(index, place)| {
            Some(Transfer::importing(signature.inputs[index].as_ref()?, inputs[index], address(place)))
        }));
        let exports = Vec::from_iter(call.exports.iter().map(|&(index, place)| {
            Transfer::exporting(&signature.outputs[index], outputs[index], address(place))
        }));
        // SAFETY: the caller vouches for the stream and the memory, within which the call has placed everything.
        unsafe {
            let gpu = self.gpu.on_foreign_stream(stream);
            gpu.fill(&Memory::foreign(workspace, call.zeroed_bytes), 0)?;
            self.mover.run(&gpu, &imports)?;
            queues.iter().try_for_each(|queue| queue.run_directly(&gpu, &call.loaded))?;
            self.mover.run(&gpu, &exports)
        }
    }

    /// The address of an alarm that has not rung.
    fn alarm(&self) -> Result<u64> {
        let mut alarms = self.alarms.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = alarms.last().expect("there is one from the start");
        let outcome = latest.check().map(|()| latest.address());
        if outcome.is_err() {
            alarms.push(Alarm::new(&self.gpu, &self.schedule)?);
        }
        outcome
    }
}

impl GpuCall {
    /// What each call borrows.
    pub fn workspace_bytes(&self) -> usize {
        self.zeroed_bytes.saturating_add(self.other_bytes)
    }

    /// Finds room for some storage, and notes the transfers that fill or empty it.
    fn place(&mut self, kind: Option<&BufferKind>, bytes: usize, is_workspace: bool) -> Place {
        let elements = bytes / size_of::<f32>();
        match kind {
            Some(&BufferKind::Input(input)) => match self.signature.of_input(input)[..] {
                [(index, piece)] if piece.is_all_of(elements) => Place::Input(index),
                _ => self.import(&[input], bytes),
            },
            Some(BufferKind::Weights(parts)) => self.import(parts, bytes),
            Some(&BufferKind::Output(output)) => match self.signature.of_output(output)[..] {
                [(index, piece)] if piece.is_all_of(elements) => Place::Output(index),
                ref pieces => {
                    let place = self.allot(bytes, false);
                    self.exports.extend(pieces.iter().map(|&(index, _)| (index, place)));
                    place
                }
            },
            _ => self.allot(bytes, is_workspace),
        }
    }

    /// Room for some inputs of one size, side by side.
    fn import(&mut self, parts: &[InputId], bytes: usize) -> Place {
        let pieces = Vec::from_iter(parts.iter().map(|&part| self.signature.of_input(part)));
        let covered: usize =
            pieces.iter().flatten().map(|(_, piece)| piece.elements() * size_of::<f32>()).sum();
        let place = self.allot(bytes, covered < bytes);
        for (part, pieces) in pieces.into_iter().enumerate() {
            let start = match (place, bytes / parts.len() * part) {
                (Place::Zeroed(offset), within) => Place::Zeroed(offset + within),
                (Place::Uninitialised(offset), within) => Place::Uninitialised(offset + within),
                _ => unreachable!("it lies in the workspace"),
            };
            self.imports.extend(pieces.into_iter().map(|(index, _)| (index, start)));
        }
        place
    }

    fn allot(&mut self, bytes: usize, is_zeroed: bool) -> Place {
        let used = if is_zeroed { &mut self.zeroed_bytes } else { &mut self.other_bytes };
        let rounded = bytes.div_ceil(FOREIGN_ALIGNMENT).saturating_mul(FOREIGN_ALIGNMENT);
        let offset = std::mem::replace(used, used.saturating_add(rounded));
        if is_zeroed { Place::Zeroed(offset) } else { Place::Uninitialised(offset) }
    }
}
