//! Loop nests over large tensors, and their fusion.
//!
//! Nests with the same iterations run together, a strip at a time, so a matrix of state passes through the first cache
//! once in a step, however many operations it meets.

use std::collections::{HashSet, VecDeque};

use wavefold_ir::{Arena, DType, Layout, Reduction};

use super::code::{Fill, SlotId, Task};
use super::expression::{Function, Strided};
use super::layouts::{cuts, distinct, loops_through};
use super::slots::SlotSpec;
use super::strips::{Loop, StridedInstruction, StridedOperand, Strips};
use crate::kernels::{Direction, Formula, Reducing, Vectors};

/// A nest looks past so many other tasks for one to fuse with, which keeps the time for a long cell linear.
const MOST_PASSED: usize = 64;
/// Fusion must not cut the rows of a nest shorter than this.
const SHORTEST_ROW: usize = 16;

/// Work that has not been fused yet.
#[allow(clippy::large_enum_variant, reason = "nearly all are tasks")]
pub(super) enum Pending {
    Task(Task),
    Nest(Vec<Statement>),
}

/// One kernel of a nest. Its operands have an element for each iteration.
pub(super) struct Statement {
    pub operator: Operator,
    pub args: Vec<Strided>,
    pub out: Strided,
}

#[derive(Clone, Copy)]
pub(super) enum Operator {
    Map(Function),
    /// Of one argument or the product of two, over the iterations in which `out` stays in place. That has its own slot.
    Reduce(Reduction),
}

impl Statement {
    fn operands(&self) -> impl Iterator<Item = &Strided> {
        self.args.iter().chain([&self.out])
    }
}

impl Pending {
    fn slots(&self) -> Vec<SlotId> {
        match self {
            Self::Task(task) => task.slots(),
            Self::Nest(nest) => {
                nest.iter().flat_map(Statement::operands).map(|operand| operand.slot).collect()
            }
        }
    }

    fn results(&self) -> Vec<SlotId> {
        match self {
            Self::Task(task) => task.results(),
            Self::Nest(nest) => nest.iter().map(|statement| statement.out.slot).collect(),
        }
    }
}

/// The tasks of a routine, with nests fused and neighbouring instructions joined.
pub(super) fn tasks(pending: Vec<Pending>, slots: &Arena<SlotId, SlotSpec>, vectors: Vectors) -> Vec<Task> {
    let mut tasks = Vec::new();
    for work in fused(pending, slots) {
        match (work, tasks.last_mut()) {
            (
                Pending::Task(Task::Fused { instructions: more, .. }),
                Some(Task::Fused { instructions, .. }),
            ) => instructions.extend(more),
            (Pending::Task(task), _) => tasks.push(task),
            (Pending::Nest(nest), _) => tasks.push(Task::Strips(strips(&nest, vectors))),
        }
    }
    tasks
}

/// Each nest takes in the later ones that it can. The work between them moves before it, or after it if it needs it.
fn fused(pending: Vec<Pending>, slots: &Arena<SlotId, SlotSpec>) -> Vec<Pending> {
    let (mut waiting, mut done) = (VecDeque::from(pending), Vec::new());
    while let Some(first) = waiting.pop_front() {
        let mut written = HashSet::<_>::from_iter(first.results());
        let Pending::Nest(mut nest) = first else {
            done.push(first);
            continue;
        };
        let (mut before, mut after, mut late) = (Vec::new(), Vec::new(), HashSet::new());
        while before.len() + after.len() < MOST_PASSED
            && let Some(work) = waiting.pop_front()
        {
            let (used, results) = (work.slots(), work.results());
            let needs = |slots: &HashSet<SlotId>| used.iter().any(|slot| slots.contains(slot));
            match work {
                Pending::Nest(more) if !needs(&late) && can_fuse(&nest, &more, slots) => {
                    written.extend(results);
                    nest.extend(more);
                }
                work if needs(&late) || needs(&written) => {
                    late.extend(results);
                    after.push(work);
                }
                work => before.push(work),
            }
        }
        done.extend(fused(before, slots));
        done.push(Pending::Nest(nest));
        after.into_iter().rev().for_each(|work| waiting.push_front(work));
    }
    done
}

