//! The kernel that takes a state, or its gradient, through all steps.
//!
//! Producer warps bring chunks into a ring of slots and prepare them. Consumer warps hold the state, and leave their
//! results in each slot, for its producer to store before it loads the next chunk.

use super::frame::Frame;
use super::layout::{Columns, Pieces, WARP};
use super::memory::Memory;
use super::producers::Producers;
use super::scan::{SPAN, SQUARE, Scan};
use super::turns::Turns;
use crate::cuda::{Blocks, Expr, KernelId, Role, exprs, wf};
use crate::emit::{KernelBuilder, PlanBuilder};
use crate::matrix::rows::OCTET;
use crate::plan::{Formula, Scratch};
use crate::storage::ScratchId;

/// Which steps a block takes, and from what.
#[derive(Clone, Copy, PartialEq)]
enum Task {
    Whole,
    /// A piece, from zeros. Further columns start as the identity and get no values, so they end as the matrix that the
    /// piece multiplies any state by.
    Summarise(ScratchId),
    /// A piece, from what the summaries make of the first state.
    Piece(ScratchId),
}

pub(super) fn emit(
    plan: &mut PlanBuilder,
    scan: &Scan,
    memory: &Memory,
    whole: &Columns,
    pieces: Option<&Pieces>,
) {
    let segment_chunks = memory.steps.div_ceil(SPAN).div_ceil(memory.segments.max(1)) * (SPAN / SQUARE);
    let launch = |plan: &mut PlanBuilder,
                  layout: &Columns,
                  task: Task,
                  pieces: Formula,
                  piece_chunks: Option<Formula>| {
        let kernel = Kernel::write(plan, scan, memory, layout, task);
        let blocks = &memory.heads * layout.slices(scan, matches!(task, Task::Summarise(_))) * pieces.clone();
        let mut integers = plan.loop_indices();
        integers.extend(piece_chunks.into_iter().flat_map(|chunks| [pieces.clone(), chunks]));
        integers.extend(memory.ends.map(|_| segment_chunks.clone()));
        plan.launch(kernel, blocks, integers);
        plan.list_kernel(kernel);
    };
    let at_once = |plan: &mut PlanBuilder| launch(plan, whole, Task::Whole, 1.into(), None);
    let Some(&Pieces { ref layout, count, from_steps }) = pieces else { return at_once(plan) };
    let in_pieces = |plan: &mut PlanBuilder| {
        let bytes = (count - 1) * 2 * scan.padded_keys() * layout.slices(scan, true) * layout.columns;
        let summaries = plan.scratch(Scratch::overwritten("summaries", "uint4*", &memory.heads * bytes));
        let chunks = memory.steps.div_ceil(SQUARE);
        let piece_chunks = plan.define(chunks.div_ceil(count));
        let pieces = plan.define(chunks.div_ceil(piece_chunks.clone()));
        launch(plan, layout, Task::Summarise(summaries), pieces.clone() - 1, Some(piece_chunks.clone()));
        launch(plan, layout, Task::Piece(summaries), pieces, Some(piece_chunks));
    };
    plan.either(memory.steps.less(from_steps), at_once, in_pieces);
}

struct Kernel<'a> {
    frame: Frame<'a>,
    memory: &'a Memory,
    layout: &'a Columns,
    task: Task,
    chunk_type: Expr,
    turns: Turns,
    piece: Expr,
    /// The head's first summary, and the squares in a row of one.
    summaries: Option<(Expr, usize)>,
    segment_chunks: Expr,
    saved_head: Expr,
    first_column: Expr,
}

