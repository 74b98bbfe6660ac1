//! The work that a kernel can do while it moves one head's row of an operand or a result, in one step.
//!
//! Each thread has eight neighbouring numbers of the row. So it can compute any value of which it needs as many
//! neighbours, or one number for the whole row. The threads of a row can also reduce it.

use std::collections::{BTreeSet, HashSet};

use wavefold_ir::nests::{Cell, NodeId, NodeKind};
use wavefold_ir::{DType, Decay, Layout, MatrixOperand, MatrixResult, MatrixStep, Op};

/// The numbers that one thread moves.
pub(crate) const OCTET: usize = 8;
/// The widths of the rows whose threads fill a power of two of a warp's lanes, without padding.
const REDUCIBLE: [usize; 3] = [32, 64, 128];

/// The results that one kernel has in one layout, and so can combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    Keys,
    Values,
    Scalars,
}

/// A value, and whether a row of its numbers is wanted rather than one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub node: NodeId,
    pub is_row: bool,
}

/// What a value needs of an argument, which the layout says the position of.
pub(crate) struct Taken {
    pub need: Need,
    pub layout: Layout,
}

/// The rows on one side of a matrix step's cell.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub cell: &'a Cell,
    pub width: usize,
}

/// What computing some value involves.
#[derive(Default)]
pub(crate) struct Work {
    pub results: BTreeSet<NodeId>,
    pub rows_read: usize,
    pub operations: usize,
    pub has_reductions: bool,
}

impl Side {
    /// None for the state.
    pub fn of(step: &MatrixStep, operand: MatrixOperand) -> Option<Self> {
        match operand {
            MatrixOperand::State => None,
            MatrixOperand::Value => Some(Self::Values),
            MatrixOperand::Strength => Some(Self::Scalars),
            MatrixOperand::Decay if step.decay != Decay::PerKey => Some(Self::Scalars),
            _ => Some(Self::Keys),
        }
    }

    /// Of a value that a matrix step gives.
    pub fn of_result(cell: &Cell, node: NodeId) -> Option<Self> {
        match cell[node].op()? {
            Op::Matrix(_, MatrixResult::Reading) => Some(Self::Values),
            Op::Matrix(step, MatrixResult::Gradient(operand)) => Self::of(step, *operand),
            _ => None,
        }
    }

    pub fn width(self, step: &MatrixStep) -> usize {
        match self {
            Self::Keys => step.keys,
            Self::Values => step.values,
            Self::Scalars => 1,
        }
    }
}

/// The operands of a cell's matrix step, and last the gradient of its reading if it goes backwards, as `Value`.
pub(crate) fn arguments(cell: &Cell) -> Option<Vec<(MatrixOperand, NodeId)>> {
    cell.values().find_map(|node| match &node.kind {
        NodeKind::Op(Op::Matrix(step, result), args) if *result != MatrixResult::Before => {
            let operands = step.operands().into_iter().chain([MatrixOperand::State, MatrixOperand::Value]);
            Some(operands.zip(args.iter().copied()).collect())
        }
        _ => None,
    })
}

