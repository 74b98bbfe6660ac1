//! What a thread knows of its place: its digits, its block's part of each axis, and its row.

use wavefold_ir::nests::Nest;

use super::layout::{DIGITS, Layout, QUAD, WARP};
use super::shared::Dimension;
use crate::cuda::{Expr, exprs, wf};
use crate::emit::{KernelBuilder, split_index};
use crate::tile::{Axis, Position, Tile};

/// An expression for each of some axes, and 0 for the others.
#[derive(Clone, Default)]
pub(super) struct Indices(Vec<(Axis, Expr)>);

impl Indices {
    pub fn of(&self, axis: Axis) -> Expr {
        self.0.iter().rev().find(|(own, _)| *own == axis).map_or(Expr::Int(0), |(_, index)| index.clone())
    }

    pub fn with(&self, axis: Axis, index: Expr) -> Self {
        Self(self.0.iter().cloned().chain([(axis, index)]).collect())
    }

    /// What to call the index of one more loop.
    pub fn next_name(&self) -> &'static str {
        ["i", "j", "k", "l"][self.0.len() % 4]
    }
}

/// One of the points that a step has.
#[derive(Clone)]
pub(super) struct Row {
    /// Within the block, and among all. Beyond the last row, the second repeats that.
    pub local: Expr,
    pub global: Expr,
    pub exists: Expr,
}

pub(super) struct Thread<'a> {
    pub tile: &'a Tile,
    pub layout: &'a Layout,
    pub nest: &'a Nest,
    pub index: Expr,
    digits: [Expr; DIGITS],
    /// Which of its warp's quads it is in, and where. Offsets from an `int` become part of an instruction.
    quad: Expr,
    pub index_in_quad: Expr,
    /// Which of each axis's blocks this is.
    blocks: Indices,
    first_row: Expr,
    pub rows: Expr,
    pub row: Row,
    /// With the indices of the loops around the stage.
    bound: Vec<Expr>,
}

pub(super) fn least(a: Expr, b: impl Into<Expr>, ty: Expr) -> Expr {
    wf("least").of(exprs![ty]).call(exprs![a, b.into()])
}

/// The digits of a number, for these lengths from the highest. The number is below their product.
pub(super) fn digits_of(number: &Expr, lengths: &[usize]) -> Vec<Expr> {
    let digit = |at: usize| {
        let (unit, is_highest) =
            (lengths[at + 1..].iter().product::<usize>(), lengths[..at].iter().all(|&it| it == 1));
        if is_highest && lengths[at] > 1 { number / unit } else { number / unit % lengths[at] }
    };
    (0..lengths.len()).map(digit).collect()
}

/// One digit of a thread's number, which has the lanes of all digits and then their warps.
fn digit_of_thread(layout: &Layout, digit: usize, index: &Expr) -> Expr {
    let (sizes, lanes) = (layout.choice.digits, layout.lanes);
    let lanes_apart: usize = lanes[..digit].iter().product();
    let warps_apart: usize = sizes[..digit].iter().chain(&lanes[digit..]).product();
    if warps_apart == lanes_apart * lanes[digit] {
        return index / lanes_apart % sizes[digit];
    }
    index / lanes_apart % lanes[digit] + index / warps_apart % (sizes[digit] / lanes[digit]) * lanes[digit]
}

/// A point of a nest with the indices of the loops around its stage, which are the launch's integers.
pub(super) fn bound_point(code: &mut KernelBuilder, tile: &Tile) -> Vec<Expr> {
    let mut point = vec![Expr::Int(0); tile.step.member.normal.len()];
    tile.step.member.bound.iter().for_each(|&axis| point[axis] = code.integer("loop index"));
    point
}

/// That point, in one row and step.
pub(super) fn point_at(
    code: &mut KernelBuilder,
    tile: &Tile,
    bound: &[Expr],
    row: &Expr,
    t: &Expr,
) -> Vec<Expr> {
    let (member, mut point) = (&tile.step.member, bound.to_vec());
    let nest = &code.context.schedule.nests.nests[member.nest];
    split_index(code, nest, &Vec::from_iter(member.free_axes()), row.clone(), &mut point);
    member.sweep.into_iter().for_each(|time| point[time] = t.clone());
    point
}

