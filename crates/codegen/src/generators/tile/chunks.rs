//! What the whole block does for a chunk of steps: it fetches their inputs, prepares values, and adds the parts of stores.

use std::collections::{BTreeMap, HashMap};

use wavefold_ir::Reduction;

use super::exchanges::{among_lanes, reduced};
use super::layout::WARP;
use super::memory::{Destination, store_run, tensor_elements};
use super::shared::Dimension;
use super::thread::{Indices, Row, digits_of, least};
use super::values::{Moment, Writer};
use crate::cell::scalars::{applied, loaded, number};
use crate::cuda::{Expr, exprs, number_type, wf};
use crate::emit::KernelBuilder;
use crate::tile::{Axis, Operation, Origin, ValueId};

/// Of the copies of one tile that a thread makes.
const MOST_UNROLLED: usize = 8;

/// Some consecutive steps, which are as many as the pace says unless they are the first or the last.
pub(super) struct Chunk {
    pub start: Moment,
    /// Which of those exist: those from this one on if the kernel replays, and otherwise those before it.
    pub border: Expr,
    pub is_padded_in_front: bool,
}

impl Chunk {
    pub fn has(&self, step: &Expr) -> Expr {
        if self.is_padded_in_front { step.at_least(&self.border) } else { step.less(&self.border) }
    }
}

/// The steps of a chunk at which one thread handles its piece.
struct Turns {
    first: Expr,
    apart: usize,
    count: usize,
}

impl Turns {
    /// `write` gets each step, and how many that is after the first.
    fn each(&self, code: &mut KernelBuilder, write: impl FnOnce(&mut KernelBuilder, Expr, Expr)) {
        repeated(code, "WF_IN_FLIGHT", "turn", self.count, |code, turn| {
            let step = code.typed("int", "n", &turn * self.apart + &self.first);
            write(code, step, turn * self.apart);
        });
    }
}

/// A loop by one of the prelude's macros. Its count is the same for all threads, so that warps stay together.
fn repeated(
    code: &mut KernelBuilder,
    by: &'static str,
    hint: &str,
    count: usize,
    write: impl FnOnce(&mut KernelBuilder, Expr),
) {
    if count == 1 { write(code, 0.into()) } else { code.looped(by, hint, exprs![count], write) }
}

/// What one step has of a tile, in runs along its last axis.
struct Pieces {
    /// Of the rows, and then of each axis.
    counts: Vec<usize>,
    axes: Vec<Axis>,
    run: usize,
}

/// Where one of those starts.
struct Piece {
    row: Row,
    locals: Indices,
}

impl Piece {
    fn along(&self, dimension: Dimension, moment: &Moment) -> Expr {
        match dimension {
            Dimension::Row => self.row.local.clone(),
            Dimension::Element(axis) => self.locals.of(axis),
            _ => moment.along(dimension),
        }
    }
}

impl Pieces {
    fn count(&self) -> usize {
        self.counts.iter().product()
    }
}

