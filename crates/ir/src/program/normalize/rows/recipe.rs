//! How some elements of an operation's result are computed as one row, from some elements of its arguments.

use super::shapes::{Shapes, is_across_gates};
use crate::program::ValueId;
use crate::program::normalize::editor::{Editor, Operation};
use crate::program::normalize::selection::Selection;
use crate::{Op, Shape};

/// Weights are repeated to fill a row of up to this width.
const WIDEST_REPEAT: usize = 1 << 14;

pub(super) struct Recipe {
    /// None if the elements are those of its only ingredient. A binary operation combines any number, from the first.
    pub op: Option<Op>,
    pub ingredients: Vec<Ingredient>,
}

/// Some elements of a value that is no free view.
#[derive(Clone)]
pub(super) struct Ingredient {
    pub value: ValueId,
    pub selection: Selection,
    /// None for a row, which may be a scalar if it has one element.
    pub shape: Option<Shape>,
}

impl Ingredient {
    pub fn new(shapes: &Shapes, value: ValueId, selection: Selection, shape: Option<Shape>) -> Option<Self> {
        let (value, selection) = shapes.resolve(value, selection)?;
        Some(Self { value, selection, shape })
    }

    /// A value in its own shape.
    pub fn as_it_was(editor: &Editor, shapes: &Shapes, value: ValueId) -> Self {
        let shape = editor.shape(value);
        Self::new(shapes, value, Selection::whole(shape), Some(shape.clone()))
            .expect("a view is its own whole")
    }

    pub fn row(shapes: &Shapes, value: ValueId, selection: Selection) -> Option<Self> {
        let shape = Shape(vec![selection.len()]);
        Self::new(shapes, value, selection, Some(shape))
    }
}

impl Recipe {
    /// None if those elements cannot be computed by themselves.
    pub fn new(editor: &Editor, shapes: &Shapes, operation: &Operation, wanted: &Selection) -> Option<Self> {
        let Operation { result, op, args } = operation;
        let is_whole = *wanted == Selection::whole(editor.shape(*result));
        let whole_row = |&arg: &ValueId| Ingredient::row(shapes, arg, Selection::whole(editor.shape(arg)));
        let ingredients = match op {
            _ if op.is_elementwise() => {
                let each = args.iter().map(|&arg| beside(editor, shapes, arg, *result, wanted));
                each.collect::<Option<_>>()?
            }
            Op::MatMul if editor.is_weight(args[1]) => columns(editor, shapes, [args[0], args[1]], wanted)?,
            Op::MatMul if is_whole => {
                vec![whole_row(&args[0])?, Ingredient::as_it_was(editor, shapes, args[1])]
            }
            Op::Reduce(how) if is_across_gates(editor, op, args[0]) => {
                let (rows, width) = (editor.shape(args[0]).rows(), editor.shape(args[0]).width());
                let column = |at| {
                    Ingredient::row(shapes, args[0], wanted.after(&Selection::new(at, [(rows, width)]))?)
                };
                let ingredients = (0..width).map(column).collect::<Option<_>>()?;
                return Some(Self { op: Some(Op::Binary(how.combine())), ingredients });
            }
            Op::Reduce(_) if wanted.len() == 1 => {
                let (row, width) = (wanted.start(), editor.shape(args[0]).width());
                vec![Ingredient::row(shapes, args[0], Selection::range(row * width..(row + 1) * width))?]
            }
            Op::RunningSum { .. } | Op::ArgSort | Op::Gather | Op::Scatter { .. } if is_whole => {
                args.iter().map(whole_row).collect::<Option<_>>()?
            }
            _ => return None,
        };
        Some(Self { op: Some(op.clone()), ingredients })
    }
}

/// The elements of an elementwise operation's argument that face some of its result's.
fn beside(
    editor: &Editor,
    shapes: &Shapes,
    arg: ValueId,
    result: ValueId,
    wanted: &Selection,
) -> Option<Ingredient> {
    let facing = wanted.after(&Selection::broadcast(editor.shape(arg), editor.shape(result)))?;
    let (value, selection) = shapes.resolve(arg, facing)?;
    let selection = selection.without_uniform_repeats();
    let may_repeat = editor.is_weight(value) && selection.len() <= WIDEST_REPEAT;
    (may_repeat || !selection.has_repeats()).then_some(Ingredient { value, selection, shape: None })
}

/// The operand and the matrix that give some columns of a matmul: the same ones of some of its blocks.
fn columns(
    editor: &Editor,
    shapes: &Shapes,
    [operand, matrix]: [ValueId; 2],
    wanted: &Selection,
) -> Option<Vec<Ingredient>> {
    let [blocks, k, n] = editor.shape(matrix).as_matrix()?;
    let block = wanted.after(&Selection::new(0, [(blocks, 1), (n, 0)]))?;
    let column = wanted.after(&Selection::new(0, [(blocks, 0), (n, 1)]))?;
    let (count, step) = match *block.runs() {
        [] | [(_, 0)] => (1, 0),
        [(count, step)] | [(count, step), (_, 0)] if step > 0 => (count, step),
        _ => return None,
    };
    let within = match column.runs() {
        runs if count == 1 => runs,
        [first, rest @ ..] if *first == (count, 0) => rest,
        _ => return None,
    };
    let runs = [(count, step * k * n), (k, n)].into_iter().chain(within.iter().copied());
    let shape = Shape([count, k, wanted.len() / count][usize::from(count == 1)..].to_vec());
    Some(vec![
        Ingredient::row(shapes, operand, Selection::new(block.start() * k, [(count, step * k), (k, 1)]))?,
        Ingredient {
            value: matrix,
            selection: Selection::new(block.start() * k * n + column.start(), runs),
            shape: Some(shape),
        },
    ])
}
