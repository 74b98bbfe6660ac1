//! The way of an octet from memory to a tile, and back.
//!
//! A load has two phases, so that no warp waits for memory. The first starts a copy into the tile. If the cell computes
//! the operand, that is the copy of one of its inputs, and the second phase replaces it by the operand.

use wavefold_ir::nests::NodeId;
use wavefold_ir::{DType, MatrixOperand, MatrixResult, Op};

use super::frame::Frame;
use super::scan::{Scan, Store};
use super::values::{Evaluator, copied_result, fetched_read};
use crate::context::Context;
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;
use crate::matrix::rows::{OCTET, Side};
use crate::storage::ScratchId;

/// With more operations on each row, a loop over octets is not unrolled in full, which would spill registers.
const FEW_OPERATIONS: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Fetch,
    Compute,
}

/// A thread's octet in a tile.
pub(super) struct Octet {
    pub place: Expr,
    pub step: Expr,
    /// In the head's whole row.
    pub column: Expr,
    /// The same, or the nearest that there is.
    pub valid_column: Expr,
    pub exists: Expr,
}

/// Which octets of a head a tile holds.
pub(super) struct Window {
    pub side: Side,
    pub first_step: Expr,
    /// The steps from this one on count as padding.
    pub end_step: Expr,
    pub first_column: Expr,
    /// Whether some of its columns lie beyond the row.
    pub is_padded: bool,
}

/// The result that a store only copies from its tile, if it does.
pub(super) fn copied(context: &Context, scan: &Scan, store: &Store) -> Option<NodeId> {
    let is_narrow = context.buffers.is_narrow(context.buffers.host(store.write.target.buffer));
    let (nest, is_row) = (&scan.nest, store.need.is_row);
    let result = copied_result(scan.rows(store.side), scan.element, store.need.node)
        .filter(|_| is_narrow && is_row)?;
    let is_decay =
        matches!(nest.cell[result].op(), Some(Op::Matrix(_, MatrixResult::Gradient(MatrixOperand::Decay))));
    (!is_decay || scan.has_narrow_decays).then_some(result)
}

/// The tile for an operand along the keys, in a chunk or a span.
pub(super) fn key_tile(holder: &Expr, operand: MatrixOperand) -> Expr {
    match operand {
        MatrixOperand::Query => holder.dot("reader").call(exprs![0]),
        MatrixOperand::Probe => holder.dot("reader").call(exprs![1]),
        MatrixOperand::Key => holder.dot("writer").call(exprs![0]),
        MatrixOperand::FeedbackKey => holder.dot("writer").call(exprs![1]),
        _ => holder.dot("decays").call(Vec::new()),
    }
}

impl Scan {
    /// The prelude's macro for a loop that computes octets.
    pub fn octet_loop(&self) -> &'static str {
        if self.operations <= FEW_OPERATIONS { "WF_UNROLLED" } else { "WF_IN_PAIRS" }
    }

    /// The dtype of an operand's tile.
    fn held(&self, operand: MatrixOperand) -> DType {
        if operand == MatrixOperand::Decay && !self.has_narrow_decays { DType::F32 } else { self.element }
    }

    /// What changes no state, as a tile has beyond the steps and the row.
    fn padding(&self, operand: MatrixOperand) -> f32 {
        (operand == MatrixOperand::Strength || operand == MatrixOperand::Decay && !self.step.is_logarithm)
            .into()
    }

    /// Whether the load of a row needs its second phase.
    pub fn is_computed(&self, context: &Context, operand: MatrixOperand, node: NodeId) -> bool {
        let side = Side::of(&self.step, operand).expect("it is not the state");
        fetched_read(context, self, self.rows(side), node) != Some(self.held(operand))
            || self.padding(operand) != 0.0
    }

    pub fn along_keys(&self) -> Vec<(MatrixOperand, NodeId)> {
        let all = self.operands.iter().map(|(&operand, &node)| (operand, node));
        all.filter(|&(operand, _)| Side::of(&self.step, operand) == Some(Side::Keys)).collect()
    }
}

