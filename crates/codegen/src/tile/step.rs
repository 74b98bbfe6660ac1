//! What one step of a nest reads, carries and stores.

use wavefold_ir::nests::{Access, Cell, NestId, Nests, NodeId, NodeKind, Pin, Source, Write};
use wavefold_ir::schedule::Member;
use wavefold_ir::{Affine, ensure};

/// A cell with its states and stores.
#[derive(Clone)]
pub(crate) struct Step {
    pub member: Member,
    pub cell: Cell,
    pub states: Vec<State>,
    pub stores: Vec<Store>,
    /// Whether it only serves gradients, as far as can be told.
    pub is_backward: bool,
}

/// A carry along time.
#[derive(Clone)]
pub(crate) struct State {
    pub read: NodeId,
    pub next: NodeId,
    pub initial: Origin,
}

/// The memory that a load reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Source(Source),
    Checkpoint(Checkpoint),
}

/// What is kept of a forward pass's state: its value at every few steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Checkpoint {
    pub nest: NestId,
    /// The carry's read.
    pub read: NodeId,
}

#[derive(Clone)]
pub(crate) struct Store {
    pub value: NodeId,
    pub target: Target,
    /// Whether it is of a state, and happens once that has taken its last step.
    pub is_final: bool,
}

/// The memory that a store writes.
#[derive(Clone)]
pub(crate) enum Target {
    Buffer { access: Access, only_at: Vec<Pin> },
    Checkpoint(Checkpoint),
}

impl State {
    /// Whether it belongs to a forward pass that is taken again from its checkpoints.
    pub fn is_replayed(&self) -> bool {
        matches!(self.initial, Origin::Checkpoint(_))
    }
}

impl Step {
    /// Fails, in words that follow "because", unless each point needs only the carries of the step before.
    pub fn new(nests: &Nests, member: &Member) -> Result<Self, String> {
        let nest = &nests.nests[member.nest];
        ensure!(member.free_axes().all(|axis| member.normal[axis] == 0), "it has layers");
        let is_flat = |kind: &NodeKind| !matches!(kind, NodeKind::ListReduction(..) | NodeKind::Position);
        ensure!(nest.cell.values().all(|node| is_flat(&node.kind)), "it sums or counts over a list");

        let carries = nest.carries.iter().filter(|it| Some(it.axis) == member.sweep && it.distance == 1);
        let carries = Vec::from_iter(carries);
        // Its own results are ready if an earlier turn of a loop around the stage has written them.
        let is_ready = |access: &Access| {
            let is_earlier = |(written, read): (&Affine, &Affine)| {
                let turn = written.as_axis().filter(|axis| member.bound.contains(axis));
                read.as_shifted_axis().is_some_and(|(axis, shift)| Some(axis) == turn && shift < 0)
            };
            let mut own = nest.writes.iter().filter(|write| write.target.buffer == access.buffer);
            own.all(|write| write.target.index.iter().zip(&access.index).any(is_earlier))
        };
        for (id, node) in nest.cell.iter() {
            let initial = carries.iter().find(|carry| carry.read == id).map(|carry| &carry.initial);
            let is_plain = initial.or(node.memory()).is_none_or(|source| source.accesses().all(is_ready));
            ensure!(is_plain, "a step reads more than the step before it has left");
        }

        let readers = nests.readers();
        let is_wanted = |write: &&Write| {
            let buffer = write.target.buffer;
            let only_carries = readers[buffer].iter().all(|reader| {
                let mut own =
                    carries.iter().filter(|it| reader.nest == member.nest && it.read == reader.node);
                own.any(|carry| carry.initial.accesses().all(|access| access.buffer != buffer))
            });
            !nests.is_temporary(buffer) || !only_carries
        };
        let last = member.sweep.map(|time| (time, Affine::from(nest.axes[time].extent) - 1));
        let stores = nest.writes.iter().filter(is_wanted).map(|write| {
            let (mut access, mut only_at) = (write.target.clone(), write.only_at.clone());
            let carry = carries.iter().find(|carry| carry.next == write.value);
            let ending = carry.zip(last.as_ref().filter(|last| only_at.contains(last)));
            if let Some((_, last)) = ending {
                only_at.retain(|pin| pin != last);
                access = access.substitute(&wavefold_ir::replacing(last.0, last.1.clone()));
            }
            Store {
                value: ending.map_or(write.value, |(carry, _)| carry.read),
                target: Target::Buffer { access, only_at },
                is_final: ending.is_some(),
            }
        });
        let states = carries.iter().map(|carry| State {
            read: carry.read,
            next: carry.next,
            initial: Origin::Source(carry.initial.clone()),
        });
        Ok(Self {
            member: member.clone(),
            cell: nest.cell.clone(),
            states: states.collect(),
            stores: stores.collect(),
            is_backward: nests.is_gradient && !nests.sides().forward.contains(&member.nest),
        })
    }

    /// Whether a source differs from step to step.
    pub fn varies_in_time(&self, source: &Source) -> bool {
        self.member.sweep.is_some_and(|time| source.axes().contains(&time))
    }

    /// Whether a load differs among the points of one step, which are its *rows*.
    pub fn varies_by_row(&self, origin: &Origin) -> bool {
        let Origin::Source(source) = origin else { return true };
        let axes = source.axes();
        self.member.free_axes().any(|axis| axes.contains(&axis))
    }
}
