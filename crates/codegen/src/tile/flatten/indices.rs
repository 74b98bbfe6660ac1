//! Gathers and sorts, whose numbers say where elements come from.

use wavefold_ir::nests::Node;
use wavefold_ir::{Binary, DType, Number, Op, Reduction, Shape};

use super::{Flattener, by_rows, laid_out};
use crate::tile::body::{Operation, Position};
use crate::tile::view::View;

/// Among so few columns a thread chooses in its registers. Any more go through shared memory.
const SHORT_GATHER: usize = 16;

impl Flattener {
    pub(super) fn gather(&mut self, args: &[View], shapes: &[&Shape], node: &Node) -> View {
        let (rows, width, columns) = (node.shape.rows(), node.shape.width(), shapes[0].width());
        let along = |arg: usize, loops| (args[arg].clone(), by_rows(rows, shapes[arg], loops));
        let operands = [along(0, [(width, 0), (columns, 1)]), along(1, [(width, 1), (columns, 0)])];
        if columns <= SHORT_GATHER {
            let [_, column] = self.pairs(rows, width, columns);
            let [terms, index] = operands.map(|operand| self.spread(operand));
            return self.matching(Reduction::Sum, terms, [index, column], columns);
        }
        let op = Operation::Move { position: Position::default(), units: Vec::new() };
        let taken = self.compute(Some(op), &operands, columns, node.dtype);
        let index = self.spread(along(1, [(1, 0), (width, 1)]));
        self.within(taken, index, columns)
    }

    /// Zeros where an index is not below a count, or is negative.
    fn within(&mut self, mut kept: View, index: View, count: usize) -> View {
        let (dtype, elements) = (self.values[kept.value].dtype, kept.elements());
        let zero = self.filled(Number::of(0.0, dtype), elements);
        let [before, after] =
            [-1, count as i64].map(|it| self.filled(Number::integer(it, DType::I64), elements));
        for pair in [[before, index.clone()], [index, after]] {
            let is_inside = self.map(Op::Binary(Binary::Less), &pair);
            kept = self.map(Op::Select, &[is_inside, kept, zero.clone()]);
        }
        kept
    }

    /// Counts the elements before each, and then puts each column at that rank.
    pub(super) fn sorted_columns(&mut self, [own, other]: [View; 2], shape: &Shape) -> View {
        let (rows, width) = (shape.rows(), shape.width());
        let [own_column, other_column] = self.pairs(rows, width, width);
        let mut is_below = |a: &View, b: &View| {
            let are_numbers = [b, a].map(|x| self.map(Op::Binary(Binary::Equal), &[x.clone(), x.clone()]));
            let is_below_nan = self.map(Op::Binary(Binary::Less), &are_numbers);
            let is_less = self.map(Op::Binary(Binary::Less), &[a.clone(), b.clone()]);
            self.map(Op::Binary(Binary::Max), &[is_less, is_below_nan])
        };
        let (is_smaller, is_larger) = (is_below(&other, &own), is_below(&own, &other));
        let zero = self.filled(Number::of(0.0, DType::F32), own.elements());
        let is_no_larger = self.map(Op::Binary(Binary::Equal), &[is_larger, zero]);
        let is_left = self.map(Op::Binary(Binary::Less), &[other_column.clone(), own_column.clone()]);
        let is_before = self.map(Op::Select, &[is_left, is_no_larger, is_smaller]);
        let rank = self.reduce(Reduction::Sum, is_before, width);
        let rank = self.map(Op::Cast(DType::I64), &[rank]);
        let rank = self.spread((rank, by_rows(rows, shape, [(width, 0), (width, 1)])));
        self.matching(Reduction::Sum, other_column, [rank, own_column], width)
    }

    /// Reduces each run of `count` terms, leaving out those where two indices differ.
    pub(super) fn matching(&mut self, how: Reduction, terms: View, indices: [View; 2], count: usize) -> View {
        let dtype = self.values[terms.value].dtype;
        let nothing = self.filled(Number { scalar: how.identity(dtype), dtype }, terms.elements());
        let is_named = self.map(Op::Binary(Binary::Equal), &indices);
        let terms = self.map(Op::Select, &[is_named, terms, nothing]);
        self.reduce(how, terms, count)
    }

    /// The last two indices of loops over `[rows, outer, inner]`.
    pub(super) fn pairs(&mut self, rows: usize, outer: usize, inner: usize) -> [View; 2] {
        [(outer, 1, 0), (inner, 0, 1)].map(|(length, outer_stride, inner_stride)| {
            let index = self.counting(length);
            self.take(&index, &laid_out(&[(rows, 0), (outer, outer_stride), (inner, inner_stride)]))
        })
    }
}
