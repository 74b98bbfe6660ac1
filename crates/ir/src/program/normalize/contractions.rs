//! Writes each sum of products of data and weights as one matmul, with the data on the left.
//!
//! ```text
//! matmul(W, column(h))                =>    column(matmul(h, transpose(W)))
//! row_sum(W * h)                      =>    column(matmul(h, transpose(W)))
//! matmul(repeat(h, 4), four blocks)   =>    matmul(h, the blocks side by side)
//! matmul(keys, column(v))             =>    row_sum(keys * v)
//! ```
//!
//! A tensor that stays the same throughout a scan, such as attention's memory, counts as weights where one row meets
//! it. Its gradient is then one matmul after the loop, and no sum that every step adds to.

use std::cmp::Reverse;

use super::editor::{Editor, Operation};
use super::flow::followers;
use super::selection::Selection;
use crate::program::{Loop, ValueId};
use crate::{Binary, Op, Reduction, Shape};

/// A smaller matrix gains nothing from tensor cores, which would round its products.
const SMALLEST_MATRIX: usize = 256;

/// A tensor, and its element in each product. The products of one sum follow each other.
struct Factor {
    tensor: ValueId,
    selection: Selection,
}

/// One loop over the products, with how far each of its steps moves in both factors.
#[derive(Clone, Copy)]
struct Index {
    length: usize,
    in_data: usize,
    in_weights: usize,
    /// How many products one step passes over.
    distance: usize,
}

/// The indices, by their part in a matmul.
#[derive(Default)]
struct Indices {
    rows: Vec<Index>,
    blocks: Vec<Index>,
    columns: Vec<Index>,
    summed: Vec<Index>,
}

pub(super) fn as_matmuls(editor: &mut Editor, looped: &mut Loop) {
    let given =
        looped.reads.iter().map(|read| read.element).chain(looped.carries.iter().map(|it| it.current));
    let (changing, first_new) = (followers(looped, given), editor.program.values.next_key());
    let is_scan = !looped.carries.is_empty();
    let is_stationary = |value: ValueId| is_scan && value < first_new && !changing.contains(&value);
    editor.rewrite(looped, |editor, operation| {
        let scores = is_scan.then(|| as_row_sums(editor, operation)).flatten();
        scores.or_else(|| as_matmul(editor, operation, &is_stationary))
    });
}

/// Several rows times one column of weights, as for additive attention's scores. That is no work for tensor cores.
fn as_row_sums(editor: &mut Editor, operation: &Operation) -> Option<ValueId> {
    let (Op::MatMul, &[rows, column]) = (&operation.op, &operation.args[..]) else { return None };
    let [1, terms, 1] = editor.shape(column).as_matrix()? else { return None };
    // A view may be a convolution's windows, which only a matmul reads without storing them.
    let is_computed = editor.operation(rows).is_some() && editor.as_view(rows).is_none();
    let is_data_by_weights = editor.is_weight(column) && !editor.is_weight(rows);
    (is_data_by_weights && is_computed && editor.shape(rows).rows() > 1).then_some(())?;
    let weights = editor.reshape(column, &Shape(vec![terms]));
    let products = editor.binary(Binary::Mul, rows, weights);
    Some(editor.apply(Op::Reduce(Reduction::Sum), &[products]))
}

fn as_matmul(
    editor: &mut Editor,
    operation: &Operation,
    is_stationary: &impl Fn(ValueId) -> bool,
) -> Option<ValueId> {
    editor.ty(operation.result).dtype.is_float().then_some(())?;
    let ([mut data, mut weights], terms) = factors(editor, operation)?;
    let steadiness = |it: &Factor| (editor.is_weight(it.tensor), is_stationary(it.tensor));
    let is_swapped = steadiness(&data) > steadiness(&weights);
    if is_swapped {
        std::mem::swap(&mut data, &mut weights);
    }
    let mut indices = Indices::new(&data.selection, &weights.selection, terms)?;
    let is_memory = steadiness(&weights) > steadiness(&data) && count(&indices.rows) == 1;
    (editor.is_weight(weights.tensor) || is_memory).then_some(())?;
    let is_permuted = !indices.summed.is_sorted_by_key(|index| Reverse(index.in_data));
    let is_normal = operation.op == Op::MatMul
        && !is_swapped
        && count(&indices.columns) == editor.shape(operation.args[1]).width()
        && !(is_permuted && count(&indices.rows) == 1);
    let columns = count(&indices.columns);
    let is_large = terms.min(columns) > 1 && terms * columns >= SMALLEST_MATRIX;
    let is_column = operation.op == Op::MatMul && is_swapped && count(&indices.rows) == 1 && columns > 1;
    (!is_normal && (is_large || is_column)).then_some(())?;
    indices.summed.sort_by_key(|index| Reverse(index.in_data));
    let product = indices.multiply(editor, &data, &weights);
    let shape = editor.shape(operation.result).clone();
    Some(editor.take(product, indices.result_order(), &shape))
}

