//! The kernel for the gradients along the keys, and those of a head's scalars.
//!
//! A block goes back through one segment, a span at a time. With two sides it stores the span after and loads the span
//! before as it works, a chunk at a time, since a warp that starts more copies at once would have to wait for them.

use wavefold_ir::nests::NodeId;
use wavefold_ir::{Feedback, MatrixOperand};

use super::frame::Frame;
use super::layout::{KeyRows, WARP};
use super::memory::Memory;
use super::scan::{SPAN, SQUARE, Scan};
use super::tiles::{Octet, Phase, Window, key_tile};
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
    let partial_sums =
        partial_sums.then(|| plan.scratch(Scratch::overwritten("partial sums", "float*", bytes)));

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

/// One chunk of a span, for one slice of the keys.
struct Part {
    span: Expr,
    chunk: Expr,
    slice: Expr,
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
        let end = code.typed(
            "int",
            "end",
            wf("least").of(exprs!["int"]).call(exprs![&begin + segment_spans, spans]),
        );
        Self { frame, memory, layout, partial_sums, span_type, rows, saved_head, begin, end }
    }

    fn write(&self, code: &mut KernelBuilder) {
        match self.layout.slices(self.frame.scan) {
            1 => self.segment(code, &0.into()),
            slices => {
                code.looped("WF_ROLLED", "slice", exprs![slices], |code, slice| self.segment(code, &slice))
            }
        }
    }

    /// For one slice of the keys.
    fn segment(&self, code: &mut KernelBuilder, slice: &Expr) {
        let (Self { frame, memory, rows, begin, end, .. }, size) = (self, self.frame.checkpoint_size());
        let (Some(checkpoints), Some(ends)) = (memory.checkpoints, memory.ends) else {
            unreachable!("it runs backwards")
        };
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
            let step =
                code.index("own step", self.first_step(&(&span - 1)) + Expr::from("threadIdx.x") % SPAN);
            let valid_step = code.index("loaded step", begin.less(&span).select(step.clone(), 0.into()));
            let put_scalars =
                other.dot("put_scalars").call(frame.scalars(code, &valid_step, &step.less(&frame.steps)));
            code.when(works.clone(), |code| code.run(rows.dot("begin_span").call(exprs![&current])));
            code.when(is_double.into(), |code| code.run(put_scalars.clone()));
            code.run(Expr::from("__syncthreads").call(Vec::new()));
            code.looped("WF_ROLLED", "done", exprs![CHUNKS], |code, done| {
                let chunk = code.typed("int", "chunk", Expr::from(CHUNKS - 1) - done);
                code.when(is_double.into(), |code| self.exchange(code, &other, &span, &chunk, slice));
                let retreat = rows.dot("retreat").call(exprs![
                    &current,
                    chunk,
                    checkpoint_before(&span),
                    begin.less(&span)
                ]);
                code.when(works.clone(), |code| code.run(retreat));
            });
            if !is_double {
                code.run(Expr::from("__syncthreads").call(Vec::new()));
                code.run(put_scalars);
                code.looped(frame.scan.octet_loop(), "chunk", exprs![CHUNKS], |code, chunk| {
                    self.exchange(code, &other, &span, &chunk, slice)
                });
            }
            let is_computed = |&(operand, node): &_| frame.scan.is_computed(code.context, operand, node);
            let has_work = frame.scan.along_keys().iter().chain(&self.along_values()).any(is_computed);
            code.when(begin.less(&span).and(has_work.into()), |code| {
                code.run(wf("await_own_fetches").call(Vec::new()));
                code.looped(frame.scan.octet_loop(), "chunk", exprs![CHUNKS], |code, chunk| {
                    self.load(
                        code,
                        Phase::Compute,
                        &other,
                        &Part { span: &span - 1, chunk, slice: slice.clone() },
                    );
                });
            });
            code.run(wf("await_fetches").call(Vec::new()));
            self.store_scalars(code, &works, &span, slice);
        });
    }

    fn first_step(&self, span: &Expr) -> Expr {
        wf("Index").call(exprs![span]) * SPAN
    }

    /// Stores a chunk of the span that the tiles have finished with, and loads that of the one before `span`.
    fn exchange(&self, code: &mut KernelBuilder, tiles: &Expr, span: &Expr, chunk: &Expr, slice: &Expr) {
        let part = |span: Expr| Part { span, chunk: chunk.clone(), slice: slice.clone() };
        let finished = part(span + (self.layout.sides - 1));
        code.when(finished.span.less(&self.end), |code| {
            let octet = self.octet(code, Side::Keys, &finished, 0.into());
            self.frame.empty(code, Side::Keys, &octet, &|operand| key_tile(tiles, operand));
        });
        code.when(self.begin.less(span), |code| self.load(code, Phase::Fetch, tiles, &part(span - 1)));
    }

    fn threads(&self) -> usize {
        WARP * self.layout.warps()
    }

    fn octet(&self, code: &mut KernelBuilder, side: Side, part: &Part, index: Expr) -> Octet {
        let scan = self.frame.scan;
        let (tile, first_column, padded) = match side {
            Side::Keys => ("KeyPart", &part.slice * self.layout.keys, scan.padded_keys()),
            _ => ("ValuePart", 0.into(), scan.padded_values()),
        };
        let place = self.span_type.scoped(tile).scoped("octet").of(exprs![self.threads()]);
        let (first_step, is_padded) = (self.first_step(&part.span), padded > side.width(&scan.step));
        let window = Window { side, first_step, end_step: self.frame.steps.clone(), first_column, is_padded };
        self.frame.octet(code, place.call(exprs![index, &part.chunk * SQUARE]), &window)
    }

    /// The gradient of the readings, and the values unless the delta rule's errors take their place.
    fn along_values(&self) -> Vec<(MatrixOperand, NodeId)> {
        let scan = self.frame.scan;
        let values = (scan.step.feedback != Feedback::Delta).then(|| scan.operands[&MatrixOperand::Value]);
        scan.seed.into_iter().chain(values).map(|node| (MatrixOperand::Value, node)).collect()
    }

    fn load(&self, code: &mut KernelBuilder, phase: Phase, tiles: &Expr, part: &Part) {
        let (frame, octet) = (&self.frame, self.octet(code, Side::Keys, part, 0.into()));
        for operand in frame.scan.along_keys() {
            frame.fill(code, phase, &key_tile(tiles, operand.0), operand, &octet);
        }
        let octets = SQUARE * frame.scan.padded_values() / OCTET;
        for round in 0..octets.div_ceil(self.threads()) {
            let left = octets - round * self.threads();
            let has_one =
                if left < self.threads() { Expr::from("threadIdx.x").less(left) } else { true.into() };
            code.when(has_one, |code| {
                let octet = self.octet(code, Side::Values, part, round.into());
                for (kind, operand) in ["seed", "value"].into_iter().zip(self.along_values()) {
                    frame.fill(code, phase, &tiles.dot(kind).call(exprs![0]), operand, &octet);
                }
                code.when((phase == Phase::Fetch).into(), |code| self.fetch_feedback(code, tiles, &octet));
            });
        }
    }

    fn fetch_feedback(&self, code: &mut KernelBuilder, tiles: &Expr, octet: &Octet) {
        let (Self { frame, memory, .. }, scan) = (self, self.frame.scan);
        let tile = |kind, number: usize| tiles.dot(kind).call(exprs![number]);
        let fetch = |code: &mut KernelBuilder, tile: Expr, address: Expr| {
            code.run(tile.dot("fetch_octet").call(exprs![&octet.place, &octet.exists, address]));
        };
        let Some(feedback) = memory.feedback else { return };
        let address = frame.in_scratch(code, feedback, &self.saved_head, octet);
        fetch(code, tile("value", scan.writers() - 1), address);
        let address = match (&memory.value_gradients, memory.feedback_gradients) {
            (Some(stored), _) => {
                let point = frame.point_at(&octet.step);
                code.address(stored, &point) + frame.row_at(&octet.step) * scan.step.values + &octet.column
            }
            (None, scratch) => {
                frame.in_scratch(code, scratch.expect("one of the two has them"), &frame.own_head, octet)
            }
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
        code.when(works.clone().and(thread.less(SPAN)), |code| {
            let exists = code.typed("bool", "exists", step.less(&frame.steps));
            let sums = SCALARS.iter().enumerate().map(|(which, operand)| {
                let sum = self.rows.dot("scalar_gradient").call(exprs![which]);
                let sum = code.constant(&format!("{operand} gradient"), sum);
                let has_one =
                    frame.scan.operands.contains_key(operand) && frame.scan.step.width(*operand) == 1;
                let Some(scratch) = self.partial_sums.filter(|_| has_one) else { return sum };
                let kept = code
                    .storage(scratch)
                    .at((&frame.own_head * &frame.steps + &step) * SCALARS.len() + which);
                let earlier =
                    exists.clone().and(Expr::Int(0).less(slice)).select(kept.clone(), Expr::Float(0.0));
                let sum = code.constant("sum", earlier + sum);
                code.when(exists.clone(), |code| code.assign(&kept, sum.clone()));
                sum
            });
            let sums = Vec::from_iter(sums);
            let (zero, exists) = (Expr::Int(0), exists.and(slice.equals(self.layout.slices(frame.scan) - 1)));
            let octet = Octet {
                place: zero.clone(),
                step: step.clone(),
                column: zero.clone(),
                valid_column: zero,
                exists,
            };
            frame.empty(code, Side::Scalars, &octet, &|operand| {
                sums[usize::from(operand != SCALARS[0])].clone()
            });
        });
    }
}
