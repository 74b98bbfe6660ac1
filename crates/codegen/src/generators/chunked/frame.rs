//! What all kernels share: which head a block has, the memory between them, and the way of an octet to and from a tile.

use wavefold_ir::nests::{Access, NodeId};
use wavefold_ir::{DType, Decay, Feedback, MatrixOperand, MatrixResult, Op};

use super::layout::KeyRows;
use super::scan::{SPAN, SQUARE, Scan, Store};
use super::values::{Evaluator, copied_result, fetched_read};
use crate::context::Context;
use crate::cuda::{Expr, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};
use crate::matrix::rows::{OCTET, Side};
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

/// The memory through which the kernels of a scan and of its adjoint pass values on. Each head has a part of each.
pub(super) struct Memory {
    /// Of all rows.
    pub heads: Formula,
    /// Sub-steps count as steps.
    pub steps: Formula,
    /// From the forward pass: a state for each span, and what each step fed back.
    pub checkpoints: Option<ScratchId>,
    pub feedback: Option<ScratchId>,
    /// For the keys kernel: the gradient of the state at the end of each segment, and that of each step's feedback.
    pub ends: Option<ScratchId>,
    pub feedback_gradients: Option<ScratchId>,
    /// With the delta rule those are the gradients of the values, so this store may have them already.
    pub value_gradients: Option<Access>,
    pub segments: usize,
}

impl Memory {
    pub fn new(plan: &mut PlanBuilder, scan: &Scan, key_rows: Option<&KeyRows>) -> Self {
        let (context, nest) = (plan.context, scan.nest(plan.context));
        let heads = Formula::product(scan.member.free_axes().map(|axis| nest.axes[axis].extent)) * scan.step.heads;
        let steps = Formula::product([nest.axes[scan.time()].extent]) * scan.step.sub_steps;
        let pointer = if scan.element == DType::Bf16 { "wf::Bf16*" } else { "wf::F16*" };
        let state_bytes = 2 * scan.padded_keys() * scan.padded_values();
        let (has_feedback, row_bytes) = (scan.step.feedback != Feedback::None, &steps * (2 * scan.step.values));
        let mut saved = |name, pointer, bytes: Formula| {
            let buffer = scan.states.as_ref()?.buffer;
            let (_, rows) = context.schedule.nests.buffers[buffer].ty.lists.split_last()?;
            let bytes = bytes * Formula::product(rows.iter().copied()) * scan.step.heads;
            Some(plan.in_place_of(buffer, Scratch::overwritten(name, pointer, bytes)))
        };
        let checkpoints = saved("checkpoints", "uint4*", steps.div_ceil(SPAN) * state_bytes);
        let feedback = has_feedback.then(|| saved("feedback", pointer, row_bytes.clone())).flatten();

        let segments = key_rows.map_or(0, |layout| layout.segments);
        let mut own = |name, pointer, bytes: Formula| plan.scratch(Scratch::overwritten(name, pointer, bytes * heads.clone()));
        let ends = key_rows.map(|_| own("segment ends", "uint4*", (segments * state_bytes).into()));
        let is_whole = |store: &&Store| store.side == Side::Values && store.write.only_at.is_empty();
        let mut copies = scan.stores.iter().filter(is_whole).filter(|store| copied(context, scan, store).is_some());
        let value_gradients = copies.next().filter(|_| scan.step.feedback == Feedback::Delta);
        let value_gradients = value_gradients.map(|store| store.write.target.clone());
        let is_stored_apart = key_rows.is_some() && has_feedback && value_gradients.is_none();
        let feedback_gradients = is_stored_apart.then(|| own("feedback gradients", pointer, row_bytes));
        Self { heads, steps, checkpoints, feedback, ends, feedback_gradients, value_gradients, segments }
    }
}

