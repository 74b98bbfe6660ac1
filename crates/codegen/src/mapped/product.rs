//! Writes the main loop of a [`Tile`], and what brings its sums to the threads that use them.

use super::index::{Index, Inside};
use super::lanes::Printer;
use super::tile::{Direction, Matrix, RUN, Tile};
use crate::cuda::{Engine, Expr, Format, Instruction, exprs, wf};
use crate::emit::KernelBuilder;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Left,
    Right,
}

/// The elements of a tile or of a span that one thread has in one round.
pub(crate) struct Item {
    pub position: Index,
    pub channel: Index,
    pub lanes: usize,
    /// What must hold for it to have any.
    pub guards: Vec<Inside>,
}

impl Item {
    /// The `number`th run of a matrix. Runs lie across the `direction` of the threads.
    pub fn new(number: Index, shape: [usize; 2], direction: Direction) -> Self {
        Self::of_runs(number, shape, direction, Index::lane(RUN))
    }

    /// The number may depend on the lane too, if a thread has several runs.
    fn of_runs(
        number: Index,
        [positions, channels]: [usize; 2],
        direction: Direction,
        within: Index,
    ) -> Self {
        let (along, across) =
            if direction == Direction::Positions { (positions, channels) } else { (channels, positions) };
        let ((run, own), length, mut guards) =
            (number.divided(along), within.largest() as usize + 1, Vec::new());
        // Threads beyond the last run take the place of the first, so that they stay within shared memory.
        run.below(across / length, &mut guards);
        let other = run.divided(across / length).1 * length + within;
        let (position, channel) = if direction == Direction::Positions { (own, other) } else { (other, own) };
        Self { position, channel, lanes: length, guards }
    }
}

impl Tile {
    /// Declares the sums, as zeros.
    pub fn sums(self, code: &mut KernelBuilder) -> Expr {
        let element = match self.format {
            Format::PlainF16 => "F16",
            Format::PlainBf16 => "Bf16",
            _ => "Tf32",
        };
        if self.engine == Engine::Warpgroup {
            for format in
                [Some(self.format), self.is_split().then_some(Format::PlainBf16)].into_iter().flatten()
            {
                code.plan.use_instruction(Instruction::new(format, self.columns));
            }
        }
        let engine = if self.engine == Engine::Warpgroup { "ByWarpgroups" } else { "ByWarps" };
        code.array(
            wf("TileSums").of(exprs![wf(engine), wf(element), self.is_split(), self.columns]),
            "sums",
            Vec::new(),
        )
    }

    /// The format of the operands in shared memory.
    fn stored(self) -> Expr {
        match self.format {
            Format::PlainTf32 => wf("UntruncatedTf32"),
            Format::SplitTf32 => wf("CrossedTf32"),
            other => other.ty(),
        }
    }

    /// The packed weights from a span on.
    pub fn packed(self, all: Expr, first_span: Expr) -> Expr {
        let Matrix::Packed { slots } = self.right else { unreachable!("{self:?} gathers its matrix") };
        let shape = exprs![
            self.stored(),
            self.columns,
            self.depth(),
            self.threads(),
            slots,
            self.copies(),
            self.engine == Engine::Warpgroup
        ];
        wf("PackedOperand").of(shape).call(vec![all, first_span])
    }

    /// The row whose position the thread must give to [`multiply`](Self::multiply).
    pub fn own_row(self, code: &mut KernelBuilder) -> Index {
        Index::named(code, "own row", wf("own_operand_row").call(Vec::new()), self.rows())
    }

    /// Adds a matmul to some sums. `fetch` gets the number of a span, and fills the operands that are not `packed`.
    pub fn multiply(
        self,
        code: &mut KernelBuilder,
        main_loop: MainLoop,
        fetch: impl FnOnce(&mut KernelBuilder, Expr, Gathered),
    ) {
        let mut sides = vec![(Side::Left, "left", [self.positions, self.channels], self.left, 1)];
        if let Matrix::Gathered(direction) = self.right {
            sides.push((Side::Right, "right", [self.columns, self.depth()], direction, self.copies()));
        }
        let operands =
            sides.into_iter().zip(self.rounds()).map(|((side, hint, shape, direction, copies), rounds)| {
                let is_along_channels = direction == Direction::Channels;
                let parameters =
                    exprs![self.stored(), shape[0], shape[1], self.threads(), is_along_channels, copies];
                Operand {
                    side,
                    name: code.array(wf("GatheredOperand").of(parameters), hint, Vec::new()),
                    shape,
                    direction,
                    rounds,
                }
            });
        let operands = Vec::from_iter(operands);
        let mut args = Vec::from_iter(operands.iter().map(|operand| operand.name.clone()));
        args.extend(main_loop.packed.map(|packed| code.variable("weights", packed)));
        args.extend([main_loop.own_position, main_loop.spans]);
        let taps = self.taps.0.iter().flat_map(|&(count, stride)| exprs![count, stride]);
        let multiply = main_loop.sums.dot("multiply").of(vec![wf("Taps").of(taps.collect())]);
        code.callback(multiply, args, "span", |code, span| {
            fetch(code, span, Gathered { operands, threads: self.threads() })
        });
    }
}

