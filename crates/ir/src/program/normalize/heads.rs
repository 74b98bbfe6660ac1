//! Makes one matmul by blocks of a list of heads, each of which has its own part of a row and its own matrix.
//!
//! ```text
//! concat(h[..k]·A + a, h[k..]·B + b)    =>    h·blocks(A, B) + concat(a, b)
//! ```

use super::editor::{Editor, Operation};
use super::selection::Selection;
use crate::program::ValueId;
use crate::{Binary, Op, Shape};

struct Head {
    /// What its operand is a part of, and which.
    source: ValueId,
    part: Selection,
    matrix: ValueId,
    bias: Option<ValueId>,
}

pub(super) fn as_blocks(editor: &mut Editor, join: &Operation) -> Option<ValueId> {
    let shape = editor.shape(join.result).clone();
    (join.op == Op::Concat && shape.rows() == 1 && join.args.len() > 1).then_some(())?;
    let heads = join.args.iter().map(|&part| Head::new(editor, part)).collect::<Option<Vec<_>>>()?;
    let (first, matrix) = (&heads[0], editor.shape(heads[0].matrix).clone());
    let (start, width) = (first.part.start(), first.part.len());
    let is_in_turn = |(at, head): (usize, &Head)| {
        head.source == first.source
            && head.part == Selection::range(start + at * width..start + (at + 1) * width)
            && *editor.shape(head.matrix) == matrix
            && head.bias.is_some() == first.bias.is_some()
    };
    heads.iter().enumerate().all(is_in_turn).then_some(())?;

    let all = heads.len() * width;
    let operand = editor.take(first.source, Selection::range(start..start + all), &Shape(vec![all]));
    let blocks = end_to_end(editor, heads.iter().map(|head| head.matrix));
    let blocks = editor.reshape(blocks, &Shape([&[heads.len()], &matrix.0[..]].concat()));
    let mut product = editor.apply(Op::MatMul, &[operand, blocks]);
    if first.bias.is_some() {
        let biases = end_to_end(editor, heads.iter().filter_map(|head| head.bias));
        product = editor.binary(Binary::Add, product, biases);
    }
    Some(editor.reshape(product, &shape))
}

impl Head {
    fn new(editor: &Editor, value: ValueId) -> Option<Self> {
        let value = editor.without_reshapes(value);
        let (product, bias) = match editor.args_of(value, &Op::Binary(Binary::Add)) {
            Some(&[product, bias]) if editor.is_weight(bias) => {
                (editor.without_reshapes(product), Some(bias))
            }
            _ => (value, None),
        };
        let [operand, matrix] = editor.as_linear(product)?;
        let fills = |&part: &ValueId| editor.elements(part) == editor.elements(value);
        let is_plain = editor.shape(operand).rows() == 1 && editor.shape(matrix).0.len() == 2;
        let (source, part) = editor.through_views(operand, Selection::whole(editor.shape(operand)));
        (is_plain && bias.iter().chain([&product]).all(fills)).then_some(Self { source, part, matrix, bias })
    }
}

fn end_to_end(editor: &mut Editor, tensors: impl Iterator<Item = ValueId>) -> ValueId {
    let rows = Vec::from_iter(tensors.map(|it| editor.reshape(it, &Shape(vec![editor.elements(it)]))));
    editor.concat(&rows)
}
