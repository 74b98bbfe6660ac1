//! Has a backward pass compute again the large values that its forward pass would save for it.
//!
//! ```text
//! forward:   S = S * decay + outer(k, v);   saved[t] <- S            every few steps: checkpoint <- S
//! backward:  S = saved[t];   dq = S @ dy                       =>    from a checkpoint: S = S * decay + outer(k, v)
//!                                                                    dq = S @ dy
//! ```
//!
//! Small values that the forward pass saves are still read, so most of its reductions are not repeated.
//!
//! The backward nest of the new schedule lists all that the replay reads, so that the verifier and the assignment of
//! buffers keep that alive. The large values stay in it as their meaning, but no kernel addresses their buffers.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use wavefold_ir::nests::{Access, Buffer, BufferId, BufferKind, Cell, Node, NodeId, NodeKind, Source, Write};
use wavefold_ir::schedule::{Member, Schedule, Stage, Wavefront};
use wavefold_ir::{Affine, Binary, Op, Type, Verify};

use super::step::{Checkpoint, Origin, State, Step, Store, Target};

/// A saved value is large if it has this many times the numbers of any input of its step.
const LARGE: usize = 8;

/// Two steps that keep only checkpoints between them.
pub(crate) struct Replay {
    pub forward: Step,
    pub backward: Step,
    pub schedule: Schedule,
}

impl Replay {
    /// None unless the member reads large values that one earlier recurrence saves for it alone, last step first.
    /// In a loop over layers, it also takes the last layer first.
    pub fn new(schedule: &Schedule, member: &Member) -> Option<Self> {
        let nests = &schedule.nests;
        let backward = Step::new(nests, member).ok()?;
        nests.chunks_of(member.nest).is_none().then_some(())?;
        schedule.run.iter().flat_map(wavefronts).find_map(|wavefront| {
            let [earlier] = &wavefront.members[..] else { return None };
            let is_alike = earlier.nest != member.nest
                && (earlier.sweep, &earlier.bound) == (Some(member.sweep?), &member.bound)
                && nests.nests[earlier.nest].extents() == nests.nests[member.nest].extents();
            is_alike.then_some(())?;
            Merger::new(schedule, Step::new(nests, earlier).ok()?, &backward)?.merge()
        })
    }
}

fn wavefronts(stage: &Stage) -> Vec<&Wavefront> {
    match stage {
        Stage::Wavefront(wavefront) => vec![wavefront],
        Stage::Loop { body, .. } => body.iter().flat_map(wavefronts).collect(),
    }
}

struct Merger<'a> {
    schedule: Schedule,
    forward: Step,
    backward: &'a Step,
    /// The forward value in each buffer that is saved at every point.
    saved: BTreeMap<BufferId, NodeId>,
    /// Those that will not be.
    dropped: BTreeSet<BufferId>,
    cell: Cell,
    /// The forward values in the new cell.
    copies: HashMap<NodeId, NodeId>,
    /// The forward states that are replayed, by their position.
    replayed: Vec<usize>,
}

impl<'a> Merger<'a> {
    fn new(schedule: &Schedule, forward: Step, backward: &'a Step) -> Option<Self> {
        let nests = &schedule.nests;
        let here = Affine::identity(nests.nests[forward.member.nest].axes.len());
        let saved = forward.stores.iter().filter_map(|store| {
            let Target::Buffer { access, only_at } = &store.target else { return None };
            let is_export = nests.buffers[access.buffer].kind == BufferKind::Export
                && schedule.rings[access.buffer].is_none();
            (is_export && access.index == here && only_at.is_empty()).then_some((access.buffer, store.value))
        });
        let saved = BTreeMap::from_iter(saved);
        let inputs = forward.cell.iter().filter(|(id, node)| {
            node.source().is_some_and(|source| forward.varies_in_time(source))
                && forward.states.iter().all(|state| state.read != *id)
        });
        let largest_input = inputs.map(|(_, node)| node.shape.elements()).max().unwrap_or(1);
        let readers = nests.readers();
        let only_reader = |buffer: BufferId| {
            let nest = readers[buffer].first()?.nest;
            let is_large = nests.buffers[buffer].ty.shape.elements() >= LARGE * largest_input;
            (is_large && readers[buffer].iter().all(|reader| reader.nest == nest)).then_some(nest)
        };
        // A forward pass keeps checkpoints for one backward pass only.
        let mut others =
            saved.keys().filter_map(|&it| only_reader(it)).filter(|&it| it != backward.member.nest);
        // The gradient of a maximum finds it by equality, which a value that is computed again may just miss.
        let mut equalities =
            backward.cell.values().filter(|node| node.op() == Some(&Op::Binary(Binary::Equal)));
        if others.any(|nest| !nests.nests[nest].carries.is_empty())
            || equalities.any(|node| node.shape.elements() >= LARGE * largest_input)
        {
            return None;
        }
        let is_dropped = |&buffer: &BufferId| only_reader(buffer) == Some(backward.member.nest);
        let dropped = BTreeSet::from_iter(saved.keys().copied().filter(is_dropped));
        let (cell, copies, replayed) = Default::default();
        (!dropped.is_empty()).then(|| Self {
            schedule: schedule.clone(),
            forward,
            backward,
            saved,
            dropped,
            cell,
            copies,
            replayed,
        })
    }

