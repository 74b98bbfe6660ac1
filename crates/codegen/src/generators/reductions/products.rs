//! Sums of outer products as [tiles](Tile) that load through index maps. The factors may be views, such as windows.
//!
//! The result's rows and columns are the positions of the two factors, and the terms are their channels. A span of
//! terms lies within one index of every summed axis but one, so that its threads need not divide to find their points.

use std::collections::BTreeMap;
use std::rc::Rc;

use wavefold_ir::nests::{Nest, NodeId};
use wavefold_ir::program::Summand;
use wavefold_ir::{DType, Precision};

use crate::context::{Context, points};
use crate::cuda::{Expr, exprs, wf};
use crate::emit::{KernelBuilder, split_index};
use crate::hardware::costs::MEMORY_BYTES_PER_US_AND_SM;
use crate::mapped::{
    Cursor, Deposit, Direction, Domain, Index, Inside, Item, MainLoop, Matrix, Order, Place, Printer, RUN,
    Side, Terms, Tile, Workload, padded_rows, prepared,
};

/// Plain factors gain from these tiles if their result has at least so many numbers.
const LARGE_RESULT: usize = 1 << 14;
/// K slices of fewer spans would spend their time on starting and ending.
pub(super) const FEWEST_SPANS: usize = 8;

/// One sum, before its tile is chosen.
#[derive(Clone)]
pub(super) struct Factors {
    terms: Rc<Terms>,
    /// The diagonal blocks of the result, and the rows and the columns of each.
    shape: [usize; 3],
    /// Of the rows of the result.
    order: Order,
    directions: [Direction; 2],
    /// The summed axis that a span runs along, if there is any, and the others.
    inner: Vec<usize>,
    outer: Vec<usize>,
    /// The terms at each point.
    rows: usize,
    results: usize,
}

#[derive(Clone)]
pub(super) struct Products {
    factors: Factors,
    pub workload: Workload,
    pub k_slices: usize,
    pub us: f64,
}

pub(super) fn has_views(nest: &Nest) -> bool {
    nest.cell.values().any(|node| node.op().is_some())
}

impl Factors {
    /// None if the sum is better left to the other kernel.
    pub fn new(context: &Context, nest: &Nest, kept: &[usize], summed: &[usize]) -> Option<Self> {
        let (reduction, args) = nest.list_reduction()?;
        let Summand::Outer(result) = &reduction.summand else { return None };
        let (shape, factor) = (result.as_matrix()?, &nest.cell[args[0]]);
        // The other kernel needs no conversion for 16-bit numbers, and does not wait for guards.
        let is_large = shape[1] * shape[2] >= LARGE_RESULT && shape[1].min(shape[2]) >= 64 && args.len() == 2;
        let is_wide = matches!(context.request.precision, Precision::F32 | Precision::Tf32)
            && factor.dtype == DType::F32;
        (has_views(nest) || is_large && is_wide && context.request.target.has_warpgroups()).then_some(())?;
        let (rows, extent) = (factor.shape.rows(), |axis: usize| nest.axes[axis].extent.get(&context.sizes));
        // An axis that chooses between sources, as time does for a state, would have each of a thread's terms choose.
        let worth = |&axis: &usize| {
            let (terms, chooses) = (
                extent(axis).saturating_mul(rows),
                nest.sources().any(|it| it.choosing_axes().contains(&axis)),
            );
            100 * terms.min(1 << 20) / terms.min(1 << 20).next_multiple_of(16) / (1 + usize::from(chooses))
        };
        let inner = Vec::from_iter(summed.iter().copied().rev().max_by_key(worth));
        let mut factors = Self {
            terms: Terms::new(prepared(&context.schedule.nests, nest).into(), BTreeMap::new()).into(),
            shape,
            order: Order::new(shape[1], &[]),
            directions: [Direction::Positions; 2],
            outer: summed.iter().copied().filter(|axis| !inner.contains(axis)).collect(),
            inner,
            rows,
            results: points(kept.iter().map(|&axis| &nest.axes[axis].extent), &context.sizes),
        };
        factors.order = Order::new(shape[1], &factors.digits());
        factors.directions = [Side::Left, Side::Right].map(|side| factors.direction(side));
        Some(factors)
    }