/// The result that a store only copies from its tile, if it does.
fn copied(context: &Context, scan: &Scan, store: &Store) -> Option<NodeId> {
    let is_narrow = context.buffers.is_narrow(context.buffers.host(store.write.target.buffer));
    let (nest, is_row) = (scan.nest(context), store.need.is_row);
    let result = copied_result(scan.rows(nest, store.side), scan.element, store.need.node).filter(|_| is_narrow && is_row)?;
    let is_decay = matches!(nest.cell[result].op(), Some(Op::Matrix(_, MatrixResult::Gradient(MatrixOperand::Decay))));
    (!is_decay || scan.has_narrow_decays).then_some(result)
}

/// One block's head.
pub(super) struct Frame<'a> {
    pub scan: &'a Scan,
    /// Its index in time is 0.
    pub point: Vec<Expr>,
    pub head: Expr,
    /// Among those of all rows.
    pub own_head: Expr,
    /// The block's number among those of its head.
    pub part: Expr,
    /// Sub-steps count as steps.
    pub steps: Expr,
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
    pub first_column: Expr,
    /// Whether some of its columns lie beyond the row.
    pub is_padded: bool,
}

impl<'a> Frame<'a> {
    /// For a kernel in which each head has `parts` blocks. Its launches pass the indices of the loops around it first.
    pub fn new(code: &mut KernelBuilder, scan: &'a Scan, parts: impl FnOnce(&mut KernelBuilder) -> Expr) -> Self {
        let (nest, step) = (scan.nest(code.context), &scan.step);
        let mut point = vec![Expr::Int(0); nest.axes.len()];
        scan.member.bound.iter().for_each(|&axis| point[axis] = code.integer("iteration"));
        let (block, parts) = (Expr::from("blockIdx.x"), parts(code));
        let part = code.typed("int", "part", &block % &parts);
        let own_head = code.index("own head", block / parts);
        let head = code.typed("int", "head", &own_head % step.heads);
        let row = code.index("batch row", &own_head / step.heads);
        split_index(code, nest, &Vec::from_iter(scan.member.free_axes()), row, &mut point);
        let steps = code.extent(nest.axes[scan.time()].extent) * step.sub_steps;
        Self { scan, point, head, own_head, part, steps: code.index("steps", steps) }
    }

    /// Names the step's form for the prelude.
    pub fn form(&self, code: &mut KernelBuilder) -> Expr {
        let step = &self.scan.step;
        let element = wf(if self.scan.element == DType::Bf16 { "Bf16" } else { "F16" });
        let held_decay = if self.scan.has_narrow_decays { element.clone() } else { "float".into() };
        let decay = wf("Decay").scoped(match step.decay {
            Decay::None => "NONE",
            Decay::PerHead => "PER_HEAD",
            Decay::PerKey => "PER_KEY",
        });
        let feedback = wf("Feedback").scoped(match step.feedback {
            Feedback::None => "NONE",
            Feedback::Delta => "DELTA",
            Feedback::LowRank => "LOW_RANK",
        });
        let facts = exprs![element, held_decay, decay, step.is_logarithm, feedback, step.has_strength, step.reads_first];
        code.alias("Form", wf("MatrixForm").of(facts))
    }

    /// The head's number among those that the forward pass has saved something for.
    pub fn saved_head(&self, code: &mut KernelBuilder) -> Expr {
        let Some(states) = &self.scan.states else { return 0.into() };
        let mut rows = code.context.schedule.coordinates(states);
        rows.pop();
        let head = code.position(rows, &self.point) * self.scan.step.heads + &self.head;
        code.index("saved head", head)
    }

    /// The words of one state in a checkpoint's format.
    pub fn checkpoint_size(&self) -> usize {
        self.scan.padded_keys() * self.scan.padded_values() / OCTET
    }

    /// The address of an octet in memory that has a row of values for each step of each head.
    pub fn in_scratch(&self, code: &mut KernelBuilder, scratch: ScratchId, head: &Expr, octet: &Octet) -> Expr {
        code.storage(scratch) + (head * &self.steps + &octet.step) * self.scan.step.values + &octet.column
    }

