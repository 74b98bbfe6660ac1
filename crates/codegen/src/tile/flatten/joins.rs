//! Joins and running sums, as parts that are moved into place and chosen among by their index.

use std::collections::HashMap;
use std::ops::Range;

use wavefold_ir::nests::Node;
use wavefold_ir::{Binary, DType, Layout, Number, Op, Shape};

use super::{Flattener, laid_out, operand};
use crate::tile::step::Step;
use crate::tile::view::{View, form_chain};

const SHORTEST_SHARED: usize = 8;

/// For each width, what divides the parts of all joins that have it. With one each, they would cut that axis to pieces.
pub(super) fn grains(step: &Step) -> HashMap<usize, usize> {
    let mut grains = HashMap::new();
    for node in step.cell.values().filter(|node| node.op() == Some(&Op::Concat)) {
        let grain = grains.entry(node.shape.width()).or_insert(0);
        node.args()
            .iter()
            .for_each(|&arg| *grain = greatest_common_divisor(*grain, step.cell[arg].shape.width()));
    }
    grains
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

impl Flattener {
    /// Adds the row to itself at twice the distance each time.
    pub(super) fn running_sum(&mut self, terms: &View, width: usize, is_reversed: bool) -> View {
        let (elements, mut sums) = (terms.elements(), terms.clone());
        let zero = self.filled(Number::of(0.0, self.values[terms.value].dtype), elements);
        let (rows, column) = (elements / width, self.counting(width));
        let column = self.spread((column, laid_out(&[(rows, 0), (width, 1)])));
        for distance in (0..usize::BITS).map(|bits| 1 << bits).take_while(|&distance| distance < width) {
            let count = width - distance;
            let (start, to, border) =
                if is_reversed { (distance, 0, count) } else { (0, distance, distance) };
            let part = self.take(&sums, &Layout { start, dimensions: vec![(rows, width), (count, 1)] });
            let shifted = self.placed(&part, [rows, width, 1], to..to + count);
            let border = self.filled(Number::integer(border as i64, DType::I64), elements);
            let is_before = self.map(Op::Binary(Binary::Less), &[column.clone(), border]);
            let cases = if is_reversed {
                [is_before, shifted, zero.clone()]
            } else {
                [is_before, zero.clone(), shifted]
            };
            let others = self.map(Op::Select, &cases);
            sums = self.map(Op::Binary(Binary::Add), &[sums, others]);
        }
        sums
    }

    /// Parts that are all multiples of some width keep that as an axis, and only the one outside it is joined.
    pub(super) fn concat(&mut self, parts: &[View], shapes: &[&Shape], node: &Node) -> View {
        let widths = Vec::from_iter(shapes.iter().map(|shape| shape.width()));
        let grain = Some(self.grains[&node.shape.width()]);
        // A small common factor of unequal parts is an accident, and would cut the axes of all that they meet.
        let equal = widths.iter().all(|&width| width == widths[0]).then_some(widths[0]);
        let shared = equal.or(grain.filter(|&it| it >= SHORTEST_SHARED));
        let (rows, inner) = (node.shape.rows(), shared.unwrap_or(1));
        let (places, mut first, mut joined) = (node.shape.width() / inner, 0, None);
        let place = self.counting(places);
        let place = self.spread((place, laid_out(&[(rows, 0), (places, 1), (inner, 0)])));
        for (part, width) in parts.iter().zip(widths) {
            let placed = self.placed(part, [rows, places, inner], first..first + width / inner);
            joined = Some(match joined {
                None => placed,
                Some(before) => {
                    let border = self.filled(Number::integer(first as i64, DType::I64), place.elements());
                    let is_before = self.map(Op::Binary(Binary::Less), &[place.clone(), border]);
                    self.map(Op::Select, &[is_before, before, placed])
                }
            });
            first += width / inner;
        }
        joined.expect("a join has parts")
    }

    /// A tensor that holds a part at some of its `places`, and anything elsewhere.
    fn placed(&mut self, part: &View, [rows, places, inner]: [usize; 3], own: Range<usize>) -> View {
        if own.len() == 1 {
            return self.take(part, &laid_out(&[(rows, inner), (places, 0), (inner, 1)]));
        }
        let width = own.len() * inner;
        let mut cuts = Vec::from_iter(part.cuts().chain([inner, width]));
        if !form_chain(&mut cuts) || cuts.iter().any(|&cut| inner < cut && cut < width) {
            let copy = self.copy(part);
            return self.placed(&copy, [rows, places, inner], own);
        }
        let mut operand = operand(part, &cuts);
        let at = cuts.iter().position(|&cut| cut == inner).expect("it is among them");
        (operand.runs[at].length, operand.window) = (places, Some((at, own.clone())));
        cuts[at + 1..].iter_mut().for_each(|cut| *cut = *cut / own.len() * places);
        self.push(None, cuts, 1, vec![operand], self.values[part.value].dtype)
    }
}