impl<'a> Kernel<'a> {
    fn write(
        plan: &mut PlanBuilder,
        scan: &'a Scan,
        memory: &'a Memory,
        layout: &'a Columns,
        task: Task,
    ) -> KernelId {
        let mut code = KernelBuilder::new(plan);
        let kernel = Self::begin(&mut code, scan, memory, layout, task);
        if scan.is_adjoint() || kernel.summarises() {
            kernel.pass(&mut code, &kernel.turns);
        } else {
            code.looped("WF_AT_EACH_PACE", "pace", Vec::new(), |code, pace| {
                let turns = kernel.turns.at(code, &kernel.frame, pace);
                kernel.pass(code, &turns);
            });
        }
        let Columns { columns, slots, together } = *layout;
        code.describe_ownership(&format!(
            "A block has {columns} columns of one head's state, and each consumer warp holds 16 of them. \
             Each of {slots} producer warps loads, prepares and finally stores the chunks of one slot."
        ));
        let (purpose, about) = match (task, scan.is_adjoint()) {
            (Task::Summarise(_), _) => {
                ("summarise_pieces", "Finds what each piece of the sequence does to any state.")
            }
            (_, false) => ("chunks", "Takes a matrix state through its steps, 16 at a time."),
            (_, true) => {
                ("chunks_back", "Takes the gradient of a matrix state back through its steps, 16 at a time.")
            }
        };
        let blocks =
            Blocks { shared_bytes: layout.shared_bytes(scan), together, ..Blocks::of(WARP * layout.warps()) };
        code.finish(purpose, about.into(), Role::Fused, blocks)
    }

    fn begin(
        code: &mut KernelBuilder,
        scan: &'a Scan,
        memory: &'a Memory,
        layout: &'a Columns,
        task: Task,
    ) -> Self {
        let (slices, mut pieces) = (layout.slices(scan, matches!(task, Task::Summarise(_))), Expr::Int(1));
        let frame = Frame::new(code, scan, |code| {
            if task != Task::Whole {
                pieces = code.integer("pieces");
            }
            &pieces * slices
        });
        let (form, chunks) = (frame.form(code), frame.chunks(code));
        let sizes = exprs![form, scan.padded_keys(), layout.columns, Columns::value_tiles(scan)];
        let chunk_type = code.alias("Chunk", wf("Chunk").of(sizes));
        let first_column = code.typed("int", "first column", &frame.part % slices * layout.columns);
        let piece = code.typed("int", "piece", &frame.part / slices);
        let (mut turns, mut summaries) = (Turns::all(chunks), None);
        if let Task::Summarise(scratch) | Task::Piece(scratch) = task {
            turns = turns.of_piece(code, &piece);
            let across = layout.slices(scan, true) * layout.consumers();
            let count = pieces - usize::from(task == Task::Piece(scratch));
            let first = code.storage(scratch) + &frame.own_head * count * summary_size(scan, across);
            summaries = Some((code.constant("head summaries", first), across));
        }
        let segment_chunks = memory.ends.map_or(Expr::Int(0), |_| code.integer("segment chunks"));
        let saved_head = frame.saved_head(code);
        Self {
            frame,
            memory,
            layout,
            task,
            chunk_type,
            turns,
            piece,
            summaries,
            segment_chunks,
            saved_head,
            first_column,
        }
    }

    fn summarises(&self) -> bool {
        matches!(self.task, Task::Summarise(_))
    }

    /// Takes all the turns through one ring.
    fn pass(&self, code: &mut KernelBuilder, turns: &Turns) {
        let Self { frame, memory, layout, chunk_type, saved_head, first_column, .. } = self;
        let sizes = exprs![chunk_type, layout.consumers(), layout.slots, layout.shared_bytes(frame.scan)];
        let ring = &code.variable("ring", wf("ChunkRing").of(sizes).call(Vec::new()));
        let summarises = self.summarises();
        let producers = Producers {
            frame,
            memory,
            layout,
            turns,
            summarises,
            chunk_type,
            ring,
            saved_head,
            first_column,
        };
        code.cases(vec![ring.dot("is_consumer").call(Vec::new()), true.into()], |code, case| match case {
            0 => self.consume(code, ring, turns),
            _ => producers.write(code),
        });
        if let Some(pace) = &turns.pace {
            code.run(ring.dot("close").call(exprs![pace]));
        }
    }