    /// Those of the left factor's columns, in the tensor that it is a view of.
    fn digits(&self) -> Vec<(usize, usize)> {
        let column = Index::variable("column", self.shape[1]);
        self.terms.fully_viewed(self.element(Side::Left, &0.into(), &0.into(), &column)).1.digits(&column)
    }

    fn direction(&self, side: Side) -> Direction {
        let (count, apart) =
            if side == Side::Left { (self.order.channels, self.order.taps) } else { (self.shape[2], 1) };
        let (position, row) = (Index::variable("position", count), Index::variable("row", self.rows));
        let (node, index) = self.element(side, &row, &0.into(), &(position.clone() * apart));
        Direction::of_place(&Terms::clone(&self.terms).place(node, &index, &[]), &position, &row)
    }

    fn args(&self) -> &[NodeId] {
        self.terms.nest.list_reduction().expect("it is a sum").1
    }

    fn element(&self, side: Side, row: &Index, block: &Index, column: &Index) -> (NodeId, Index) {
        let (node, width) = if side == Side::Left {
            (self.args()[0], self.shape[1])
        } else {
            (self.args()[1], self.shape[2])
        };
        (node, (row.clone() * self.shape[0] + block.clone()) * width + column.clone())
    }

    /// The tiles down one block of the result, and across it.
    fn tiles(&self, tile: Tile) -> [usize; 2] {
        [self.order.places().div_ceil(tile.rows()), self.shape[2].div_ceil(tile.columns)]
    }

    /// The room that the terms of a point take among the spans.
    fn padded_rows(&self, tile: Tile) -> usize {
        Some(padded_rows(self.rows, tile.channels))
            .filter(|rows| rows.is_multiple_of(tile.channels))
            .unwrap_or(padded_rows(self.rows, RUN))
    }

    /// The best way with blocks of this size, in a launch of so many sums.
    pub fn best(&self, context: &Context, groups: usize, sums: usize) -> Option<Products> {
        let count = |axes: &[usize]| {
            points(axes.iter().map(|&axis| &self.terms.nest.axes[axis].extent), &context.sizes)
        };
        let sms = context.request.target.sm_count;
        let widths = (1..=self.shape[2].min(256).div_ceil(RUN)).rev().map(|runs| runs * RUN);
        let plain = widths.map(|columns| {
            Tile::new(context, groups, columns, self.directions[0], Matrix::Gathered(self.directions[1]))
        });
        let tiles = plain
            .flat_map(|tile| Tile::spans(context).iter().map(move |&channels| Tile { channels, ..tile }));
        let ways = tiles.flat_map(|tile| {
            let spans = count(&self.inner)
                .saturating_mul(self.padded_rows(tile))
                .div_ceil(tile.channels)
                .saturating_mul(count(&self.outer));
            let blocks = self
                .results
                .saturating_mul(sums * self.shape[0] * self.tiles(tile).iter().product::<usize>());
            let filling = (1..=4).flat_map(move |times| [times, times * sms / blocks]);
            filling.filter_map(move |k_slices| {
                let k_slices = k_slices.min(spans / FEWEST_SPANS).max(1);
                let workload = Workload {
                    tiles: vec![(tile, spans.div_ceil(k_slices))],
                    columns: tile.columns,
                    blocks: blocks.saturating_mul(k_slices),
                };
                let partial = if k_slices > 1 {
                    workload.blocks as f64 * (8 * tile.rows() * tile.columns) as f64
                } else {
                    0.0
                };
                Some((
                    workload.estimate_us(context)? + partial / MEMORY_BYTES_PER_US_AND_SM / sms as f64,
                    workload,
                    k_slices,
                ))
            })
        });
        let (us, workload, k_slices) = ways.min_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(Products { factors: self.clone(), workload, k_slices, us: us / sums as f64 })
    }
}