impl Rows<'_> {
    /// Whether an operation may be among such work, given the width of its first argument.
    pub fn may_have(width: usize, op: &Op, argument_width: usize) -> bool {
        match op {
            Op::Reduce(_) => argument_width == width && REDUCIBLE.contains(&width),
            Op::Constant(..) | Op::Rearrange(_) | Op::Slice { .. } | Op::Concat => true,
            Op::Check(_) => false,
            _ => op.is_elementwise(),
        }
    }

    /// What a whole operand is to its kernel.
    pub fn whole(self, node: NodeId) -> Need {
        Need { node, is_row: self.width > 1 }
    }

    /// One for each argument. The layout for a part of a join is that of a row which repeats the part in all places.
    pub fn takes(self, Need { node, is_row }: Need) -> Option<Vec<Taken>> {
        let (own, NodeKind::Op(op, args)) = (&self.cell[node].shape, &self.cell[node].kind) else {
            return None;
        };
        let each = args.iter().map(|&arg| {
            let shape = &self.cell[arg].shape;
            Self::may_have(self.width, op, shape.width()).then_some(())?;
            let (start, dimensions) = match *op {
                Op::Rearrange(ref layout) => (layout.start, layout.dimensions.clone()),
                Op::Slice { start, width } => (start, vec![(own.rows(), shape.width()), (width, 1)]),
                Op::Concat => (0, vec![(own.rows(), shape.width()), (shape.width(), 1)]),
                Op::Reduce(_) => {
                    let layout = Layout { start: 0, dimensions: vec![(own.rows(), self.width)] };
                    return (!is_row).then_some(Taken { need: Need { node: arg, is_row: true }, layout });
                }
                _ => {
                    let across = (own.width(), usize::from(shape.width() > 1));
                    (0, vec![(own.rows() / shape.rows(), 0), (shape.rows(), shape.width()), across])
                }
            };
            let is_cut = *op == Op::Concat && is_row && !shape.width().is_multiple_of(self.width);
            let layout = (!is_cut).then_some(Layout { start, dimensions })?;
            Some(Taken { need: Need { node: arg, is_row: is_row && self.keeps_rows(&layout, arg)? }, layout })
        });
        each.collect()
    }

    /// Whether a layout takes rows of a value, rather than one number for each. None if it does neither.
    fn keeps_rows(self, layout: &Layout, value: NodeId) -> Option<bool> {
        let runs = layout.runs();
        let (&(length, stride), outer) = runs.split_last()?;
        (length.is_multiple_of(self.width) && stride <= 1).then_some(())?;
        // A load can start at any octet.
        let unit = if self.cell[value].source().is_some() { OCTET } else { self.width };
        let mut places = outer.iter().map(|&(_, stride)| stride).chain([layout.start]);
        let is_aligned = places.all(|it| it.is_multiple_of(unit));
        (stride == 0 || is_aligned).then_some(stride == 1)
    }

    /// Whether an argument is taken at the same head and sub-step, if both have one row or one number for each.
    pub fn is_own(self, user: Need, Taken { need, layout }: &Taken) -> bool {
        let width = |need: Need| if need.is_row { self.width } else { 1 };
        let count = self.cell[user.node].shape.elements() / width(user);
        let across = (width(user), usize::from(need.is_row));
        let own = Layout { start: 0, dimensions: vec![(count, width(*need)), across] };
        layout.takes_same(&own) && self.cell[need.node].shape.elements() == count * width(*need)
    }

    /// None if a kernel cannot compute it. It has the results of the matrix step only for its own head and sub-step.
    pub fn work(self, root: Need) -> Option<Work> {
        let (mut work, mut seen, mut waiting) = (Work::default(), HashSet::new(), vec![(root, true)]);
        while let Some((need, is_own)) = waiting.pop() {
            let node = &self.cell[need.node];
            if !seen.insert((need, is_own)) {
                continue;
            }
            (!need.is_row || node.dtype == DType::F32).then_some(())?;
            match &node.kind {
                NodeKind::Read(_) => {
                    (!need.is_row || node.shape.elements().is_multiple_of(OCTET)).then_some(())?;
                    work.rows_read += usize::from(need.is_row);
                }
                NodeKind::Op(Op::Matrix(..), _) => {
                    (is_own && need == self.whole(need.node)).then_some(())?;
                    work.results.insert(need.node);
                }
                NodeKind::Op(op, _) => {
                    Self::may_have(self.width, op, self.width).then_some(())?;
                    work.has_reductions |= matches!(op, Op::Reduce(_));
                    work.operations += usize::from(op.is_elementwise());
                    let stays = |taken: &Taken| is_own && *op != Op::Concat && self.is_own(need, taken);
                    waiting.extend(self.takes(need)?.iter().map(|taken| (taken.need, stays(taken))));
                }
                _ => return None,
            }
        }
        Some(work)
    }

    /// The side of the results that a value is made of, or else that of the values, and what it is to the kernel there.
    pub fn of_stored(cell: &Cell, step: &MatrixStep, node: NodeId) -> Option<(Side, Need, Work)> {
        [Side::Keys, Side::Values, Side::Scalars].into_iter().find_map(|side| {
            let (width, count) = (side.width(step), step.heads * step.sub_steps);
            let elements = cell[node].shape.elements();
            (elements == count * width || elements == count).then_some(())?;
            let need = Need { node, is_row: elements > count };
            let work = Rows { cell, width }.work(need)?;
            let suits = work.results.iter().all(|&result| Side::of_result(cell, result) == Some(side));
            (suits && (side == Side::Values || !work.results.is_empty())).then_some((side, need, work))
        })
    }
}