impl Writer<'_> {
    fn pieces(&self, axes: &[Axis], has_rows: bool, run: usize) -> Pieces {
        let layout = self.thread.layout;
        let mut counts = vec![if has_rows { layout.choice.rows } else { 1 }];
        counts.extend(axes.iter().map(|&axis| layout.of(axis).span().min(axis.length)));
        counts[axes.len()] /= run;
        Pieces { counts, axes: axes.into(), run }
    }

    fn piece(&self, code: &mut KernelBuilder, pieces: &Pieces, index: &Expr) -> Piece {
        let mut digits = digits_of(index, &pieces.counts);
        digits[pieces.axes.len()] = &digits[pieces.axes.len()] * pieces.run;
        let locals = pieces
            .axes
            .iter()
            .zip(&digits[1..])
            .fold(Indices::default(), |all, (&axis, digit)| all.with(axis, digit.clone()));
        Piece { row: self.thread.row_at(code, digits.swap_remove(0)), locals }
    }

    /// Whether a piece lies within its axes. Only the last of several blocks can have one that does not.
    fn is_inside(&self, pieces: &Pieces, piece: &Piece) -> Expr {
        let split = pieces.axes.iter().copied().filter(|&axis| self.thread.layout.of(axis).blocks > 1);
        self.thread.is_inside(&Vec::from_iter(split), &piece.locals)
    }

    /// Shares out the pieces of some steps. A thread keeps to the same piece of each, so its addresses change little.
    fn each_piece(
        &self,
        code: &mut KernelBuilder,
        pieces: &Pieces,
        steps: usize,
        write: impl FnOnce(&mut KernelBuilder, &Piece, &Turns),
    ) {
        let (threads, index) = (self.thread.layout.threads(), &self.thread.index);
        let across = pieces.count().next_power_of_two().min(threads);
        let (apart, rounds) = (threads / across, pieces.count().div_ceil(across));
        let turns = Turns {
            first: if apart > 1 { index / across } else { 0.into() },
            apart,
            count: steps.div_ceil(apart),
        };
        let has_step = if apart > steps { index.less(across * steps) } else { true.into() };
        let by = if rounds * turns.count <= MOST_UNROLLED { "WF_UNROLLED" } else { "WF_ROLLED" };
        repeated(code, by, "round", rounds, |code, round| {
            let own =
                if across == 1 { 0.into() } else { code.constant("piece", round * across + index % across) };
            let exists =
                if pieces.count().is_multiple_of(across) { true.into() } else { own.less(pieces.count()) };
            let piece = self.piece(code, pieces, &own);
            code.when(has_step.and(exists).and(self.is_inside(pieces, &piece)), |code| {
                write(code, &piece, &turns)
            });
        });
    }

    /// Starts to copy the inputs of a chunk into its side of their tiles, or else into L2.
    pub fn fetch(&self, code: &mut KernelBuilder, chunk: &Chunk) {
        for &id in self.placement.fetched.iter().chain(&self.placement.streamed) {
            let (value, tile) = (self.value(id), self.tiles.get(&id));
            let Operation::Load(origin, position) = &value.op else { unreachable!("only loads are fetched") };
            let run =
                self.thread.layout.block_run(value, tensor_elements(&code.context.schedule.nests, origin));
            let pieces = self.pieces(&value.axes, self.thread.tile.step.varies_by_row(origin), run);
            let (is_once, pitch) = (matches!(origin, Origin::Checkpoint(_)), self.pitch(code, origin));
            self.each_piece(
                code,
                &pieces,
                if is_once { 1 } else { self.pace.chunk },
                |code, piece, turns| {
                    let at = |code: &mut KernelBuilder, t: &Expr| {
                        self.origin(code, origin, &piece.row, t)
                            + self.thread.position(position, &value.axes, &piece.locals, false)
                    };
                    let first = pitch.as_ref().map(|pitch| {
                        // All but the last term is the same for every chunk.
                        let address = at(code, &0.into())
                            + wf("Index").call(exprs![&turns.first]) * pitch
                            + &chunk.start.first * pitch;
                        (code.constant("from", address), pitch)
                    });
                    turns.each(code, |code, step, later| {
                        let moment = Moment { step: (!is_once).then(|| step.clone()), ..chunk.start.clone() };
                        let from = first.map_or_else(
                            || at(code, &moment.t()),
                            |(first, pitch)| first + wf("Index").call(exprs![later]) * pitch,
                        );
                        let copy =
                            match tile.map(|it| it.address(|dimension| piece.along(dimension, &moment))) {
                                Some(to) => wf("fetch")
                                    .of(exprs![run * value.dtype.held_as().bytes()])
                                    .call(exprs![to, from]),
                                None => wf("fetch_into_l2").call(exprs![from]),
                            };
                        code.when(if is_once { true.into() } else { chunk.has(&step) }, |code| {
                            code.run(copy)
                        });
                    });
                },
            );
        }
    }

    /// Fills the tiles of the prepared values, also for steps that do not exist. Those with the same axes share a loop.
    pub fn prepare(&self, code: &mut KernelBuilder) {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.placement
            .prepared
            .iter()
            .for_each(|&id| groups.entry(&self.value(id).axes).or_default().push(id));
        for (axes, group) in groups {
            self.each_piece(code, &self.pieces(axes, true, 1), self.pace.chunk, |code, piece, turns| {
                turns.each(code, |code, step, _| {
                    let (moment, mut known) =
                        (Moment { step: Some(step), ..self.now.clone() }, HashMap::new());
                    let numbers = Vec::from_iter(
                        group.iter().map(|&id| self.single(code, id, piece, &moment, &mut known)),
                    );
                    for (id, number) in group.iter().zip(numbers) {
                        code.assign(&self.tiles[id].at(|dimension| piece.along(dimension, &moment)), number);
                    }
                })
            });
        }
    }

    /// One element of a value that follows from loads element by element.
    fn single(
        &self,
        code: &mut KernelBuilder,
        root: ValueId,
        piece: &Piece,
        moment: &Moment,
        known: &mut HashMap<ValueId, Expr>,
    ) -> Expr {
        let mut path = vec![root];
        while let Some(&id) = path.last() {
            let value = self.value(id);
            if let Some(arg) = value.arguments().find(|arg| !known.contains_key(arg)) {
                path.push(arg);
                continue;
            }
            path.pop();
            let element = match &value.op {
                _ if known.contains_key(&id) => continue,
                Operation::Constant(constant) => {
                    known.insert(id, number(*constant));
                    continue;
                }
                Operation::Index(position) => {
                    self.thread.position(position, &value.axes, &piece.locals, false)
                }
                Operation::Map(op) => {
                    applied(code, op, value.dtype, value.arguments().map(|arg| known[&arg].clone()).collect())
                }
                _ if self.thread.tile.order.varies[id] => {
                    loaded(self.tiles[&id].at(|dimension| piece.along(dimension, moment)), value.dtype)
                }
                _ => self.read_memory(code, id, &piece.row, &piece.locals),
            };
            known.insert(id, code.typed(number_type(value.dtype), &self.name(code, id), element));
        }
        known[&root].clone()
    }

    /// Puts the thread's part of a store into its tile.
    pub fn leave_part(
        &self,
        code: &mut KernelBuilder,
        id: ValueId,
        part: &dyn Fn(&mut KernelBuilder, &Indices) -> Expr,
    ) {
        let (value, thread) = (self.value(id), &self.thread);
        let distinct = [&value.axes[..], &thread.tile.partials.over[id]].concat();
        code.when(thread.is_first_thread_beside(&distinct), |code| {
            thread.each_register(code, &value.axes, &Indices::default(), &mut |code, registers| {
                let index =
                    |dimension| thread.own(dimension, registers).unwrap_or_else(|| self.now.along(dimension));
                let part = part(code, registers);
                code.assign(&self.tiles[&id].at(index), part);
            });
        });
    }

    /// Adds the threads' parts of a store and stores the sums, for the steps of a chunk or else for this moment.
    pub fn add_parts(&self, code: &mut KernelBuilder, id: ValueId, chunk: Option<&Chunk>) {
        let (value, thread, tile) = (self.value(id), &self.thread, &self.tiles[&id]);
        let (layout, (position, elements)) = (thread.layout, self.stored(id));
        let pieces = self.pieces(&value.axes, true, layout.block_run(value, elements));
        let holders = Vec::from_iter(tile.dimensions().filter(|it| matches!(it, Dimension::Thread(_))));
        let lengths = Vec::from_iter(holders.iter().map(|it| it.length(layout, 1)));
        let (parts, sums) =
            (lengths.iter().product::<usize>(), pieces.count() * chunk.map_or(1, |_| self.pace.chunk));
        // Where sums are few, some lanes share each. All lanes of a warp must then come to the shuffles.
        let helpers = 1usize << (layout.threads() / sums).clamp(1, parts.min(WARP)).ilog2();
        let (helper, apart) = (&thread.index % helpers, layout.threads() / helpers);
        repeated(code, "WF_ROLLED", "round", sums.div_ceil(apart), |code, round| {
            let (mut sum, mut is_own) = (round * apart + &thread.index / helpers, helper.equals(0));
            if !sums.is_multiple_of(apart) {
                (is_own, sum) = (is_own.and(sum.less(sums)), least(sum, sums - 1, wf("u32")));
            }
            let sum = code.constant("sum", sum);
            let piece = self.piece(code, &pieces, &(&sum % pieces.count()));
            let step = code.typed("int", "n", &sum / pieces.count());
            let is_own = is_own.and(chunk.map_or(true.into(), |chunk| chunk.has(&step)));
            let moment = Moment { step: chunk.map(|_| step), ..self.now.clone() };
            let totals = code.array(number_type(value.dtype), "totals", vec![pieces.run]);
            repeated(code, "WF_UNROLLED", "e", pieces.run, |code, within| {
                let own = reduced(code, Reduction::Sum, [parts / helpers, pieces.run], "part", |_, part| {
                    let digits = digits_of(&(part * helpers + &helper), &lengths);
                    let index = |dimension| match holders.iter().position(|&it| it == dimension) {
                        Some(at) => digits[at].clone(),
                        None => piece.along(dimension, &moment),
                    };
                    tile.address(index).at(&within)
                });
                code.assign(&totals.at(&within), among_lanes(Reduction::Sum, helpers, 1, own));
            });
            let Destination { tensor, is_wanted } = self.destination(code, id, &piece.row, &moment);
            code.when(is_own.and(is_wanted).and(self.is_inside(&pieces, &piece)), |code| {
                let position = thread.position(position, &value.axes, &piece.locals, false);
                store_run(code, &tensor, position, pieces.run, &|_, within| totals.at(within));
            });
        });
    }
}