    /// A source of the forward pass, as the backward pass reads it.
    fn mirrored(&self, source: &Source) -> Source {
        let Member { nest, sweep, bound, .. } = &self.forward.member;
        source.substitute(&|axis| {
            let last = Affine::from(self.schedule.nests.nests[*nest].axes[axis].extent) - 1;
            if Some(axis) == *sweep || bound.contains(&axis) {
                last - Affine::axis(axis)
            } else {
                Affine::axis(axis)
            }
        })
    }

    /// Each read by which the backward pass can get a forward value from a saved buffer.
    fn reads_of(&self, buffer: BufferId) -> Vec<(NodeId, Source)> {
        let nest = &self.schedule.nests.nests[self.forward.member.nest];
        let here = Source::At(Access { buffer, index: Affine::identity(nest.axes.len()) });
        let carries = nest.carries.iter().filter(|carry| carry.next == self.saved[&buffer]).map(|carry| {
            let source = nest.cell[carry.read].source().expect("carries are read");
            let from_saved = source.redirect(&mut |access| {
                let buffer = if access.buffer == carry.buffer { buffer } else { access.buffer };
                Source::At(Access { buffer, ..access.clone() })
            });
            (carry.read, from_saved)
        });
        let all = [(self.saved[&buffer], here)].into_iter().chain(carries);
        all.map(|(value, source)| (value, self.mirrored(&source))).collect()
    }

    fn merge(mut self) -> Option<Replay> {
        let backward = self.backward;
        let is_read = |source: &Source| backward.cell.values().any(|node| node.source() == Some(source));
        let (mut recalled, mut recomputed) = (HashMap::new(), HashMap::new());
        for &buffer in self.saved.keys() {
            for (value, source) in self.reads_of(buffer) {
                if self.dropped.contains(&buffer) {
                    recomputed.insert(source, value);
                } else if is_read(&source) || self.forward.states.iter().any(|state| state.read == value) {
                    recalled.insert(value, source);
                }
            }
        }
        let wanted = backward.cell.values().filter_map(|node| recomputed.get(node.source()?));
        self.copy_forward(wanted.copied().collect(), &recalled);
        self.list_reads()?;

        let mut new_ids = HashMap::new();
        for (id, node) in self.backward.cell.iter() {
            let new_id = match node.source().and_then(|source| recomputed.get(source)) {
                Some(value) => self.copies[value],
                None => {
                    let mut accesses = node.memory().into_iter().flat_map(Source::accesses);
                    accesses.all(|access| !self.dropped.contains(&access.buffer)).then_some(())?;
                    self.cell.push(node.renumbered(|arg| new_ids[&arg]))
                }
            };
            new_ids.insert(id, new_id);
        }
        Some(self.finish(&new_ids))
    }

