//! A model's weights on a GPU: as given, as packed, and replaced.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use wavefold_codegen::Storage;
use wavefold_ir::nests::{BufferKind, Nests};
use wavefold_ir::program::InputId;

use super::loaded::Loaded;
use super::queue::{Addresses, Queue};
use super::replay::Replay;
use crate::Result;
use crate::cuda::{Gpu, Memory};

/// The weights as they were given.
pub(super) struct Weights {
    gpu: Gpu,
    buffers: HashMap<Storage, Memory>,
    /// Where each lies in those buffers. One that they lack gets memory of its own when it is replaced.
    places: HashMap<InputId, Vec<Memory>>,
    pub have_changed: bool,
}

/// A plan, with what it makes of the weights.
pub(super) struct Packed {
    pub loaded: Loaded,
    pub memory: HashMap<Storage, Memory>,
    /// Whether the weights have changed since.
    pub is_stale: bool,
}

/// The work that computes and packs the weights of one plan.
pub(super) struct Packing {
    pub replay: Replay,
    /// The replay refers to it.
    _workspace: Vec<Memory>,
}

impl Weights {
    pub fn upload<'w>(gpu: &Gpu, nests: &Nests, weights: &dyn Fn(InputId) -> &'w [f32]) -> Result<Self> {
        let (mut buffers, mut places) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (id, buffer) in nests.buffers.iter() {
            let BufferKind::Weights(parts) = &buffer.kind else { continue };
            let (memory, mut at) =
                (gpu.alloc(parts.iter().map(|&part| size_of_val(weights(part))).sum())?, 0);
            for &part in parts {
                let place = memory.part(at, size_of_val(weights(part)))?;
                gpu.upload(&place, 0, weights(part))?;
                at += place.bytes();
                places.entry(part).or_default().push(place);
            }
            buffers.insert(id.into(), memory);
        }
        Ok(Self { gpu: gpu.clone(), buffers, places, have_changed: false })
    }

    /// Queues copies of new values for some weights.
    pub fn replace(&mut self, given: &[(InputId, &Memory)]) -> Result<()> {
        self.have_changed = true;
        let mut copies = Vec::new();
        for &(input, source) in given {
            let places = match self.places.entry(input) {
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
        copies.iter().try_for_each(|(place, source)| self.gpu.copy(place, source))
    }

    pub fn download(&self, input: InputId) -> Result<Option<Vec<f32>>> {
        self.places.get(&input).map(|places| self.gpu.download(&places[0])).transpose()
    }

    pub fn bytes(&self) -> usize {
        self.buffers.values().map(Memory::bytes).sum()
    }

    /// The memory of some storage, if it holds weights as given or as packed.
    pub fn find<'a>(&'a self, packed: &'a Packed, storage: Storage) -> Option<&'a Memory> {
        self.buffers.get(&storage).or(packed.memory.get(&storage))
    }

    /// Fills what a plan that has just been compiled makes of the weights.
    pub fn pack(&self, loaded: Loaded, error_flag: u64) -> Result<Packed> {
        let mut memory = HashMap::new();
        for storage in loaded.plan.storage() {
            if loaded.plan.holds_weights(storage) && !self.buffers.contains_key(&storage) {
                memory.insert(storage, self.gpu.alloc(loaded.plan.bytes(storage, &loaded.tuned_for))?);
            }
        }
        let packed = Packed { loaded, memory, is_stale: false };
        let Packing { replay, _workspace } = self.packing(&packed, error_flag)?;
        replay.queue.run(&self.gpu, &packed.loaded, &replay.addresses)?;
        self.gpu.synchronize()?;
        Ok(packed)
    }

    pub fn packing(&self, packed: &Packed, error_flag: u64) -> Result<Packing> {
        let (loaded, mut workspace) = (&packed.loaded, Vec::new());
        let queue = Arc::new(Queue::of_packing(loaded)?);
        let addresses = queue.storage.iter().map(|&storage| match self.find(packed, storage) {
            Some(memory) => Ok(memory.address()),
            None => Ok(workspace
                .push_mut(self.gpu.zeros(loaded.plan.bytes(storage, &loaded.tuned_for))?)
                .address()),
        });
        let addresses = Addresses { storage: addresses.collect::<Result<_>>()?, error_flag };
        Ok(Packing { replay: Replay::new(queue, addresses), _workspace: workspace })
    }
}

impl Packed {
    pub fn bytes(&self) -> usize {
        self.memory.values().map(Memory::bytes).sum()
    }
}
