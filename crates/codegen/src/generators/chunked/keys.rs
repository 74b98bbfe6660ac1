//! The kernel for the gradients along the keys, and those of a head's scalars.
//!
//! A block goes back through one segment, a span at a time. With two sides it stores the span after and loads the span
//! before as it works, a chunk at a time, since a warp that starts more copies at once would have to wait for them.

use wavefold_ir::{Feedback, MatrixOperand};

use super::frame::{Frame, Memory, Octet, Window};
use super::layout::{KeyRows, WARP};
use super::scan::{SPAN, SQUARE, Scan};
use crate::cuda::{Blocks, Expr, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::matrix::rows::{OCTET, Side};
use crate::plan::Scratch;
use crate::storage::ScratchId;

const CHUNKS: usize = SPAN / SQUARE;
const SCALARS: [MatrixOperand; 2] = [MatrixOperand::Decay, MatrixOperand::Strength];

pub(super) fn emit(plan: &mut PlanBuilder, scan: &Scan, memory: &Memory, layout: &KeyRows) {
    let has_scalars = scan.stores.iter().any(|store| store.side == Side::Scalars);
    let bytes = &memory.heads * memory.steps.clone() * (SCALARS.len() * size_of::<f32>());
    let partial_sums = has_scalars && layout.slices(scan) > 1;
    let partial_sums = partial_sums.then(|| plan.scratch(Scratch::overwritten("partial sums", "float*", bytes)));

    let mut code = KernelBuilder::new(plan);
    Kernel::begin(&mut code, scan, memory, layout, partial_sums).write(&mut code);
    code.describe_ownership(&format!(
        "A block has one segment of one head's steps, and {} keys at a time. A warp holds 16 rows of the state's gradient.",
        layout.keys
    ));
    let about = "Finds the gradients of queries, keys and decays, from checkpoints of the state.".into();
    let (shared_bytes, together) = (layout.shared_bytes(scan), layout.together);
    let blocks = Blocks { shared_bytes, together, ..Blocks::of(WARP * layout.warps()) };
    let kernel = code.finish("key_gradients", about, Role::Fused, blocks);

    let spans = memory.steps.div_ceil(SPAN);
    let segment_spans = plan.define(spans.div_ceil(layout.segments));
    let segments = plan.define(spans.div_ceil(segment_spans.clone()));
    let integers = [plan.loop_indices(), vec![segments.clone(), segment_spans]].concat();
    plan.launch(kernel, &memory.heads * segments, integers);
    plan.list_kernel(kernel);
}

struct Kernel<'a> {
    frame: Frame<'a>,
    memory: &'a Memory,
    layout: &'a KeyRows,
    /// Of the scalars' gradients, over the keys so far.
    partial_sums: Option<ScratchId>,
    span_type: Expr,
    rows: Expr,
    saved_head: Expr,
    /// The block's spans.
    begin: Expr,
    end: Expr,
}

impl<'a> Kernel<'a> {
    fn begin(
        code: &mut KernelBuilder,
        scan: &'a Scan,
        memory: &'a Memory,
        layout: &'a KeyRows,
        partial_sums: Option<ScratchId>,
    ) -> Self {
        let frame = Frame::new(code, scan, |code| code.integer("segments"));
        let (form, segment_spans) = (frame.form(code), code.integer("segment spans"));
        let span_type = code.alias("Span", wf("Span").of(exprs![form, layout.keys, scan.padded_values()]));
        let rows = wf("StateRows").of(exprs![&span_type, layout.sides, layout.shared_bytes(scan)]);
        let rows = code.variable("rows", rows.call(Vec::new()));
        let (saved_head, spans) = (frame.saved_head(code), frame.spans(code));
        let begin = code.typed("int", "begin", &frame.part * &segment_spans);
        let end = code.typed("int", "end", wf("least").of(exprs!["int"]).call(exprs![&begin + segment_spans, spans]));
        Self { frame, memory, layout, partial_sums, span_type, rows, saved_head, begin, end }
    }

