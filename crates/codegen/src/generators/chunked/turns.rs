//! Which chunks a block of the columns kernel takes, in one pass through its ring.

use super::frame::Frame;
use super::scan::{SPAN, SQUARE};
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;

/// Backwards, turns are counted from the last chunk.
#[derive(Clone)]
pub(super) struct Turns {
    /// Those of the whole sequence.
    pub chunks: Expr,
    pub begin: Expr,
    /// The first whose results the block stores.
    pub first_own: Expr,
    pub end: Expr,
    /// The prelude's `Pace`, if a chunk may have a single step.
    pub pace: Option<Expr>,
}

/// The steps of one chunk.
pub(super) struct Steps {
    pub first: Expr,
    pub end: Expr,
}

impl Turns {
    pub fn all(chunks: Expr) -> Self {
        Self { begin: 0.into(), first_own: 0.into(), end: chunks.clone(), chunks, pace: None }
    }

    pub fn of_piece(self, code: &mut KernelBuilder, piece: &Expr) -> Self {
        let piece_chunks = code.integer("piece chunks");
        let begin = code.typed("int", "begin", piece * &piece_chunks);
        let end = wf("least").of(exprs!["int"]).call(exprs![&begin + piece_chunks, &self.chunks]);
        Self { first_own: begin.clone(), begin, end: code.typed("int", "end", end), ..self }
    }

    /// The same steps at a pace. Single steps trust no summary, so they start with the sequence.
    pub fn at(&self, code: &mut KernelBuilder, frame: &Frame, pace: Expr) -> Self {
        let chunks_for = |steps: Expr| pace.dot("chunks_for").call(vec![steps]);
        let chunks = code.typed("int", "turns", chunks_for(frame.steps.clone()));
        if self.end == self.chunks {
            return Self { pace: Some(pace), ..Self::all(chunks) };
        }
        let step_at = |turn: &Expr| wf("Index").call(exprs![turn]) * SQUARE;
        let end = wf("least").call(exprs![chunks_for(step_at(&self.end)), &chunks]);
        let first_own = code.typed("int", "first own", chunks_for(step_at(&self.begin)));
        let begin = pace.dot("is_single").call(Vec::new()).select(0.into(), self.begin.clone());
        let (begin, end) = (code.typed("int", "first turn", begin), code.typed("int", "end turn", end));
        Self { chunks, begin, first_own, end, pace: Some(pace) }
    }

    pub fn chunk_at(&self, frame: &Frame, turn: &Expr) -> Expr {
        if frame.scan.is_adjoint() { &self.chunks - 1 - turn } else { turn.clone() }
    }

    pub fn steps_at(&self, code: &mut KernelBuilder, frame: &Frame, turn: &Expr) -> Steps {
        let chunk = wf("Index").call(vec![self.chunk_at(frame, turn)]);
        let Some(pace) = &self.pace else {
            return Steps { first: code.index("first step", chunk * SQUARE), end: frame.steps.clone() };
        };
        let first = code.index("first step", chunk * pace.dot("steps"));
        let end = code.index("end step", wf("least").call(exprs![&first + pace.dot("steps"), &frame.steps]));
        Steps { first, end }
    }

    /// Whether a forward turn is the block's own and starts a span, and which span it is in.
    pub fn starts_span(&self, turn: &Expr) -> (Expr, Expr) {
        let step =
            wf("Index").call(exprs![turn]) * self.pace.as_ref().map_or(SQUARE.into(), |it| it.dot("steps"));
        let is_own = if self.first_own == self.begin { true.into() } else { turn.at_least(&self.first_own) };
        (is_own.and((&step % SPAN).equals(0)), step / SPAN)
    }
}
