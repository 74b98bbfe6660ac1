//! Finds the stages that only one side of a choice needs, as those of an ONNX If's branches. A call skips them when it
//! takes the other side. What they would have written then holds anything, and reaches only values that are not chosen.

use std::collections::{HashMap, HashSet};

use wavefold_ir::nests::{BufferId, BufferKind, Nest, NestId, Node, NodeId, Source};
use wavefold_ir::schedule::{Schedule, Stage};
use wavefold_ir::{Arena, DType, Op};

use super::views::Views;
use crate::compiler::loops::written;

/// One side of a choice.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Branch {
    /// A buffer of one number.
    pub switch: BufferId,
    /// Whether it is taken if that is not 0.
    pub when: bool,
}

/// In which calls a value is needed.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Never,
    Only(Branch),
    Always,
}

impl Need {
    fn add(&mut self, other: Self) {
        if *self == Self::Never {
            *self = other;
        } else if other != Self::Never && other != *self {
            *self = Self::Always;
        }
    }
}

/// The branch of each such stage, by its first nest. An earlier stage, or the caller, has set its switch.
pub(super) fn branches(schedule: &Schedule, views: &Views) -> HashMap<NestId, Branch> {
    let nests =
        |stage: &Stage| Vec::from_iter(stage.members().iter().map(|it| &schedule.nests.nests[it.nest]));
    let is_output = |kind: &BufferKind| matches!(kind, BufferKind::Output(_));
    let mut needs =
        schedule.nests.buffers.map(|it| if is_output(&it.kind) { Need::Always } else { Need::Never });
    let (mut found, mut written_later) = (HashMap::new(), HashSet::new());
    for stage in schedule.run.iter().rev() {
        let (nests, mut need) = (nests(stage), Need::Never);
        for buffer in nests.iter().flat_map(|nest| written(nest)) {
            need.add(needs[buffer]);
            written_later.insert(buffer);
        }
        let must_run = matches!(stage, Stage::Loop { .. })
            || nests.iter().any(|it| it.cell.values().any(Node::can_fail));
        match need {
            Need::Only(branch) if !must_run && !written_later.contains(&branch.switch) => {
                found.insert(stage.members()[0].nest, branch);
            }
            _ => need = Need::Always,
        }
        // What a stage reads of its own results is needed whenever it runs.
        let own = HashSet::<_>::from_iter(nests.iter().flat_map(|nest| written(nest)));
        let accesses = nests.iter().flat_map(|nest| nest.sources()).flat_map(Source::accesses);
        let read = accesses.map(|access| views.viewed(access.buffer));
        read.filter(|buffer| own.contains(buffer)).for_each(|buffer| needs[buffer].add(need));
        for nest in nests {
            let values = value_needs(nest, &needs, schedule, views);
            for (id, node) in nest.cell.iter() {
                for access in node.memory().into_iter().flat_map(Source::accesses) {
                    needs[views.viewed(access.buffer)].add(values[id]);
                }
            }
        }
    }
    found
}

fn value_needs(
    nest: &Nest,
    buffers: &Arena<BufferId, Need>,
    schedule: &Schedule,
    views: &Views,
) -> Arena<NodeId, Need> {
    let switch = |mut mask: NodeId| {
        while let Some(Op::Rearrange(_)) = nest.cell[mask].op() {
            mask = nest.cell[mask].args()[0];
        }
        let buffer = nest.cell[mask].source()?.as_access()?.buffer;
        let ty = &schedule.nests.buffers[buffer].ty;
        let is_single = ty.lists.is_empty() && ty.shape.elements() == 1 && ty.dtype == DType::F32;
        (is_single && views.get(buffer).is_none()).then_some(buffer)
    };
    let mut needs = nest.cell.map(|node| if node.can_fail() { Need::Always } else { Need::Never });
    nest.writes.iter().for_each(|write| needs[write.value].add(buffers[write.target.buffer]));
    for (id, node) in nest.cell.iter().rev() {
        let need = needs[id];
        match (node.op(), node.args()) {
            (Some(Op::Select), &[mask, yes, no])
                if need == Need::Always
                    && let Some(switch) = switch(mask) =>
            {
                needs[mask].add(need);
                needs[yes].add(Need::Only(Branch { switch, when: true }));
                needs[no].add(Need::Only(Branch { switch, when: false }));
            }
            (_, args) => args.iter().for_each(|&arg| needs[arg].add(need)),
        }
    }
    needs
}