    /// The nest's point for a step, which is counted forwards in both passes.
    pub fn point_at(&self, code: &mut KernelBuilder, step: &Expr) -> Vec<Expr> {
        let (mut point, time, t) = (self.point.clone(), self.scan.time(), step / self.scan.step.sub_steps);
        point[time] = match self.scan.is_adjoint() {
            true => code.extent(self.scan.nest(code.context).axes[time].extent) - 1 - t,
            false => t,
        };
        point
    }

    /// Which of an operand's rows the head has in a step.
    pub fn row_at(&self, step: &Expr) -> Expr {
        step % self.scan.step.sub_steps * self.scan.step.heads + &self.head
    }

    /// The step, or the last if there is no such.
    fn valid_step(&self, code: &mut KernelBuilder, step: &Expr) -> Expr {
        code.index("valid step", wf("least").call(exprs![step, &self.steps - 1]))
    }

    fn evaluator<'e>(
        &self,
        code: &mut KernelBuilder<'_, 'e>,
        side: Side,
        [step, column]: [&Expr; 2],
        result: &'e dyn Fn(NodeId) -> Expr,
    ) -> Evaluator<'e> {
        let rows = self.scan.rows(self.scan.nest(code.context), side);
        Evaluator { rows, point: self.point_at(code, step), column: column.clone(), result, known: Vec::new() }
    }
}

fn no_result(_: NodeId) -> Expr {
    unreachable!("an operand needs no result")
}

/// Loads.
impl Frame<'_> {
    pub fn octet(&self, code: &mut KernelBuilder, place: Expr, window: &Window) -> Octet {
        let (place, width) = (code.constant("place", place), window.side.width(&self.scan.step));
        let step = code.index("step", &window.first_step + place.dot("step"));
        let column = code.typed("int", "column", &window.first_column + place.dot("column"));
        let (is_inside, valid_column) = match window.is_padded {
            true => (column.less(width), wf("least").call(exprs![&column, width - OCTET])),
            false => (true.into(), column.clone()),
        };
        let exists = code.typed("bool", "exists", step.less(&self.steps).and(is_inside));
        Octet { place, step, column, valid_column, exists }
    }

    /// The tiles along the keys, of a chunk or a span.
    pub fn key_tile(holder: &Expr, operand: MatrixOperand) -> Expr {
        match operand {
            MatrixOperand::Query => holder.dot("reader").call(exprs![0]),
            MatrixOperand::Probe => holder.dot("reader").call(exprs![1]),
            MatrixOperand::Key => holder.dot("writer").call(exprs![0]),
            MatrixOperand::FeedbackKey => holder.dot("writer").call(exprs![1]),
            _ => holder.dot("decays").call(Vec::new()),
        }
    }

    pub fn fill_keys(&self, code: &mut KernelBuilder, holder: &Expr, octet: &Octet, wants_query: bool) {
        for (&operand, &node) in &self.scan.operands {
            if Side::of(&self.scan.step, operand) == Some(Side::Keys) && (wants_query || operand != MatrixOperand::Query) {
                self.fill(code, &Self::key_tile(holder, operand), operand, node, octet);
            }
        }
    }

    /// Beyond the steps and the row, a tile has what changes no state.
    pub fn fill(&self, code: &mut KernelBuilder, tile: &Expr, operand: MatrixOperand, node: NodeId, octet: &Octet) {
        let (scan, side) = (self.scan, Side::of(&self.scan.step, operand).expect("it is not the state"));
        let (rows, is_decay) = (scan.rows(scan.nest(code.context), side), operand == MatrixOperand::Decay);
        let held = if is_decay && !scan.has_narrow_decays { DType::F32 } else { scan.element };
        let pads_with_ones = is_decay && !scan.step.is_logarithm;
        let Octet { place, step, column, valid_column, exists } = octet;
        if fetched_read(code.context, scan, rows, node) == Some(held) && !pads_with_ones {
            // Nothing is read of what does not exist, but a mask for it may be.
            let has_masks = rows.work(rows.whole(node)).is_some_and(|work| work.operations > 0);
            let step = if has_masks { self.valid_step(code, step) } else { step.clone() };
            let mut evaluator = self.evaluator(code, side, [&step, column], &no_result);
            let (address, is_wanted) = evaluator.fetched(code, scan.element, node, &self.row_at(&step));
            return code.run(tile.dot("fetch_octet").call(exprs![place, exists.clone().and(is_wanted), address]));
        }
        let step = self.valid_step(code, step);
        let mut evaluator = self.evaluator(code, side, [&step, valid_column], &no_result);
        let value = evaluator.value(code, rows.whole(node), &self.row_at(&step)).octet();
        let padding = Expr::Float(pads_with_ones.into());
        code.run(tile.dot("put_octet").call(exprs![place, exists, value, padding]));
    }

    /// A step's decay and its strength, as far as the form has one of each for the whole head.
    pub fn scalars(&self, code: &mut KernelBuilder, step: &Expr, exists: &Expr) -> Vec<Expr> {
        let step = self.valid_step(code, step);
        let mut evaluator = self.evaluator(code, Side::Scalars, [&step, &0.into()], &no_result);
        let each = [MatrixOperand::Decay, MatrixOperand::Strength].map(|operand| {
            let neutral = Expr::Float((operand == MatrixOperand::Strength || !self.scan.step.is_logarithm).into());
            let node = self.scan.operands.get(&operand).filter(|_| self.scan.step.width(operand) == 1);
            let Some(&node) = node else { return neutral };
            let value = evaluator.value(code, evaluator.rows.whole(node), &self.row_at(&step)).expr;
            code.typed("float", &operand.to_string(), exists.clone().select(value, neutral))
        });
        each.into()
    }
}

