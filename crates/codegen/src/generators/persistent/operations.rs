//! What each element of a value needs of the value's arguments.

use wavefold_ir::nests::{Cell, NodeId, NodeKind};
use wavefold_ir::{Op, Reduction, Shape};

use super::index::{Index, Variable};

/// One element of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Element {
    pub node: NodeId,
    pub index: Index,
}

/// How a loop makes its outputs of their terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    /// Each has one term.
    Map,
    Reduce,
    /// An output is a row, and each of its terms gives an element.
    RunningSum {
        is_reversed: bool,
    },
    /// An output counts the elements that sort before it.
    Sort,
}

/// The points of a loop, for one row of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Space {
    pub form: Form,
    pub outputs: usize,
    pub terms: usize,
}

/// Where the rows of a tensor lie within wider ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Inset {
    pub width: usize,
    pub pitch: usize,
    pub start: usize,
}

impl Inset {
    pub fn place(self, index: &Index) -> Index {
        let (row, column) = index.divided(self.width);
        row * self.pitch + column + self.start
    }
}

impl Space {
    /// Of the loop that computes a value.
    pub fn of(cell: &Cell, id: NodeId) -> Self {
        let (node, outputs) = (&cell[id], cell[id].shape.elements());
        let width = node.args().first().map_or(1, |&arg| cell[arg].shape.width());
        let (form, outputs, terms) = match node.op() {
            Some(Op::Reduce(_) | Op::Scatter { .. }) if width > 1 => (Form::Reduce, outputs, width),
            Some(Op::MatMul) if matrix(cell, id)[1] > 1 => (Form::Reduce, outputs, matrix(cell, id)[1]),
            Some(&Op::RunningSum { is_reversed }) => {
                (Form::RunningSum { is_reversed }, outputs / width, width)
            }
            Some(Op::ArgSort) => (Form::Sort, outputs, width),
            _ => (Form::Map, outputs, 1),
        };
        Self { form, outputs, terms }
    }

    pub fn map(outputs: usize) -> Self {
        Self { form: Form::Map, outputs, terms: 1 }
    }

    pub fn output(self) -> Index {
        Index::of(Variable::Output, self.outputs)
    }

    pub fn term(self) -> Index {
        Index::of(Variable::Term, self.terms)
    }

    /// The element that a point computes, or contributes to.
    pub fn element(self) -> Index {
        match self.form {
            Form::RunningSum { .. } => self.output() * self.terms + self.term(),
            Form::Map | Form::Reduce | Form::Sort => self.output(),
        }
    }
}

/// The blocks of a matmul's matrix, with the rows and the columns of each.
pub(super) fn matrix(cell: &Cell, matmul: NodeId) -> [usize; 3] {
    cell[cell[matmul].args()[1]].shape.as_matrix().expect("verified")
}

/// How a value's terms are combined.
pub(super) fn reduction(cell: &Cell, id: NodeId) -> Reduction {
    match cell[id].op() {
        Some(&(Op::Reduce(how) | Op::Scatter { how, .. })) => how,
        _ => Reduction::Sum,
    }
}

/// Whether a value only takes elements of its argument.
pub(super) fn is_view(cell: &Cell, id: NodeId) -> bool {
    matches!(cell[id].op(), Some(Op::Rearrange(_) | Op::Slice { .. }))
}

/// Whether it takes all of them, in their order.
pub(super) fn is_reshape(cell: &Cell, id: NodeId) -> bool {
    let index = Space::of(cell, id).output();
    is_view(cell, id)
        && cell[cell[id].args()[0]].shape.elements() == cell[id].shape.elements()
        && arguments(cell, &Element { node: id, index: index.clone() })[0].index == index
}

/// The elements that an element is computed from or, if it has several terms, those of one term. A join has none,
/// since its parts are written into it.
pub(super) fn arguments(cell: &Cell, Element { node: id, index }: &Element) -> Vec<Element> {
    let (node, term) = (&cell[*id], Space::of(cell, *id).term());
    let (row, column) = index.divided(node.shape.width());
    let at = |arg: usize, index: Index| Element { node: node.args()[arg], index };
    let shape = |arg: usize| -> &Shape { &cell[node.args()[arg]].shape };
    // An argument that lacks leading dimensions repeats.
    let in_row = |arg: usize, column: Index| {
        let own_row = if shape(arg).rows() == node.shape.rows() {
            row.clone()
        } else {
            row.divided(shape(arg).rows()).1
        };
        at(arg, own_row * shape(arg).width() + column)
    };
    let op = match &node.kind {
        NodeKind::Op(op, _) => op,
        NodeKind::Lookup(_) => return vec![at(0, Index::default())],
        _ => return Vec::new(),
    };
    match op {
        Op::Constant(..) | Op::Columns(_) | Op::Concat => Vec::new(),
        Op::CustomGradient { .. } | Op::Matrix(..) => unreachable!("the generator takes no such cell"),
        Op::Rearrange(layout) => {
            let (mut rest, mut position) = (index.clone(), Index::default() + layout.start);
            for (dimension, &(length, stride)) in layout.dimensions.iter().enumerate().rev() {
                let (outer, own) =
                    if dimension == 0 { (Index::default(), rest) } else { rest.divided(length) };
                (rest, position) = (outer, position + own * stride);
            }
            vec![at(0, position)]
        }
        &Op::Slice { start, .. } => vec![in_row(0, column + start)],
        Op::Reduce(_) => vec![in_row(0, term)],
        Op::RunningSum { .. } => vec![at(0, index.clone())],
        Op::ArgSort => vec![at(0, index.clone()), in_row(0, term)],
        Op::Scatter { .. } => vec![in_row(0, term.clone()), in_row(1, term)],
        Op::Gather => {
            let named = in_row(1, column);
            let column = Variable::Column(named.node, named.index.clone().into());
            vec![in_row(0, Index::of(column, shape(0).width())), named]
        }
        Op::MatMul => {
            let [blocks, depth, columns] = matrix(cell, *id);
            let (block, column) =
                if blocks == 1 { (Index::default(), column) } else { column.divided(columns) };
            let inner = block * depth + term;
            vec![in_row(0, inner.clone()), at(1, inner * columns + column)]
        }
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::Check(_) => {
            let each = (0..node.args().len()).map(|arg| match shape(arg) {
                own if own.elements() == node.shape.elements() => at(arg, index.clone()),
                own if own.width() == 1 => in_row(arg, Index::default()),
                _ => in_row(arg, column.clone()),
            });
            each.collect()
        }
    }
}
