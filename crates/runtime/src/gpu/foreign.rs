//! Foreign calls on a GPU.
//!
//! A call keeps nothing on the device. It packs the weights anew, in a workspace that its caller lends, and only queues
//! launches on its caller's stream. So no weight can be stale, calls need no order among them, and one can be captured.
//!
//! Nothing waits for a call, and the replay of a graph runs no host code at all. So a call that fails on the device
//! spoils all its results, and leaves the cause for the next call to report.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use wavefold_codegen::{Ranges, Request};
use wavefold_ir::Sizes;
use wavefold_ir::nests::BufferKind;
use wavefold_ir::program::InputId;
use wavefold_ir::schedule::Schedule;

use super::compiler::Compiler;
use super::error_flag::cause;
use super::loaded::Loaded;
use super::queue::{Addresses, Queue};
use super::transfer::{Guard, Mover, NO_SOURCE};
use crate::cuda::{Gpu, HostFlag, Memory};
use crate::foreign::{Signature, Transfer};
use crate::{Error, Result};

/// What the workspace, and each input and output that is no weight, must be aligned to.
pub const FOREIGN_ALIGNMENT: usize = 256;

/// A model whose weights come with each call. It must outlive every graph that has captured one.
pub struct GpuHost {
    compiler: Compiler,
    mover: Mover,
    loaded: Mutex<Vec<Arc<Loaded>>>,
    /// Where a call that has failed leaves its error flag.
    report: HostFlag,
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
    /// Each call has its own, so that a failure spoils no other. None if no kernel could raise it.
    error_flag: Option<Place>,
    /// The workspace starts with what must be zeros.
    zeroed_bytes: usize,
    other_bytes: usize,
}

struct Phase {
    queue: Queue,
    /// That of each storage of the queue.
    places: Vec<Place>,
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
        let compiler = Compiler::new(gpu, schedule, ranges, request)?;
        Ok(Self {
            mover: Mover::new(&compiler)?,
            compiler,
            loaded: Mutex::default(),
            report: gpu.host_flag()?,
        })
    }

    /// Compiles if need be, and lays out the workspace and every launch's arguments.
    pub fn prepare(&self, signature: Signature) -> Result<GpuCall> {
        let loaded = self.load(self.compiler.typical_sizes(&signature.sizes)?)?;
        let work = [
            (Queue::of_packing(&loaded)?, loaded.tuned_for.clone()),
            (Queue::of_call(&loaded.plan, &signature.sizes)?, signature.sizes.clone()),
        ];
        let mut call = GpuCall {
            signature,
            loaded: loaded.clone(),
            phases: Vec::new(),
            imports: Vec::new(),
            exports: Vec::new(),
            error_flag: None,
            zeroed_bytes: 0,
            other_bytes: 0,
        };
        if work.iter().any(|(queue, _)| queue.may_fail()) {
            call.error_flag = Some(call.allot(size_of::<u32>(), true));
        }
        let mut weights = HashMap::new();
        for (queue, sizes) in work {
            let places = queue.storage.iter().map(|&storage| {
                let kind = self.compiler.kind(storage);
                match loaded.plan.holds_weights(storage) {
                    true => *weights.entry(storage).or_insert_with(|| {
                        call.place(kind, loaded.plan.bytes(storage, &loaded.tuned_for), false)
                    }),
                    false => call.place(kind, loaded.plan.bytes(storage, &sizes), true),
                }
            });
            let places = places.collect();
            call.phases.push(Phase { queue, places });
        }
        Ok(call)
    }

    fn load(&self, typical: Sizes) -> Result<Arc<Loaded>> {
        let mut all = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.iter().find(|loaded| loaded.tuned_for == typical) {
            return Ok(known.clone());
        }
        let loaded = self.compiler.load(typical, self.compiler.request.rank, all.iter().map(Arc::as_ref))?;
        if loaded.plan.uses_library() {
            return Err(Error::InvalidArgument("cuBLAS cannot follow a foreign call's stream".into()));
        }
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
        if let raised @ 1.. = self.report.take() {
            return Err(Error::Earlier(cause(&self.compiler.schedule, raised).into()));
        }
        let address = |place| match place {
            Place::Zeroed(offset) => workspace + offset as u64,
            Place::Uninitialised(offset) => workspace + (call.zeroed_bytes + offset) as u64,
            Place::Input(index) => inputs[index],
            Place::Output(index) => outputs[index],
        };
        let mut places = call.phases.iter().flat_map(|phase| &phase.places);
        if places.any(|&place| !address(place).is_multiple_of(FOREIGN_ALIGNMENT as u64)) {
            return Err(Error::InvalidArgument(format!(
                "an array is not aligned to {FOREIGN_ALIGNMENT} bytes"
            )));
        }
        let imports = Vec::from_iter(call.imports.iter().filter_map(|&(index, place)| {
            Some(Transfer::importing(signature.inputs[index].as_ref()?, inputs[index], address(place)))
        }));
        let exports = Vec::from_iter(call.exports.iter().map(|&(index, place)| {
            Transfer::exporting(&signature.outputs[index], outputs[index], address(place))
        }));
        let guard = call.error_flag.map(|place| {
            let in_place =
                call.phases.iter().flat_map(|phase| &phase.places).filter_map(|&place| match place {
                    Place::Output(index) => {
                        Some(Transfer::exporting(&signature.outputs[index], outputs[index], NO_SOURCE))
                    }
                    _ => None,
                });
            Guard { error_flag: address(place), report: self.report.address(), in_place: in_place.collect() }
        });
        // SAFETY: the caller vouches for the stream and the memory, within which the call has placed everything.
        unsafe {
            let gpu = self.compiler.gpu.on_foreign_stream(stream);
            gpu.fill(&Memory::foreign(workspace, call.zeroed_bytes), 0)?;
            self.mover.run(&gpu, &imports, None)?;
            for Phase { queue, places } in &call.phases {
                let storage = places.iter().copied().map(address).collect();
                queue.run(
                    &gpu,
                    &call.loaded,
                    &Addresses { storage, error_flag: call.error_flag.map_or(0, address) },
                )?;
            }
            self.mover.run(&gpu, &exports, guard.as_ref())
        }
    }
}

impl GpuCall {
    /// What each call borrows.
    pub fn workspace_bytes(&self) -> usize {
        self.zeroed_bytes.saturating_add(self.other_bytes)
    }

    /// Finds room for some storage, and notes the transfers that fill or empty it.
    fn place(&mut self, kind: Option<&BufferKind>, bytes: usize, is_workspace: bool) -> Place {
        match kind {
            Some(&BufferKind::Input(input)) => match self.signature.of_input(input)[..] {
                [(index, piece)] if piece.is_all_of(bytes) => Place::Input(index),
                _ => self.import(&[input], bytes),
            },
            Some(BufferKind::Weights(parts)) => self.import(parts, bytes),
            Some(&BufferKind::Output(output)) => match self.signature.of_output(output)[..] {
                [(index, piece)] if piece.is_all_of(bytes) => Place::Output(index),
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
        let covered: usize = pieces.iter().flatten().map(|(_, piece)| piece.held_bytes()).sum();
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
