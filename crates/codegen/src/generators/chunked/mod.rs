//! The chunked generator, which takes the steps of a [linear matrix state](crate::matrix) 16 at a time, on the tensor
//! cores.
//!
//! Within a *chunk*, each reading is that of the chunk's first state, plus what the chunk's earlier writes have added.
//! Both are matrix products, and so is the chunk's effect on the state. Feedback also needs the inverse of a triangular
//! matrix of 16 by 16.
//!
//! | Kernel | A warp holds | It gives |
//! |---|---|---|
//! | `columns`, forwards | 16 columns of the state | the readings; for training also a checkpoint before each *span* of four chunks |
//! | `columns`, backwards | 16 columns of its gradient | the gradients of the values; that of the state at the end of each *segment* of spans |
//! | `keys` | 16 rows of that gradient | the gradients of all other operands, for all segments at once |
//!
//! With few heads and rows, blocks divide the columns. A long sequence is then also cut into *pieces*: a first launch
//! finds what each piece does to any state, and all pieces then run at once. No block waits for another.
//!
//! Forwards, a block whose state ends with NaN or an infinity runs again with one step in each chunk, so that these reach
//! only the results that the user's loop would give them to.

mod columns;
mod cost;
mod frame;
mod keys;
mod layout;
mod memory;
mod producers;
mod scan;
mod tiles;
mod turns;
mod values;

use std::fmt;
use std::rc::Rc;

use wavefold_ir::schedule::Wavefront;
use wavefold_ir::{Precision, ensure};

use self::layout::{Columns, KeyRows, Pieces};
use self::scan::Scan;
use crate::context::Context;
use crate::cuda::Engine;
use crate::emit::PlanBuilder;
use crate::generator::{Candidate, Generator, Offer};
use crate::plan;

/// How many layouts a tuner is offered.
const MOST_CANDIDATES: usize = 4;

pub(crate) struct Chunked;

struct ChunkedCandidate {
    scan: Rc<Scan>,
    columns: Columns,
    /// For long calls, if those are faster in pieces.
    pieces: Option<Pieces>,
    /// None unless a backward pass is asked for those gradients.
    key_rows: Option<KeyRows>,
}

impl Generator for Chunked {
    fn name(&self) -> &'static str {
        "chunked"
    }

    fn manner(&self) -> &'static str {
        "in chunks of 16 steps on the tensor cores, with its matrix state on chip"
    }

    fn prelude(&self) -> &'static [&'static str] {
        &[
            include_str!("prelude/squares.cuh"),
            include_str!("prelude/form.cuh"),
            include_str!("prelude/chunk.cuh"),
            include_str!("prelude/columns.cuh"),
            include_str!("prelude/span.cuh"),
            include_str!("prelude/rows.cuh"),
        ]
    }

    fn takes_matrix_steps(&self) -> bool {
        true
    }

    fn candidates(&self, context: &Context, wavefront: &Wavefront) -> Offer {
        let is_half = matches!(context.request.precision, Precision::F16 | Precision::Bf16);
        ensure!(is_half, "it needs f16 or bf16");
        let [member] = &wavefront.members[..] else { return Err("it has several cells".into()) };
        let scan = Rc::new(Scan::new(context, member)?);
        let key_rows = scan.wants_key_rows().then(|| KeyRows::fastest(context, &scan));
        let mut all = Columns::all(context, &scan);
        ensure!(!all.is_empty() && key_rows != Some(None), "its chunks do not fit in shared memory");
        all.sort_by(|a, b| {
            cost::columns_us(context, &scan, a).total_cmp(&cost::columns_us(context, &scan, b))
        });
        let candidates = all.iter().take(MOST_CANDIDATES).map(|&columns| {
            let pieces = cost::best_pieces(context, &scan, &columns, &all);
            Rc::new(ChunkedCandidate { scan: scan.clone(), columns, pieces, key_rows: key_rows.flatten() })
                as _
        });
        Ok(candidates.collect())
    }
}

impl Candidate for ChunkedCandidate {
    fn estimate_us(&self, context: &Context) -> Option<f64> {
        let keys_us = self.key_rows.map_or(0.0, |layout| cost::key_rows_us(context, &self.scan, &layout));
        Some(cost::columns_us(context, &self.scan, &self.columns) + keys_us)
    }

    fn layout(&self) -> plan::Layout {
        plan::Layout {
            generator: Chunked.name(),
            engine: Some(Engine::Warp),
            block_units: Some(self.columns.columns),
            ..plan::Layout::default()
        }
    }

    fn emit(&self, plan: &mut PlanBuilder) {
        let direction = if self.scan.is_adjoint() { "backwards, " } else { "" };
        plan.note(format!("chunked: {direction}{}", self.scan.step));
        plan.note(format!("  {self}"));
        let memory = memory::Memory::new(plan, &self.scan, self.key_rows.as_ref());
        columns::emit(plan, &self.scan, &memory, &self.columns, self.pieces.as_ref());
        if let Some(layout) = &self.key_rows {
            keys::emit(plan, &self.scan, &memory, layout);
        }
    }
}

impl fmt::Display for ChunkedCandidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Columns { columns, slots, .. } = self.columns;
        write!(f, "a block has {columns} columns of a head, and {slots} chunks in flight")?;
        if let Some(Pieces { count, from_steps, .. }) = self.pieces {
            write!(f, "; {from_steps} steps or more run as {count} pieces")?;
        }
        match self.key_rows {
            Some(KeyRows { keys, segments, .. }) => {
                write!(
                    f,
                    "; for the other gradients it has {keys} keys at a time, in 1 of {segments} segments"
                )
            }
            None => Ok(()),
        }
    }
}