impl<'a> Thread<'a> {
    pub fn new<'c: 'a>(code: &mut KernelBuilder<'_, 'c>, tile: &'a Tile, layout: &'a Layout) -> Self {
        let nest = &code.context.schedule.nests.nests[tile.step.member.nest];
        let bound = bound_point(code, tile);
        let (index, block) = (Expr::from("threadIdx.x"), Expr::from("blockIdx.x"));
        let digits = std::array::from_fn(|digit| {
            let name = ["thread x", "thread y", "thread z"][digit];
            let is_used = layout.choice.digits[digit] > 1;
            if is_used {
                code.typed("int", name, digit_of_thread(layout, digit, &index))
            } else {
                Expr::Int(0)
            }
        });
        let quad = code.typed("int", "quad", &index % WARP / QUAD);
        let index_in_quad = code.typed("int", "index in quad", &index % QUAD);
        let (mut blocks, mut apart) = (Indices::default(), 1);
        for &axis in tile.axes.iter().rev().filter(|&&axis| layout.of(axis).blocks > 1) {
            blocks = blocks.with(axis, code.typed("int", "block", &block / apart % layout.of(axis).blocks));
            apart *= layout.of(axis).blocks;
        }
        let rows = code.points(nest, &Vec::from_iter(tile.step.member.free_axes()));
        let first_row = code.index("first row", wf("Index").call(exprs![block / apart]) * layout.choice.rows);
        let local = if layout.choice.rows > 1 {
            code.typed("int", "local row", &index / layout.owner_threads())
        } else {
            Expr::Int(0)
        };
        let row = Row { local, global: first_row.clone(), exists: true.into() };
        let mut thread = Self {
            tile,
            layout,
            nest,
            index,
            digits,
            quad,
            index_in_quad,
            blocks,
            first_row,
            rows,
            row,
            bound,
        };
        thread.row = thread.row_at(code, thread.row.local.clone());
        thread
    }

    pub fn row_at(&self, code: &mut KernelBuilder, local: Expr) -> Row {
        if local == Expr::Int(0) {
            return Row { local, global: self.first_row.clone(), exists: true.into() };
        }
        let global = code.index("own row", least(&self.first_row + &local, &self.rows - 1, wf("Index")));
        Row { exists: (&self.first_row + &local).less(&self.rows), local, global }
    }

    pub fn point(&self, code: &mut KernelBuilder, row: &Row, t: &Expr) -> Vec<Expr> {
        point_at(code, self.tile, &self.bound, &row.global, t)
    }

    /// The number of steps.
    pub fn length(&self, code: &mut KernelBuilder) -> Expr {
        self.tile.step.member.sweep.map_or(1.into(), |time| code.extent(self.nest.axes[time].extent))
    }

    /// The turns of the loops around the stage.
    pub fn layers(&self, code: &mut KernelBuilder) -> Expr {
        code.points(self.nest, &self.tile.step.member.bound)
    }

    /// Which of those this is.
    pub fn layer(&self, code: &mut KernelBuilder) -> Expr {
        code.flat_index(self.nest, &self.tile.step.member.bound, &self.bound)
    }

    /// Which of an axis's threads this is.
    pub fn digit(&self, axis: Axis) -> Expr {
        self.layout.of(axis).digit.map_or(Expr::Int(0), |digit| self.digits[digit].clone())
    }

    pub fn block(&self, axis: Axis) -> Expr {
        self.blocks.of(axis)
    }

    pub fn lane(&self) -> Expr {
        &self.index % WARP
    }

    /// The index, within the block, that one of the thread's registers holds.
    pub fn local(&self, axis: Axis, registers: &Indices) -> Expr {
        self.held_by(axis, self.digit(axis), registers.of(axis))
    }

    /// The index that the thread's quad gives of a right operand, for one pair of the result's registers.
    pub fn column_of_quad(&self, axis: Axis, pair: Expr) -> Expr {
        let (quad, split) = (&self.quad, self.layout.of(axis));
        let first_of_warp = if split.threads > QUAD { self.digit(axis) / QUAD * QUAD } else { 0.into() };
        let within_pair = if split.run > 1 { 1 } else { split.threads };
        self.held_by(axis, first_of_warp + quad / 2, pair * 2) + quad % 2 * within_pair
    }