/// Where one block works.
pub(super) struct Share<'s> {
    /// With 0 along the summed axes.
    pub point: &'s [Expr],
    pub tile: Expr,
    pub k_slice: Expr,
    pub k_slices: &'s Expr,
    pub targets: Expr,
}

impl Products {
    pub fn tile(&self) -> Tile {
        self.workload.tiles[0].0
    }

    /// Those of one result.
    pub fn tiles(&self) -> usize {
        self.factors.shape[0] * self.factors.tiles(self.tile()).iter().product::<usize>()
    }

    pub fn write(&self, code: &mut KernelBuilder, share: Share) {
        let (factors, tile, nest) = (&self.factors, self.tile(), &*self.factors.terms.nest);
        let ([down, across], padded) = (factors.tiles(tile), factors.padded_rows(tile));
        let (rest, side) = Index::named(code, "tile", share.tile, self.tiles()).divided(across);
        let (block, top) = rest.divided(down);
        let inner = code.points(nest, &factors.inner);
        let each = code.index("spans in a run", (&inner * padded + (tile.channels - 1)) / tile.channels);
        let all = code.points(nest, &factors.outer) * &each;
        let own = code.constant("spans", wf("Terms").call(exprs![all, share.k_slice, share.k_slices]));
        let (sums, own_row) = (tile.sums(code), tile.own_row(code));
        let homes =
            |_: &mut KernelBuilder, _, _: &[Expr]| unreachable!("a sum has only reads and their views");
        let row_of = |position: Index, guards: &mut Vec<Inside>| {
            factors.order.column(top.clone() * tile.rows() + position, guards)
        };
        let column_of = |position: Index, guards: &mut Vec<Inside>| {
            (side.clone() * tile.columns + position).below(factors.shape[2], guards)
        };
        let main_loop = MainLoop {
            sums: sums.clone(),
            own_position: own_row.as_name(),
            spans: own.dot("count").call(Vec::new()),
            packed: None,
        };
        tile.multiply(code, main_loop, |code, span, operands| {
            let (number, mut point) = (code.index("number", own.dot("from") + span), share.point.to_vec());
            let run = if factors.outer.is_empty() {
                0.into()
            } else {
                wf("whole_runs").call(exprs![&number, &each])
            };
            let run = code.index("run", run);
            split_index(code, nest, &factors.outer, run.clone(), &mut point);
            let points = (&point[..], &factors.inner[..], inner.clone());
            let cursor =
                Cursor::new(code, points, [factors.rows, padded], number - run * &each, tile.channels);
            operands.fill(code, |code, side, Item { position, channel, lanes, mut guards }| {
                let (row, mut domain) = cursor.row(channel, lanes);
                let column = if side == Side::Left {
                    row_of(position, &mut guards)
                } else {
                    column_of(position, &mut guards)
                };
                let (node, index) = factors.element(side, &row, &block, &column);
                let place = Terms::clone(&factors.terms).place(node, &index, &[]);
                domain.guards.append(&mut guards);
                let mut printer = Printer::new(code, &factors.terms, &homes, domain);
                for &guard in &factors.args()[2..] {
                    printer.require(code, &Place::Memory(guard, 0.into()));
                }
                printer.load(code, &place, DType::F32)
            });
        });
        let deposit = Deposit::new(code, tile.rows(), &[(sums, tile.columns)], Direction::Channels);
        deposit.for_each(code, tile.columns, [RUN, 1], |code, item: Item| {
            let mut guards = item.guards.clone();
            let (row, column) =
                (row_of(item.position.clone(), &mut guards), column_of(item.channel.clone(), &mut guards));
            let mut printer =
                Printer::new(code, &factors.terms, &homes, Domain::at(share.point, item.lanes, guards));
            let sums = deposit.take(code, &mut printer, &item, 0);
            let places =
                printer.index(code, &((block.clone() * factors.shape[1] + row) * factors.shape[2] + column));
            code.run(share.targets.dot("store_lanes").call(vec![
                sums,
                printer.each(places),
                printer.exists_in_lane(),
            ]));
        });
    }
}