/// What the main loop of one matmul works on.
pub(crate) struct MainLoop {
    pub sums: Expr,
    /// Where the thread's [row](Tile::own_row) starts, among the positions that the block loads.
    pub own_position: Expr,
    pub spans: Expr,
    pub packed: Option<Expr>,
}

/// The operands that threads load themselves.
pub(crate) struct Gathered {
    operands: Vec<Operand>,
    threads: usize,
}

struct Operand {
    side: Side,
    name: Expr,
    /// The positions and the channels of a span.
    shape: [usize; 2],
    direction: Direction,
    rounds: usize,
}

impl Gathered {
    /// With the lanes that `load` gives for each item of a span.
    pub fn fill(self, code: &mut KernelBuilder, load: impl Fn(&mut KernelBuilder, Side, Item) -> Expr) {
        let thread = Index::named(code, "thread", "threadIdx.x".into(), self.threads);
        for Operand { side, name, shape, direction, rounds } in self.operands {
            code.looped("WF_UNROLLED", "round", exprs![rounds], |code, round| {
                let number = Index::of_name(&round, rounds) * self.threads + thread.clone();
                let lanes = load(code, side, Item::new(number, shape, direction));
                code.assign(&name.dot("held").at(round), lanes);
            });
        }
    }
}

/// The sums of a block in shared memory, from where any thread can take any.
pub(crate) struct Deposit {
    rows: usize,
    direction: Direction,
    /// The distances between rows and between columns, which spread the threads over the banks.
    strides: [usize; 2],
}

impl Deposit {
    /// Puts some sums side by side, each with its columns, for threads that will lie in this direction.
    pub fn new(code: &mut KernelBuilder, rows: usize, sums: &[(Expr, usize)], direction: Direction) -> Self {
        let columns: usize = sums.iter().map(|(_, columns)| columns).sum();
        let strides = if direction == Direction::Positions { [1, rows + 4] } else { [columns | 8, 1] };
        let mut first = 0;
        for (sums, columns) in sums {
            code.run(sums.dot("deposit").of(exprs![strides[0], strides[1]]).call(exprs![first]));
            first += columns;
        }
        code.run(Expr::from("__syncthreads").call(Vec::new()));
        Self { rows, direction, strides }
    }

    /// Goes through the rows, as positions, and through some columns, as channels. Each round waits for memory, so a
    /// thread takes as many elements at once as it has `registers` for, if each needs so many.
    pub fn for_each(
        &self,
        code: &mut KernelBuilder,
        columns: usize,
        registers: [usize; 2],
        write: impl FnOnce(&mut KernelBuilder, Item),
    ) {
        let (threads, most) = (2 * self.rows, (registers[0] / registers[1].max(1)).clamp(RUN / 2, 4 * RUN));
        let length = if most < RUN { RUN / 2 } else { RUN };
        let runs = (self.rows * columns).div_ceil(length * threads);
        let rounds = runs.div_ceil(most / length);
        let (each, thread) =
            (runs.div_ceil(rounds), Index::named(code, "thread", "threadIdx.x".into(), threads));
        code.repeat("int".into(), "round", [0.into(), rounds.into(), 1.into()], |code, round| {
            let (run, within) = Index::lane(each * length).divided(length);
            let number = (Index::of_name(&round, rounds) * each + run) * threads + thread;
            write(
                code,
                Item {
                    lanes: each * length,
                    ..Item::of_runs(number, [self.rows, columns], self.direction, within)
                },
            );
        });
    }

    /// The lanes of an item's sums, among those from a column on.
    pub fn take(
        &self,
        code: &mut KernelBuilder,
        printer: &mut Printer,
        item: &Item,
        first_column: usize,
    ) -> Expr {
        let column = item.channel.clone() + first_column as i64;
        let index =
            printer.index(code, &(item.position.clone() * self.strides[0] + column * self.strides[1]));
        code.constant("sums", printer.each(wf("deposits").call(Vec::new()).at(index)))
    }
}