    /// Copies some forward values, and all that they need but for what is `recalled` from memory.
    fn copy_forward(&mut self, mut waiting: Vec<NodeId>, recalled: &HashMap<NodeId, Source>) {
        let mut needed = BTreeSet::new();
        while let Some(value) = waiting.pop() {
            if needed.insert(value) && !recalled.contains_key(&value) {
                waiting.extend(self.forward.cell[value].args());
                let state = self.forward.states.iter().position(|state| state.read == value);
                waiting.extend(state.map(|state| self.forward.states[state].next));
                self.replayed.extend(state);
            }
        }
        for value in needed {
            let node = &self.forward.cell[value].clone();
            let copy = match (recalled.get(&value).cloned().or_else(|| self.kept(value)), &node.kind) {
                (Some(source), _) => self.cell.push(Node { kind: NodeKind::Read(source), ..node.clone() }),
                // The forward pass has made it.
                (None, NodeKind::Op(Op::Check(_), args)) => self.copies[&args[0]],
                (None, _) => {
                    let mut node = node.renumbered(|arg| self.copies[&arg]);
                    match &mut node.kind {
                        NodeKind::Read(source) => *source = self.mirrored(source),
                        NodeKind::Lookup(lookup) => lookup.source = self.mirrored(&lookup.source),
                        _ => {}
                    }
                    self.cell.push(node)
                }
            };
            self.copies.insert(value, copy);
        }
    }

    /// Saves an input that lies in a ring, which is overwritten before the backward pass. Returns how that reads it.
    fn kept(&mut self, value: NodeId) -> Option<Source> {
        let (node, Schedule { nests, rings, .. }) = (&self.forward.cell[value], &mut self.schedule);
        self.forward.states.iter().all(|state| state.read != value).then_some(())?;
        let ring = node.source()?.accesses().find(|access| rings[access.buffer].is_some())?.buffer;
        let nest = &mut nests.nests[self.forward.member.nest];
        let buffer = nests.buffers.push(Buffer {
            name: format!("{} kept", nests.buffers[ring].name),
            ty: Type { lists: nest.extents(), shape: node.shape.clone(), dtype: node.dtype },
            kind: BufferKind::Export,
            may_round: false,
        });
        rings.push(None);
        let access = Access { buffer, index: Affine::identity(nest.axes.len()) };
        nest.writes.push(Write { value, target: access.clone(), only_at: Vec::new() });
        let target = Target::Buffer { access: access.clone(), only_at: Vec::new() };
        self.forward.stores.push(Store { value, target, is_final: false });
        Some(self.mirrored(&Source::At(access)))
    }

    /// Adds the reads of the copied values to the backward nest. None if the schedule cannot have them.
    fn list_reads(&mut self) -> Option<()> {
        let states =
            Vec::from_iter(self.replayed.iter().map(|&it| self.copies[&self.forward.states[it].read]));
        let nests = &mut self.schedule.nests;
        for (_, node) in self.cell.iter().filter(|(id, _)| !states.contains(id)) {
            match &node.kind {
                NodeKind::Read(_) => _ = nests.nests[self.backward.member.nest].cell.push(node.clone()),
                // Only what the caller gives is sure to last without being listed.
                NodeKind::Lookup(lookup) => {
                    let mut kinds = lookup.source.accesses().map(|access| &nests.buffers[access.buffer].kind);
                    kinds
                        .all(|kind| matches!(kind, BufferKind::Input(_) | BufferKind::Weights(_)))
                        .then_some(())?;
                }
                _ => {}
            }
        }
        self.schedule.verify().ok()
    }

    fn finish(self, new_ids: &HashMap<NodeId, NodeId>) -> Replay {
        let Self { schedule, mut forward, backward, dropped, cell, copies, replayed, .. } = self;
        let mut backward = Step { cell, ..backward.clone() };
        backward.stores.iter_mut().for_each(|store| store.value = new_ids[&store.value]);
        for state in &mut backward.states {
            (state.read, state.next) = (new_ids[&state.read], new_ids[&state.next]);
        }
        forward.stores.retain(
            |store| !matches!(&store.target, Target::Buffer { access, .. } if dropped.contains(&access.buffer)),
        );
        for State { read, next, .. } in replayed.into_iter().map(|state| &forward.states[state]) {
            let checkpoint = Checkpoint { nest: forward.member.nest, read: *read };
            let initial = Origin::Checkpoint(checkpoint);
            backward.states.push(State { read: copies[read], next: copies[next], initial });
            forward.stores.push(Store {
                value: *read,
                target: Target::Checkpoint(checkpoint),
                is_final: false,
            });
        }
        Replay { forward, backward, schedule }
    }
}