/// Both factors, and the number of terms in each sum.
fn factors(editor: &Editor, operation: &Operation) -> Option<([Factor; 2], usize)> {
    let factor = |value, selection| {
        let (tensor, selection) = editor.through_views(value, selection);
        Factor { tensor, selection }
    };
    match (&operation.op, &operation.args[..]) {
        (Op::MatMul, &[left, matrix]) => {
            let (rows, [blocks, k, n]) = (editor.shape(left).rows(), editor.shape(matrix).as_matrix()?);
            let left = factor(left, Selection::new(0, [(rows * blocks, k), (n, 0), (k, 1)]));
            let right = factor(matrix, Selection::new(0, [(rows, 0), (blocks, k * n), (n, 1), (k, n)]));
            Some(([left, right], k))
        }
        (Op::Reduce(Reduction::Sum), &[terms]) => {
            let (product, order) = editor.through_views(terms, Selection::whole(editor.shape(terms)));
            let &[a, b] = editor.args_of(product, &Op::Binary(Binary::Mul))? else { return None };
            let [a, b] = [a, b].map(|side| {
                let spread = Selection::broadcast(editor.shape(side), editor.shape(product));
                Some(factor(side, order.after(&spread)?))
            });
            Some(([a?, b?], editor.shape(terms).width()))
        }
        _ => None,
    }
}

fn count(indices: &[Index]) -> usize {
    indices.iter().map(|index| index.length).product()
}

impl Indices {
    /// None if the factors' runs cut across each other, or a sum runs over only one of them.
    fn new(data: &Selection, weights: &Selection, terms: usize) -> Option<Self> {
        let mut borders = Vec::from_iter(data.borders().chain(weights.borders()).chain([1, terms]));
        borders.sort();
        borders.dedup();
        let mut indices = Self::default();
        for pair in borders.windows(2).rev() {
            let (distance, end) = (pair[0], pair[1]);
            end.is_multiple_of(distance).then_some(())?;
            let (in_data, in_weights) = (data.stride_at(distance), weights.stride_at(distance));
            let part = match (end <= terms, in_data > 0, in_weights > 0) {
                (true, true, true) => &mut indices.summed,
                (true, ..) => return None,
                (false, _, false) => &mut indices.rows,
                (false, true, true) => &mut indices.blocks,
                (false, false, true) => &mut indices.columns,
            };
            part.push(Index { length: end / distance, in_data, in_weights, distance });
        }
        Some(indices)
    }

    fn multiply(&self, editor: &mut Editor, data: &Factor, weights: &Factor) -> ValueId {
        let Self { rows, blocks, columns, summed } = self;
        let runs = [rows, blocks, summed].into_iter().flatten().map(|it| (it.length, it.in_data));
        let shape = rows.iter().map(|index| index.length).chain([count(blocks) * count(summed)]).collect();
        let left = editor.take(data.tensor, Selection::new(data.selection.start(), runs), &Shape(shape));
        let runs = [blocks, summed, columns].into_iter().flatten().map(|it| (it.length, it.in_weights));
        let shape = Shape(
            [blocks, summed, columns][usize::from(blocks.is_empty())..].iter().map(|it| count(it)).collect(),
        );
        let matrix = editor.take(weights.tensor, Selection::new(weights.selection.start(), runs), &shape);
        editor.apply(Op::MatMul, &[left, matrix])
    }

    /// Where each sum of the old result lies in the matmul's.
    fn result_order(&self) -> Selection {
        let (mut placed, mut stride) = (Vec::new(), 1);
        for index in [&self.rows, &self.blocks, &self.columns].into_iter().flatten().rev() {
            placed.push((index, stride));
            stride *= index.length;
        }
        placed.sort_by_key(|(index, _)| Reverse(index.distance));
        Selection::new(0, placed.into_iter().map(|(index, stride)| (index.length, stride)))
    }
}
