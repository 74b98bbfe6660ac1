//! Finds where the rows of an operand are overlapping windows, so that a block can load what they share just once.
//!
//! The operand's element is then at `position(row) + shift(tap) + place(channel)` in some tensor. A block loads the run of
//! positions that its rows reach, and each tap reads that from another start.

use wavefold_ir::Layout;

use super::products::{Matmul, Products};
use crate::mapped::{Index, Order, Taps, Terms, gcd};

/// Windows lie in planes, within which positions count the tensor's own elements.
#[derive(Clone, Debug)]
pub(super) struct Windows {
    pub taps: Taps,
    /// Where the rows of one plane start in it.
    starts: Layout,
    /// The positions of a plane.
    pub plane: usize,
}

/// One way to load the left operand of a matmul.
#[derive(Clone, Debug)]
pub(super) struct Loading {
    pub windows: Option<Windows>,
    /// Of the digits of the sum that are no taps of those.
    pub order: Order,
}

impl Loading {
    /// With no digit of the sum as taps, with the last, and with the last two.
    pub fn all(terms: &Terms, products: &Products, matmul: &Matmul) -> Vec<Self> {
        let ([row, block, _], depth) = (products.variables(), matmul.depth(&terms.nest));
        let along = Index::variable("along", depth);
        let (_, index) = terms.fully_viewed(matmul.left(&terms.nest, [&row, &block], &along));
        let (rows, digits) = (index.digits(&row), index.digits(&along));
        let shared = (1..=digits.len().min(2)).rev().filter_map(|count| {
            let taps = Taps([if count == 2 { digits[1] } else { (1, 0) }, digits[0]]);
            Some(Self {
                windows: Some(Windows::new(taps, &rows)?),
                order: Order::new(depth / taps.count(), &digits[count..]),
            })
        });
        shared.chain([Self { windows: None, order: Order::new(depth, &digits) }]).collect()
    }
}

impl Windows {
    /// A plane takes the digits of the rows for as long as they leave no gaps between their windows.
    fn new(taps: Taps, rows: &[(usize, usize)]) -> Option<Self> {
        const MOST_TAPS: usize = 32;
        let (mut starts, mut reach) = (Layout { start: 0, dimensions: Vec::new() }, 0);
        for &(count, stride) in rows {
            if !(reach + 1..=reach + taps.reach()).contains(&stride) {
                break;
            }
            starts.dimensions.insert(0, (count, stride));
            reach += (count - 1) * stride;
        }
        (reach > 0 && taps.count() <= MOST_TAPS).then(|| Self {
            taps,
            starts,
            plane: reach + taps.reach() + 1,
        })
    }

    /// Those of a plane.
    pub fn rows(&self) -> usize {
        self.starts.shape().elements()
    }

    /// That of a row's first tap.
    pub fn position(&self, row: &Index) -> Index {
        let (plane, within) = row.divided(self.rows());
        plane * self.plane + within.through(&self.starts)
    }

    /// The most that a tile of this height reaches.
    pub fn positions(&self, height: usize) -> usize {
        let (mut positions, mut unit, mut covered) = (1 + self.taps.reach(), 1, 0);
        for &(count, stride) in self.starts.dimensions.iter().rev().chain([&(1, self.plane)]) {
            let crossings = (unit - gcd(unit as i64, height as i64) as usize + height - 1) / unit;
            positions += crossings * stride.saturating_sub(covered);
            (unit, covered) = (unit * count, count * stride);
        }
        positions.next_multiple_of(8)
    }
}