impl Frame<'_> {
    pub fn octet(&self, code: &mut KernelBuilder, place: Expr, window: &Window) -> Octet {
        let (place, width) = (code.constant("place", place), window.side.width(&self.scan.step));
        let step = code.index("step", &window.first_step + place.dot("step"));
        let column = code.typed("int", "column", &window.first_column + place.dot("column"));
        let (is_inside, valid_column) = match window.is_padded {
            true => (column.less(width), wf("least").call(exprs![&column, width - OCTET])),
            false => (true.into(), column.clone()),
        };
        let exists = code.typed("bool", "exists", step.less(&window.end_step).and(is_inside));
        Octet { place, step, column, valid_column, exists }
    }

    /// The address of an octet in memory that has a row of values for each step of each head.
    pub fn in_scratch(
        &self,
        code: &mut KernelBuilder,
        scratch: ScratchId,
        head: &Expr,
        octet: &Octet,
    ) -> Expr {
        code.storage(scratch) + (head * &self.steps + &octet.step) * self.scan.step.values + &octet.column
    }

    /// The step, or the last if there is no such.
    fn valid_step(&self, code: &mut KernelBuilder, step: &Expr) -> Expr {
        code.index("valid step", wf("least").call(exprs![step, &self.steps - 1]))
    }

    fn evaluator(&self, side: Side, step: &Expr, column: &Expr) -> Evaluator<'_> {
        Evaluator::new(self.scan.rows(side), self.point_at(step), column.clone())
    }

    /// One phase of loading an octet.
    pub fn fill(
        &self,
        code: &mut KernelBuilder,
        phase: Phase,
        tile: &Expr,
        (operand, node): (MatrixOperand, NodeId),
        octet: &Octet,
    ) {
        let (scan, side) = (self.scan, Side::of(&self.scan.step, operand).expect("it is not the state"));
        let (Octet { place, step, column, valid_column, exists }, rows) = (octet, scan.rows(side));
        let fetch =
            |is_wanted: Expr, address: Expr| tile.dot("fetch_octet").call(exprs![place, is_wanted, address]);
        if !scan.is_computed(code.context, operand, node) {
            if phase == Phase::Fetch {
                // Nothing is read of what does not exist, but a mask for it may be.
                let has_masks = rows.work(rows.whole(node)).is_some_and(|work| work.operations > 0);
                let step = if has_masks { self.valid_step(code, step) } else { step.clone() };
                let mut evaluator = self.evaluator(side, &step, column);
                let (address, is_wanted) = evaluator.fetched(code, scan.element, node, &self.row_at(&step));
                code.run(fetch(exists.clone().and(is_wanted), address));
            }
            return;
        }
        let step = self.valid_step(code, step);
        let mut evaluator = self.evaluator(side, &step, valid_column);
        evaluator.staged =
            (scan.held(operand) == scan.element).then(|| tile.dot("get_octet").call(exprs![place]));
        let value = evaluator.value(code, rows.whole(node), &self.row_at(&step)).octet();
        if phase == Phase::Compute {
            return code.run(tile.dot("put_octet").call(exprs![
                place,
                exists,
                value,
                Expr::Float(scan.padding(operand))
            ]));
        }
        evaluator.staged_from.into_iter().for_each(|address| code.run(fetch(exists.clone(), address)));
        evaluator
            .loaded_from
            .into_iter()
            .for_each(|address| code.run(wf("prefetch_octet").call(vec![address])));
    }

    /// A step's decay and its strength, as far as the form has one of each for the whole head.
    pub fn scalars(&self, code: &mut KernelBuilder, step: &Expr, exists: &Expr) -> Vec<Expr> {
        let step = self.valid_step(code, step);
        let mut evaluator = self.evaluator(Side::Scalars, &step, &0.into());
        let each = [MatrixOperand::Decay, MatrixOperand::Strength].map(|operand| {
            let padding = Expr::Float(self.scan.padding(operand));
            let node = self.scan.operands.get(&operand).filter(|_| self.scan.step.width(operand) == 1);
            let Some(&node) = node else { return padding };
            let value = evaluator.value(code, evaluator.rows.whole(node), &self.row_at(&step)).expr;
            code.typed("float", &operand.to_string(), exists.clone().select(value, padding))
        });
        each.into()
    }

    /// The stores of one side. `holder` gives what has the gradient of an operand, or for `Value` the readings.
    pub fn empty(
        &self,
        code: &mut KernelBuilder,
        side: Side,
        octet: &Octet,
        holder: &dyn Fn(MatrixOperand) -> Expr,
    ) {
        let scan = self.scan;
        let held = |result: NodeId| match scan.nest.cell[result].op() {
            Some(&Op::Matrix(_, MatrixResult::Gradient(operand))) => holder(operand),
            _ => holder(MatrixOperand::Value),
        };
        // All the threads of a row take part in its reductions, even where nothing is stored.
        let valid_step = self.valid_step(code, &octet.step);
        let mut evaluator = self.evaluator(side, &valid_step, &octet.valid_column);
        for result in
            scan.nest.cell.ids().filter(|&node| Side::of_result(&scan.nest.cell, node) == Some(side))
        {
            let octet = held(result).dot("get_octet").call(exprs![&octet.place]);
            evaluator.results.insert(result, if side == Side::Scalars { held(result) } else { octet });
        }
        let (point, row) = (self.point_at(&octet.step), self.row_at(&octet.step));
        for store in scan.stores.iter().filter(|store| store.side == side) {
            let tensor = code.address(&store.write.target, &point);
            let is_wanted = octet.exists.clone().and(code.pins_hold(&store.write.only_at, &point));
            let address = &tensor + &row * side.width(&scan.step) + &octet.column;
            if let Some(result) = copied(code.context, scan, store) {
                let copy = held(result).dot("copy_octet").call(exprs![&octet.place, address]);
                code.when(is_wanted, |code| code.run(copy));
                continue;
            }
            let value = evaluator.value(code, store.need, &self.row_at(&valid_step));
            if store.need.is_row {
                code.when(is_wanted, |code| code.run(wf("store_octet").call(vec![address, value.octet()])));
            } else {
                code.when(is_wanted.and(octet.column.equals(0)), |code| {
                    code.assign(&tensor.at(&row), value.expr)
                });
            }
        }
    }
}