    fn write(&self, code: &mut KernelBuilder) {
        match self.layout.slices(self.frame.scan) {
            1 => self.segment(code, &0.into()),
            slices => code.looped("WF_ROLLED", "slice", exprs![slices], |code, slice| self.segment(code, &slice)),
        }
    }

    /// For one slice of the keys.
    fn segment(&self, code: &mut KernelBuilder, slice: &Expr) {
        let (Self { frame, memory, rows, begin, end, .. }, size) = (self, self.frame.checkpoint_size());
        let (Some(checkpoints), Some(ends)) = (memory.checkpoints, memory.ends) else { unreachable!("it runs backwards") };
        let own_rows = slice * (self.layout.keys * frame.scan.padded_values() / OCTET);
        let checkpoints = code.storage(checkpoints) + &self.saved_head * frame.spans(code) * size + &own_rows;
        let checkpoints = code.constant("head checkpoints", checkpoints);
        let checkpoint_before = |span: &Expr| &checkpoints + wf("Index").call(vec![span - 1]) * size;
        let last = code.storage(ends) + (&frame.own_head * memory.segments + &frame.part) * size + own_rows;
        code.run(rows.dot("start_from").call(vec![last]));
        code.run(rows.dot("fetch_checkpoint").call(exprs![checkpoint_before(end), true]));

        let is_double = self.layout.sides == 2;
        code.comment("The first turn only loads.");
        code.looped("WF_ROLLED", "turn", exprs![end - begin + self.layout.sides], |code, turn| {
            let span = code.typed("int", "span", end - turn);
            let works = code.typed("bool", "works", span.less(end).and(span.at_least(begin)));
            let [current, other] = [("current", 0), ("other", 1)]
                .map(|(name, shift)| code.constant(name, rows.dot("side_of").call(vec![&span + shift])));
            let step = code.index("own step", self.first_step(&(&span - 1)) + Expr::from("threadIdx.x") % SPAN);
            let valid_step = code.index("loaded step", begin.less(&span).select(step.clone(), 0.into()));
            let put_scalars = other.dot("put_scalars").call(frame.scalars(code, &valid_step, &step.less(&frame.steps)));
            code.when(works.clone(), |code| code.run(rows.dot("begin_span").call(exprs![&current])));
            code.when(is_double.into(), |code| code.run(put_scalars.clone()));
            code.run(Expr::from("__syncthreads").call(Vec::new()));
            code.looped("WF_ROLLED", "done", exprs![CHUNKS], |code, done| {
                let chunk = code.typed("int", "chunk", Expr::from(CHUNKS - 1) - done);
                code.when(is_double.into(), |code| self.exchange(code, &other, &span, &chunk, slice));
                let retreat = rows.dot("retreat").call(exprs![&current, chunk, checkpoint_before(&span), begin.less(&span)]);
                code.when(works.clone(), |code| code.run(retreat));
            });
            if !is_double {
                code.run(Expr::from("__syncthreads").call(Vec::new()));
                code.run(put_scalars);
                code.looped("WF_UNROLLED", "chunk", exprs![CHUNKS], |code, chunk| self.exchange(code, &other, &span, &chunk, slice));
            }
            code.run(wf("await_fetches").call(Vec::new()));
            self.store_scalars(code, &works, &span, slice);
        });
    }

    fn first_step(&self, span: &Expr) -> Expr {
        wf("Index").call(exprs![span]) * SPAN
    }

