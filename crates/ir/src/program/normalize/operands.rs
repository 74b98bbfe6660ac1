//! Has weights multiply the earliest values that they can.
//!
//! ```text
//! concat(x, h)·W      =>    x·W[..k] + h·W[k..]      so that the input's part needs no carry
//! (x·A + a)·B         =>    x·(A·B) + a·B            where that is no more work
//! ```

use std::collections::HashMap;

use super::editor::{Editor, Operation};
use super::flow::use_counts;
use super::selection::Selection;
use crate::program::{Loop, ValueId};
use crate::{Binary, Op, Shape};

/// More parts than this are better copied into one operand.
const MOST_PARTS: usize = 4;
/// How many elementwise operations may lie between a join and its matmul.
const DEEPEST: usize = 3;

/// The operand and the matrix, if a value is one row of data times a dense matrix of weights.
fn as_row_times_matrix(editor: &Editor, value: ValueId) -> Option<[ValueId; 2]> {
    let is_plain = |&[row, matrix]: &[ValueId; 2]| {
        (editor.shape(row).0.len(), editor.shape(matrix).0.len()) == (1, 2) && editor.ty(row).dtype.is_float()
    };
    editor.as_linear(value).filter(is_plain)
}

pub(super) fn distribute(editor: &mut Editor, looped: &mut Loop) {
    let mut known = HashMap::new();
    editor.rewrite(looped, |editor, operation| {
        let [operand, matrix] = as_row_times_matrix(editor, operation.result)?;
        let parts = known.entry(operand).or_insert_with(|| parts(editor, operand, DEEPEST));
        sum_of_products(editor, parts.clone()?, matrix)
    });
}

/// Those of a join, or of elementwise work on one, such as dropout.
fn parts(editor: &mut Editor, row: ValueId, depth: usize) -> Option<Vec<ValueId>> {
    let Operation { op, args, .. } = editor.operation(row).filter(|_| !editor.is_weight(row))?.clone();
    if op == Op::Concat {
        return (args.len() <= MOST_PARTS).then_some(args);
    }
    (op.is_elementwise() && !matches!(op, Op::Check(_))).then_some(())?;
    let wide = Vec::from_iter(args.iter().copied().filter(|&arg| editor.elements(arg) > 1));
    let (join, own) = wide.iter().find_map(|&arg| Some((arg, parts(editor, arg, depth.checked_sub(1)?)?)))?;
    let mut start = 0;
    let each = own.into_iter().map(|part| {
        let width = editor.elements(part);
        let args = Vec::from_iter(args.iter().map(|&arg| match wide.contains(&arg) {
            _ if arg == join => part,
            true => editor.slice(arg, start, width),
            false => arg,
        }));
        start += width;
        editor.apply(op.clone(), &args)
    });
    Some(each.collect())
}

fn sum_of_products(editor: &mut Editor, parts: Vec<ValueId>, matrix: ValueId) -> Option<ValueId> {
    let (columns, mut start, mut sum) = (editor.shape(matrix).width(), 0, None);
    for part in parts {
        let width = editor.elements(part);
        let rows = Selection::range(start * columns..(start + width) * columns);
        let term = if width == 1 {
            let row = editor.take(matrix, rows, &Shape(vec![columns]));
            editor.binary(Binary::Mul, part, row)
        } else {
            let (part, rows) = (
                editor.reshape(part, &Shape(vec![width])),
                editor.take(matrix, rows, &Shape(vec![width, columns])),
            );
            editor.apply(Op::MatMul, &[part, rows])
        };
        sum = Some(sum.map_or(term, |sum| editor.binary(Binary::Add, sum, term)));
        start += width;
    }
    sum
}

pub(super) fn merge_chains(editor: &mut Editor, looped: &mut Loop) {
    let uses = use_counts(looped);
    editor.rewrite(looped, |editor, operation| {
        let [middle, second] = as_row_times_matrix(editor, operation.result)?;
        let (product, bias) = match editor.args_of(middle, &Op::Binary(Binary::Add)) {
            Some(&[product, bias]) if editor.is_weight(bias) => (product, Some(bias)),
            _ => (middle, None),
        };
        let [operand, first] = as_row_times_matrix(editor, product)?;
        let is_private = [product, middle].iter().all(|value| uses.get(value) == Some(&1));
        let are_alike = bias.iter().chain([&product]).all(|&it| editor.shape(it) == editor.shape(middle));
        let merged_work = editor.elements(operand) * editor.shape(second).width();
        let pays = merged_work <= editor.elements(first) + editor.elements(second);
        (is_private && are_alike && pays).then_some(())?;
        let matrix = editor.apply(Op::MatMul, &[first, second]);
        let merged = editor.apply(Op::MatMul, &[operand, matrix]);
        Some(bias.map_or(merged, |bias| {
            let bias = editor.apply(Op::MatMul, &[bias, second]);
            editor.binary(Binary::Add, merged, bias)
        }))
    });
}