    fn consume(&self, code: &mut KernelBuilder, ring: &Expr, turns: &Turns) {
        let (Frame { scan, point, head, .. }, Turns { chunks, begin, end, pace, .. }) = (&self.frame, turns);
        let (step, own) = (&scan.step, ring.dot("warp_number").call(Vec::new()));
        let state = code.variable("state", wf("StateColumns").of(exprs![&self.chunk_type]).call(vec![own]));
        let column = code.typed("int", "column", &self.first_column + state.dot("own") * SQUARE);
        let (lies_as, in_tensor) =
            (exprs![step.keys, step.values, step.is_transposed], head * (step.keys * step.values));
        let own_square = &column * (WARP / SQUARE);
        if self.summarises() {
            code.run(state.dot("start_as_identity").call(exprs![&column - scan.padded_values()]));
        } else {
            let initial = code.source(&scan.initial, point) + &in_tensor;
            code.run(state.dot("start_from").of(lies_as.clone()).call(exprs![&column, initial]));
        }
        if let (Task::Piece(_), Some((summaries, across))) = (self.task, &self.summaries) {
            let skipped = Expr::Int(0).less(begin).select(self.piece.clone(), 0.into());
            code.repeat("int".into(), "earlier", [0.into(), skipped, 1.into()], |code, earlier| {
                let summary = summaries + earlier * summary_size(scan, *across);
                let sizes = exprs![*across, scan.padded_values() / SQUARE];
                code.run(state.dot("skip_piece").of(sizes).call(exprs![summary, &column / SQUARE]));
            });
        }
        code.repeat("int".into(), "turn", [begin.clone(), end.clone(), 1.into()], |code, turn| {
            self.save(code, &state, turns, &turn, &own_square);
            let chunk = code.constant("chunk", ring.dot("await_ready").call(Vec::new()));
            let gives = exprs![!self.summarises(), scan.has_second_result() && !self.summarises()];
            let take = if scan.is_adjoint() { state.dot("retreat") } else { state.dot("advance").of(gives) };
            code.run(take.call([chunk].into_iter().chain(pace.clone()).collect()));
            code.run(ring.dot("mark_used").call(Vec::new()));
        });
        if let (true, Some((summaries, across))) = (self.summarises(), &self.summaries) {
            let summary = summaries + &self.piece * summary_size(scan, *across) + own_square;
            return code.run(state.dot("save_checkpoint").of(exprs![*across]).call(vec![summary]));
        }
        if let Some(pace) = pace {
            code.assign(&pace.dot("is_spoilt"), state.dot("is_spoilt").call(Vec::new()));
        }
        for write in &scan.lasts {
            let is_due = if self.task == Task::Whole { true.into() } else { end.equals(chunks) };
            let is_wanted = is_due.and(code.pins_hold(&write.only_at, point));
            let last = code.address(&write.target, point) + &in_tensor;
            code.when(is_wanted, |code| {
                code.run(state.dot("end_in").of(lies_as.clone()).call(exprs![&column, last]))
            });
        }
    }

    /// Keeps the state for the keys kernel: forwards at the start of a span, and backwards at the end of a segment.
    fn save(&self, code: &mut KernelBuilder, state: &Expr, turns: &Turns, turn: &Expr, own_square: &Expr) {
        let (frame, memory) = (&self.frame, self.memory);
        let scratch = if frame.scan.is_adjoint() { memory.ends } else { memory.checkpoints };
        let Some(scratch) = scratch.filter(|_| !self.summarises()) else { return };
        let (is_due, number) = if frame.scan.is_adjoint() {
            let (chunk, length) =
                (turns.chunk_at(frame, turn), Expr::from("int").call(exprs![&self.segment_chunks]));
            let is_due = turn.equals(0).or(((&turns.chunks - turn) % &length).equals(0));
            (is_due, &frame.own_head * memory.segments + chunk / length)
        } else {
            let (is_due, span) = turns.starts_span(turn);
            (is_due, &self.saved_head * frame.spans(code) + span)
        };
        let square = code.storage(scratch) + number * frame.checkpoint_size() + own_square;
        let across = exprs![frame.scan.padded_values() / SQUARE];
        code.when(is_due, |code| code.run(state.dot("save_checkpoint").of(across).call(vec![square])));
    }
}

/// In words of 16 bytes, if it has this many squares in a row.
fn summary_size(scan: &Scan, across: usize) -> usize {
    scan.padded_keys() * across * SQUARE / OCTET
}