fn loops<'a>(statements: impl IntoIterator<Item = &'a Statement>) -> Option<Layout> {
    loops_through(
        statements.into_iter().flat_map(Statement::operands).flat_map(|operand| cuts(&operand.layout)),
    )
}

fn can_fuse(first: &[Statement], second: &[Statement], slots: &Arena<SlotId, SlotSpec>) -> bool {
    let iterations = first[0].out.layout.shape().elements();
    let width = |loops: Option<Layout>| loops.map(|loops| loops.shape().width());
    let args = || second.iter().flat_map(|statement| &statement.args);
    let is_ready = |arg: &Strided| {
        let mut writers = first.iter().filter(|statement| statement.out.slot == arg.slot);
        writers.all(|writer| writer.out == *arg && matches!(writer.operator, Operator::Map(_)))
    };
    let is_common = |arg: &Strided| {
        distinct(&arg.layout) == iterations
            && first.iter().flat_map(Statement::operands).any(|other| other == arg)
    };
    second[0].out.layout.shape().elements() == iterations
        && slots[first[0].out.slot].is_shared == slots[second[0].out.slot].is_shared
        && args().any(is_common)
        && args().all(is_ready)
        && width(loops(first.iter().chain(second)))
            .is_some_and(|both| both >= SHORTEST_ROW || width(loops(first)) == width(loops(second)))
}

/// Gives each statement the kernel that suits the two innermost loops.
fn strips(nest: &[Statement], vectors: Vectors) -> Strips {
    let mut loops = loops(nest).expect("the operands of a nest have loops in common");
    while loops.dimensions.len() < 2 {
        loops.dimensions.insert(0, (1, 0));
    }
    let operand = |Strided { slot, layout }: &Strided| {
        let Layout { start, dimensions } =
            loops.after(layout).expect("each loop lies within one of the operand's");
        StridedOperand {
            slot: *slot,
            start,
            strides: dimensions.iter().map(|&(_, stride)| stride).collect(),
            is_local: false,
        }
    };
    let row_kernel = |formula| (vectors.row_kernel)(formula).expect("fusion keeps to formulas with kernels");
    let (mut instructions, mut fills) = (Vec::new(), Vec::new());
    for statement in nest {
        let (mut args, out) = (Vec::from_iter(statement.args.iter().map(operand)), operand(&statement.out));
        let run = match statement.operator {
            Operator::Map(Function::Kernel(kernel)) => kernel,
            Operator::Map(Function::Formula(formula)) => row_kernel(formula),
            Operator::Reduce(how) => {
                let (op, of_products, elements) =
                    (how.combine(), args.len() == 2, distinct(&statement.out.layout));
                let is_one_row = elements * loops.shape().width() == loops.shape().elements()
                    && Strips::takes_whole_rows(&loops);
                let direction = match out.strides[..] {
                    [.., 0] if is_one_row => Some(Direction::Along),
                    [.., 0] => Some(Direction::AlongOnto),
                    [.., 0, _] => Some(Direction::Across),
                    _ => None,
                };
                if direction != Some(Direction::Along) {
                    fills.push(Fill {
                        slot: out.slot,
                        elements,
                        number: how.identity(DType::F32).float() as f32,
                    });
                }
                match direction {
                    Some(direction) => (vectors.reduction_kernel)(Reducing { op, of_products, direction }),
                    None => {
                        args.push(out.clone());
                        row_kernel(if of_products { Formula::PRODUCT_PLUS } else { Formula::Binary(op) })
                    }
                }
            }
        };
        let is_elementwise = matches!(statement.operator, Operator::Map(_));
        instructions.push(StridedInstruction { run, args, out, is_elementwise });
    }
    Strips {
        loops: loops.dimensions.iter().map(|&(length, _)| Loop { length, step: 1 }).collect(),
        fills,
        instructions,
    }
}