    fn held_by(&self, axis: Axis, digit: Expr, register: Expr) -> Expr {
        let split = self.layout.of(axis);
        if split.threads == 1 {
            register
        } else if split.run == split.registers {
            digit * split.run + register
        } else {
            &register / split.run * (split.threads * split.run) + digit * split.run + register % split.run
        }
    }

    /// How far one of the thread's registers lies from its first, in a tensor with these strides.
    pub fn offset(&self, axes: &[Axis], strides: &[usize], registers: &Indices) -> Expr {
        axes.iter().zip(strides).fold(Expr::Int(0), |sum, (&axis, &stride)| {
            let (split, register) = (self.layout.of(axis), registers.of(axis));
            if split.threads == 1 || split.run == split.registers {
                sum + register * stride
            } else {
                sum + &register / split.run * (split.threads * split.run * stride)
                    + register % split.run * stride
            }
        })
    }

    pub fn locals(&self, axes: &[Axis], registers: &Indices) -> Indices {
        Indices(axes.iter().map(|&axis| (axis, self.local(axis, registers))).collect())
    }

    pub fn global(&self, axis: Axis, locals: &Indices) -> Expr {
        self.block(axis) * self.layout.of(axis).span() + locals.of(axis)
    }

    /// Whether no index lies beyond the end of its axis.
    pub fn is_inside(&self, axes: &[Axis], locals: &Indices) -> Expr {
        let padded = axes.iter().filter(|&&axis| self.layout.of(axis).is_padded);
        Expr::all(padded.map(|&axis| self.global(axis, locals).less(axis.length)))
    }

    /// Beyond the end of an axis, its last index stands in if `clamps`.
    pub fn position(&self, position: &Position, axes: &[Axis], locals: &Indices, clamps: bool) -> Expr {
        let sum = axes.iter().zip(&position.strides).fold(Expr::Int(0), |sum, (&axis, &stride)| {
            let index = self.global(axis, locals);
            let is_clamped = clamps && self.layout.of(axis).is_padded;
            sum + if is_clamped { least(index, axis.length - 1, "int".into()) } else { index } * stride
        });
        position.wrap.into_iter().fold(sum + position.start, |sum, size| sum % size)
    }

    /// Whether it is the first of the threads that differ only in the digits which some axes do not have.
    pub fn is_first_thread_beside(&self, axes: &[Axis]) -> Expr {
        let others =
            (0..DIGITS).filter(|&digit| axes.iter().all(|&it| self.layout.of(it).digit != Some(digit)));
        Expr::all(others.map(|digit| self.digits[digit].equals(0)))
    }

    /// The same of blocks.
    pub fn is_first_block_beside(&self, axes: &[Axis]) -> Expr {
        Expr::all(
            self.blocks.0.iter().filter(|(axis, _)| !axes.contains(axis)).map(|(_, block)| block.equals(0)),
        )
    }

    /// Where the thread's own register lies along a dimension of a tile, unless that is one of time.
    pub fn own(&self, dimension: Dimension, registers: &Indices) -> Option<Expr> {
        match dimension {
            Dimension::Side | Dimension::Step | Dimension::InputStep => None,
            Dimension::Row => Some(self.row.local.clone()),
            Dimension::Element(axis) => Some(self.local(axis, registers)),
            Dimension::Thread(axis) => Some(self.digit(axis)),
            Dimension::Warp(axis) if dimension.length(self.layout, 1) > 1 => {
                Some(self.digit(axis) / self.layout.of(axis).lanes())
            }
            Dimension::Warp(_) => Some(0.into()),
        }
    }

    /// Unrolled loops over the thread's registers along some axes.
    pub fn each_register(
        &self,
        code: &mut KernelBuilder,
        axes: &[Axis],
        outer: &Indices,
        write: &mut dyn FnMut(&mut KernelBuilder, &Indices),
    ) {
        let Some((&axis, inner)) = axes.split_first() else { return write(code, outer) };
        match self.layout.of(axis).registers {
            1 => self.each_register(code, inner, outer, write),
            count => code.looped("WF_UNROLLED", outer.next_name(), exprs![count], |code, index| {
                self.each_register(code, inner, &outer.with(axis, index), write);
            }),
        }
    }
}