/// Stores.
impl Frame<'_> {
    /// Those of one side. `holder` gives the tile that has the gradient of an operand, or for `Value` the readings.
    pub fn empty(&self, code: &mut KernelBuilder, side: Side, octet: &Octet, holder: &dyn Fn(MatrixOperand) -> Expr) {
        let (scan, nest) = (self.scan, self.scan.nest(code.context));
        let held = |result: NodeId| match nest.cell[result].op() {
            Some(&Op::Matrix(_, MatrixResult::Gradient(operand))) => holder(operand),
            _ => holder(MatrixOperand::Value),
        };
        let result = |node| match side {
            Side::Scalars => held(node),
            _ => held(node).dot("get_octet").call(exprs![&octet.place]),
        };
        // All the threads of a row take part in its sums, even where nothing is stored.
        let valid_step = self.valid_step(code, &octet.step);
        let (rows, point) = (scan.rows(nest, side), self.point_at(code, &valid_step));
        let column = octet.valid_column.clone();
        let mut evaluator = Evaluator { rows, point, column, result: &result, known: Vec::new() };
        for store in scan.stores.iter().filter(|store| store.side == side) {
            let (point, row) = (self.point_at(code, &octet.step), self.row_at(&octet.step));
            let tensor = code.address(&store.write.target, &point);
            let is_wanted = octet.exists.clone().and(code.pins_hold(&store.write.only_at, &point));
            let address = &tensor + &row * rows.width + &octet.column;
            if let Some(result) = copied(code.context, scan, store) {
                let copy = held(result).dot("copy_octet").call(exprs![&octet.place, address]);
                code.when(is_wanted, |code| code.run(copy));
                continue;
            }
            let value = evaluator.value(code, store.need, &self.row_at(&valid_step));
            if store.need.is_row {
                code.when(is_wanted, |code| code.run(wf("store_octet").call(vec![address, value.octet()])));
            } else {
                code.when(is_wanted.and(octet.column.equals(0)), |code| code.assign(&tensor.at(row), value.expr));
            }
        }
    }

    /// The spans that a head has in this call.
    pub fn spans(&self, code: &mut KernelBuilder) -> Expr {
        code.typed("int", "spans", (&self.steps + (SPAN - 1)) / SPAN)
    }

    pub fn chunks(&self, code: &mut KernelBuilder) -> Expr {
        code.typed("int", "chunks", (&self.steps + (SQUARE - 1)) / SQUARE)
    }
}
