//! A model's weights on a GPU: as given, as packed, and replaced.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use wavefold_codegen::Storage;
use wavefold_ir::nests::{BufferId, BufferKind, Nests};
use wavefold_ir::program::InputId;

use super::Executor;
use super::loaded::Loaded;
use super::queue::Queue;
use crate::Result;
use crate::cuda::{Gpu, Memory};

/// The weights as they were given.
pub(super) struct Weights {
    pub buffers: HashMap<BufferId, Memory>,
    /// Where each lies in those buffers. One that they lack gets memory of its own when it is replaced.
    places: HashMap<InputId, Vec<Memory>>,
    have_changed: bool,
}

/// The work that computes and packs the weights of one plan.
pub(super) struct Packing {
    queue: Queue,
    /// The queue refers to it.
    _workspace: Vec<Memory>,
}

impl Weights {
    pub fn upload<'w>(gpu: &Gpu, nests: &Nests, weights: &dyn Fn(InputId) -> &'w [f32]) -> Result<Self> {
        let mut uploaded = Self { buffers: HashMap::new(), places: HashMap::new(), have_changed: false };
        for (id, buffer) in nests.buffers.iter() {
            let BufferKind::Weights(parts) = &buffer.kind else { continue };
            let (memory, mut at) =
                (gpu.alloc(parts.iter().map(|&part| size_of_val(weights(part))).sum())?, 0);
            for &part in parts {
                let place = memory.part(at, size_of_val(weights(part)))?;
                gpu.upload(&place, 0, weights(part))?;
                at += place.bytes();
                uploaded.places.entry(part).or_default().push(place);
            }
            uploaded.buffers.insert(id, memory);
        }
        Ok(uploaded)
    }
}

impl Executor {
    /// Queues copies of new values for some weights, each of its own size. The next call packs them.
    pub fn set_weights(&mut self, given: &[(InputId, &Memory)]) -> Result<()> {
        if !std::mem::replace(&mut self.weights.have_changed, true) && self.ranges.forget_weights() {
            self.unbind();
            self.loaded.clear();
        }
        let mut copies = Vec::new();
        for &(input, source) in given {
            let places = match self.weights.places.entry(input) {
                Entry::Occupied(places) => places.into_mut(),
                Entry::Vacant(none) => none.insert(vec![self.gpu.alloc(source.bytes())?]),
            };
            copies.extend(places.iter().map(|place| (place.clone(), source.clone())));
        }
        // The layers of a stack take one copy, if their new values also lie side by side.
        copies.sort_by_key(|(place, _)| place.address());
        copies.dedup_by(|next, copy| {
            copy.0.join(&next.0).zip(copy.1.join(&next.1)).map(|joined| *copy = joined).is_some()
        });
        self.loaded.iter_mut().for_each(|loaded| loaded.is_stale = true);
        copies.iter().try_for_each(|(place, source)| self.gpu.copy(place, source))
    }

    /// The present values of a weight. None if no call needs it and it has never been replaced.
    pub fn download_weight(&self, input: InputId) -> Result<Option<Vec<f32>>> {
        self.weights.places.get(&input).map(|places| self.gpu.download(&places[0])).transpose()
    }

    /// Fills what a plan that has just been compiled makes of the weights.
    pub(super) fn pack_weights(&self, mut loaded: Loaded) -> Result<Loaded> {
        for storage in loaded.plan.storage() {
            let is_uploaded =
                matches!(storage, Storage::Buffer(buffer) if self.weights.buffers.contains_key(&buffer));
            if loaded.plan.holds_weights(storage) && !is_uploaded {
                loaded
                    .weights
                    .insert(storage, self.gpu.alloc(loaded.plan.bytes(storage, &loaded.tuned_for))?);
            }
        }
        let packing = self.packing_of(&loaded)?;
        packing.queue.run_directly(&self.gpu, &loaded)?;
        self.gpu.synchronize()?;
        Ok(loaded)
    }

    /// Queues the same again for the plan in use, if the weights have changed since.
    pub(super) fn repack_weights(&mut self) -> Result<()> {
        let Some(loaded) = self.loaded.last().filter(|loaded| loaded.is_stale) else { return Ok(()) };
        let packing = self.packing.take().map_or_else(|| self.packing_of(loaded), Ok)?;
        self.packing.insert(packing).queue.run(&self.gpu, loaded)?;
        self.loaded.last_mut().expect("it was stale").is_stale = false;
        Ok(())
    }

    fn packing_of(&self, loaded: &Loaded) -> Result<Packing> {
        let sizes = &loaded.tuned_for;
        let (commands, mut addresses): (_, HashMap<_, _>) =
            (loaded.plan.preparation(sizes), self.weight_addresses(loaded).collect());
        let mut workspace = Vec::new();
        for storage in loaded.plan.addressed_by(&commands) {
            if let Entry::Vacant(address) = addresses.entry(storage) {
                let memory = self.gpu.alloc(loaded.plan.bytes(storage, sizes))?;
                self.gpu.fill(&memory, 0)?;
                address.insert(memory.address());
                workspace.push(memory);
            }
        }
        let queue = Queue::new(loaded, commands, sizes, addresses, self.alarm.address())?;
        Ok(Packing { queue, _workspace: workspace })
    }

    pub(super) fn weight_addresses<'s>(
        &'s self,
        loaded: &'s Loaded,
    ) -> impl Iterator<Item = (Storage, u64)> + 's {
        let given =
            self.weights.buffers.iter().map(|(&buffer, memory)| (Storage::Buffer(buffer), memory.address()));
        given.chain(loaded.weights.iter().map(|(&storage, memory)| (storage, memory.address())))
    }
}