    /// Stores a chunk of the span that the tiles have finished with, and loads that of the one before `span`.
    fn exchange(&self, code: &mut KernelBuilder, tiles: &Expr, span: &Expr, chunk: &Expr, slice: &Expr) {
        let (frame, scan, threads) = (&self.frame, self.frame.scan, WARP * self.layout.warps());
        let place = |part, index: Expr| {
            self.span_type.scoped(part).scoped("octet").of(exprs![threads]).call(exprs![index, chunk * SQUARE])
        };
        let along_keys = |span: &Expr| Window {
            side: Side::Keys,
            first_step: self.first_step(span),
            first_column: slice * self.layout.keys,
            is_padded: scan.padded_keys() > scan.step.keys,
        };
        let finished = span + (self.layout.sides - 1);
        code.when(finished.less(&self.end), |code| {
            let octet = frame.octet(code, place("KeyPart", 0.into()), &along_keys(&finished));
            frame.empty(code, Side::Keys, &octet, &|operand| Frame::key_tile(tiles, operand));
        });
        code.when(self.begin.less(span), |code| {
            let window = along_keys(&(span - 1));
            let octet = frame.octet(code, place("KeyPart", 0.into()), &window);
            frame.fill_keys(code, tiles, &octet, true);
            let is_padded = scan.padded_values() > scan.step.values;
            let window = Window { side: Side::Values, first_column: 0.into(), is_padded, ..window };
            let count = (SQUARE * scan.padded_values() / OCTET).div_ceil(threads);
            code.looped("WF_UNROLLED", "i", exprs![count], |code, index| {
                let octet = frame.octet(code, place("ValuePart", index), &window);
                self.fill_values(code, tiles, &octet);
            });
        });
    }

    fn fill_values(&self, code: &mut KernelBuilder, tiles: &Expr, octet: &Octet) {
        let (Self { frame, memory, .. }, scan) = (self, self.frame.scan);
        let tile = |kind, number: usize| tiles.dot(kind).call(exprs![number]);
        let fetch = |code: &mut KernelBuilder, tile: Expr, address: Expr| {
            code.run(tile.dot("fetch_octet").call(exprs![&octet.place, &octet.exists, address]));
        };
        frame.fill(code, &tile("seed", 0), MatrixOperand::Value, scan.seed.expect("it runs backwards"), octet);
        if scan.step.feedback != Feedback::Delta {
            frame.fill(code, &tile("value", 0), MatrixOperand::Value, scan.operands[&MatrixOperand::Value], octet);
        }
        let Some(feedback) = memory.feedback else { return };
        let address = frame.in_scratch(code, feedback, &self.saved_head, octet);
        fetch(code, tile("value", scan.writers() - 1), address);
        let address = match (&memory.value_gradients, memory.feedback_gradients) {
            (Some(stored), _) => {
                let point = frame.point_at(code, &octet.step);
                code.address(stored, &point) + frame.row_at(&octet.step) * scan.step.values + &octet.column
            }
            (None, scratch) => frame.in_scratch(code, scratch.expect("one of the two has them"), &frame.own_head, octet),
        };
        fetch(code, tile("seed", 1), address);
    }

    /// Each of the first threads has a step.
    fn store_scalars(&self, code: &mut KernelBuilder, works: &Expr, span: &Expr, slice: &Expr) {
        let (frame, thread) = (&self.frame, Expr::from("threadIdx.x"));
        if frame.scan.stores.iter().all(|store| store.side != Side::Scalars) {
            return;
        }
        let step = code.index("step", self.first_step(span) + &thread);
        code.when(works.clone().and(thread.less(SPAN)).and(step.less(&frame.steps)), |code| {
            let sums = SCALARS.iter().enumerate().map(|(which, operand)| {
                let sum = self.rows.dot("scalar_gradient").call(exprs![which]);
                let has_one = frame.scan.operands.contains_key(operand) && frame.scan.step.width(*operand) == 1;
                let Some(scratch) = self.partial_sums.filter(|_| has_one) else { return sum };
                let kept = code.storage(scratch).at((&frame.own_head * &frame.steps + &step) * SCALARS.len() + which);
                let sum = code.constant("sum", slice.equals(0).select(Expr::Float(0.0), kept.clone()) + sum);
                code.assign(&kept, sum.clone());
                sum
            });
            let sums = Vec::from_iter(sums);
            let (zero, exists) = (Expr::Int(0), slice.equals(self.layout.slices(frame.scan) - 1));
            let octet = Octet { place: zero.clone(), step: step.clone(), column: zero.clone(), valid_column: zero, exists };
            frame.empty(code, Side::Scalars, &octet, &|operand| sums[usize::from(operand != SCALARS[0])].clone());
        });
    }
}
