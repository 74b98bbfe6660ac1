//! Multiplies by the weights in a matrix that data change, without making that matrix.
//!
//! ```text
//! x·(W * row)      =>    (x·W) * row          x·(W * column)      =>    (x * column)·W
//! x·(W + M)        =>    x·W + x·M            x·(column * row)    =>    sum(x * column) * row
//! ```

use super::editor::{Editor, Operation};
use super::selection::Selection;
use crate::program::ValueId;
use crate::{Binary, Op, Reduction, Shape};

/// A matrix of fewer numbers is cheap to make.
const SMALLEST_MATRIX: usize = 256;
/// How many operations a matrix may be made by.
const DEEPEST: usize = 4;

/// A matrix `[k, n]`, as what it is made from.
enum Matrix {
    Weights(Part),
    /// One number for each of its rows, which is the same in all columns.
    Column(Part),
    Row(Part),
    Product(Box<[Matrix; 2]>),
    Sum(Box<[Matrix; 2]>),
}

struct Part {
    tensor: ValueId,
    selection: Selection,
}

pub(super) fn factor(editor: &mut Editor, operation: &Operation) -> Option<ValueId> {
    let (Op::MatMul, &[left, right]) = (&operation.op, &operation.args[..]) else { return None };
    let (shape, [blocks, k, n]) = (editor.shape(operation.result).clone(), editor.shape(right).as_matrix()?);
    (blocks == 1 && editor.ty(operation.result).dtype.is_float()).then_some(())?;
    let (row, matrix, lengths, order) = match (shape.rows(), n) {
        (1, _) => (left, right, [k, n], Selection::range(0..k * n)),
        (rows, 1) => (right, left, [k, rows], Selection::new(0, [(k, 1), (rows, k)])),
        _ => return None,
    };
    let has_data_on_both_sides = !editor.is_weight(row) && !editor.is_weight(matrix);
    (has_data_on_both_sides && editor.elements(matrix) >= SMALLEST_MATRIX).then_some(())?;
    let matrix = Matrix::new(editor, matrix, order, lengths, DEEPEST).filter(Matrix::has_weights)?;
    let row = editor.reshape(row, &Shape(vec![lengths[0]]));
    let product = matrix.multiply(editor, row, lengths);
    let width = editor.elements(product);
    Some(editor.take(product, Selection::new(0, [(lengths[1], usize::from(width > 1))]), &shape))
}

impl Matrix {
    fn new(
        editor: &Editor,
        value: ValueId,
        order: Selection,
        [k, n]: [usize; 2],
        depth: usize,
    ) -> Option<Self> {
        let (tensor, selection) = editor.through_views(value, order);
        let first_row = Selection::range(0..n).after(&selection)?;
        let first_column = Selection::new(0, [(k, n)]).after(&selection)?;
        let runs = |first: &[(usize, usize)], second: &[(usize, usize)]| {
            Selection::new(selection.start(), first.iter().chain(second).copied())
        };
        if selection == runs(&[(k, 0)], first_row.runs()) {
            return Some(Self::Row(Part { tensor, selection: first_row }));
        } else if selection == runs(first_column.runs(), &[(n, 0)]) {
            return Some(Self::Column(Part { tensor, selection: first_column }));
        } else if editor.is_weight(tensor) {
            return Some(Self::Weights(Part { tensor, selection }));
        }
        let Operation { op, args, .. } =
            editor.operation(tensor).filter(|it| matches!(it.op, Op::Binary(_)))?;
        let [a, b] = [args[0], args[1]].map(|arg| {
            let facing = selection.after(&Selection::broadcast(editor.shape(arg), editor.shape(tensor)))?;
            Self::new(editor, arg, facing, [k, n], depth.checked_sub(1)?)
        });
        match (op, a?, b?) {
            (Op::Binary(Binary::Add), a, b) => Some(Self::Sum([a, b].into())),
            (Op::Binary(Binary::Mul), other, vector @ (Self::Row(_) | Self::Column(_)))
            | (Op::Binary(Binary::Mul), vector @ (Self::Row(_) | Self::Column(_)), other) => {
                Some(Self::Product([other, vector].into()))
            }
            _ => None,
        }
    }

    fn has_weights(&self) -> bool {
        match self {
            Self::Weights(_) => true,
            Self::Column(_) | Self::Row(_) => false,
            Self::Product(parts) | Self::Sum(parts) => parts.iter().any(Self::has_weights),
        }
    }

    /// A row times it. That has one column if all are equal.
    fn multiply(&self, editor: &mut Editor, row: ValueId, lengths: [usize; 2]) -> ValueId {
        let sum = |editor: &mut Editor, terms| editor.apply(Op::Reduce(Reduction::Sum), &[terms]);
        match self {
            Self::Weights(Part { tensor, selection }) => {
                let matrix = editor.take(*tensor, selection.clone(), &Shape(lengths.into()));
                editor.apply(Op::MatMul, &[row, matrix])
            }
            Self::Column(column) => {
                let terms = column.times(editor, row);
                sum(editor, terms)
            }
            Self::Row(own) => {
                let total = sum(editor, row);
                own.times(editor, total)
            }
            Self::Sum(parts) => {
                let [a, b] = parts.each_ref().map(|part| part.multiply(editor, row, lengths));
                editor.binary(Binary::Add, a, b)
            }
            Self::Product(parts) => match &**parts {
                [other, Self::Column(column)] => {
                    let scaled = column.times(editor, row);
                    other.multiply(editor, scaled, lengths)
                }
                [other, Self::Row(own)] => {
                    let product = other.multiply(editor, row, lengths);
                    own.times(editor, product)
                }
                _ => unreachable!("a product's second factor is a vector"),
            },
        }
    }
}

impl Part {
    fn times(&self, editor: &mut Editor, other: ValueId) -> ValueId {
        let selection = self.selection.clone().without_uniform_repeats();
        let vector = editor.take(self.tensor, selection.clone(), &Shape(vec![selection.len()]));
        editor.binary(Binary::Mul, other, vector)
    }
}
