//! Writes what the blocks of one task do: load, multiply, compute and store.

use wavefold_ir::Op;
use wavefold_ir::nests::{NodeId, NodeKind};

use super::cuts::Cuts;
use super::operands::Operands;
use super::slices::sliced;
use super::tasks::{Output, TILE_UNITS, Target, Task, Threads};
use super::variant::THREADS;
use crate::cell::faults;
use crate::cell::lanes::{self, Store, Values};
use crate::cell::matmuls::packable;
use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;
use crate::storage::ScratchId;

pub(super) struct Writer<'w> {
    pub cuts: &'w Cuts<'w>,
    pub operands: &'w Operands,
    pub task: &'w Task,
    /// With its row axes in terms of [`Expr::row`].
    pub point: Vec<Expr>,
    /// The rows of one cell.
    pub count: Expr,
}

impl Writer<'_> {
    /// The block is this `part` of those that share its cell.
    pub fn write(&self, code: &mut KernelBuilder, part: Expr, parts: Expr) {
        let (task, thread) = (self.task, Expr::from("threadIdx.x"));
        let lanes = match task.threads {
            Threads::BlockPerRows => return self.gather(code, part),
            Threads::TeamPerRow(team) => return self.mix_row(code, team, part),
            Threads::Tiles(rows) => rows / 4,
            Threads::Warpgroups(tiling) => tiling.rows / 4,
            Threads::PerElement | Threads::WarpPerRow(_) => 1,
        };
        code.alias("Value", wf("Lanes").of(exprs![lanes]));
        let rows_from = |code: &mut KernelBuilder, first: Expr| {
            code.constant("rows", wf("Rows").of(exprs![lanes]).call(exprs![first, &self.count]))
        };
        match task.threads {
            Threads::PerElement => {
                if task.ahead > 0 {
                    let is_wanted = self.condition(code, &task.outputs[0].target);
                    code.return_if(if is_wanted.mentions_row() {
                        false.into()
                    } else {
                        is_wanted.equals(false)
                    });
                }
                let element = code.index("element", part * THREADS + thread);
                let (unit, rows) =
                    (code.typed("int", "unit", &element % task.width), rows_from(code, element / task.width));
                let mut values = self.leaves(code, &rows, &unit, Values::new(self.cuts.nest));
                self.store(code, &mut values, &rows, &unit, true.into());
            }
            Threads::WarpPerRow(how) => {
                let rows = rows_from(code, part * (THREADS / 32) + &thread / 32);
                self.reduce_row(code, how, &rows);
            }
            Threads::Tiles(height) => {
                let across = task.width.div_ceil(TILE_UNITS);
                let warp = code.index("warp", &part % across * (THREADS / 32) + &thread / 32);
                let first_row = code.index("first row", part / across * height);
                let unit = code.typed("int", "unit", &warp * 8 + &thread % 32 / 4);
                let rows = rows_from(code, &first_row + thread % 4 * 2);
                // Loads first, so that they are under way during the matmuls.
                let mut values = self.leaves(code, &rows, &unit, Values::new(self.cuts.nest));
                self.multiply_by_warps(code, &mut values, height, &warp, &first_row);
                self.store(code, &mut values, &rows, &unit, unit.less(task.width));
            }
            Threads::Warpgroups(tiling) => {
                let order = wf("TileOrder").call(exprs![part, parts, task.width.div_ceil(tiling.units())]);
                let tile = code.constant("tile", order);
                let first_warp = code.index("first warp", tile.dot("across") * (tiling.units() / 8));
                let first_row =
                    code.index("first row", wf("Index").call(exprs![tile.dot("down")]) * tiling.rows);
                let mut values = Values::new(self.cuts.nest);
                // The sums need the registers, so everything else is loaded after them.
                self.multiply_by_warpgroups(code, &mut values, tiling, &first_warp, &first_row);
                let unit = code.typed("int", "unit", first_warp * 8 + &thread / 4);
                let rows = rows_from(code, first_row + thread % 4 * 2);
                let mut values = self.leaves(code, &rows, &unit, values);
                self.store(code, &mut values, &rows, &unit, unit.less(task.width));
            }
            Threads::BlockPerRows | Threads::TeamPerRow(_) => {}
        }
    }

    fn gather(&self, code: &mut KernelBuilder, part: Expr) {
        let operand = self.task.outputs[0].lane.node;
        let (cell, address) =
            (code.flat_index(self.cuts.nest, &self.cuts.cells, &self.point), self.row_of(code, operand));
        self.cuts.gathered[&operand].convert(code, cell, part, address, self.is_aligned(operand));
    }

    /// Whether the rows of a value in memory can be loaded four numbers at a time.
    pub fn is_aligned(&self, node: NodeId) -> bool {
        let ((whole, start), cell) = (sliced(self.cuts.nest, node), &self.cuts.nest.cell);
        [cell[whole].shape.width(), start, cell[node].shape.width()].iter().all(|count| count % 4 == 0)
    }

    /// Loads what comes from memory, and computes the matmuls that have no packed weights.
    pub fn leaves<'n>(
        &self,
        code: &mut KernelBuilder,
        rows: &Expr,
        unit: &Expr,
        mut values: Values<'n>,
    ) -> Values<'n> {
        let nest = self.cuts.nest;
        for lane in self.task.lanes(self.cuts) {
            let (node, column) = (&nest.cell[lane.node], lane.column.index(unit));
            let value = if node.source().is_some() || self.task.finds_stored(self.cuts, lane.node) {
                rows.dot("load")
                    .of(exprs![node.shape.width()])
                    .call([lanes::rows_at(self.row_of(code, lane.node)), vec![column]].concat())
            } else if node.op() == Some(&Op::MatMul) && packable(code.context, nest, lane.node).is_none() {
                let [blocks, depth, columns] =
                    nest.cell[node.args()[1]].shape.as_matrix().expect("verified matmuls have a matrix");
                let (whole, start) = sliced(nest, node.args()[1]);
                let (left, matrix) = (self.row_of(code, node.args()[0]), self.tensor(code, whole) + start);
                let dot = rows.dot("dot").of(exprs![blocks, depth, columns, nest.cell[whole].shape.width()]);
                dot.call(exprs![left.of_row(), matrix.of_row(), column])
            } else if let Some(value) = self.addressed(code, lane.node, rows, column) {
                value
            } else {
                continue;
            };
            values.define(code, lane, value);
        }
        values
    }

    /// A column of a value that follows from where it lies, rather than from the same column of its arguments.
    fn addressed(&self, code: &mut KernelBuilder, id: NodeId, rows: &Expr, column: Expr) -> Option<Expr> {
        let node = &self.cuts.nest.cell[id];
        let column = wf("least").of(exprs![wf("Index")]).call(exprs![column, node.shape.width() - 1]);
        let address = match &node.kind {
            NodeKind::Position => {
                return Some(wf("positions").call(exprs![rows, self.point[0].clone().of_row()]));
            }
            NodeKind::Op(Op::Columns(_), _) => return Some(lanes::filled(node.dtype, column)),
            NodeKind::Op(Op::Gather, args) => {
                let (source, index) = (self.row_of(code, args[0]), self.row_of(code, args[1]) + column);
                let gather = wf("gather").of(exprs![self.cuts.nest.cell[args[0]].shape.width()]);
                return Some(gather.call(exprs![rows, source.of_row(), index.of_row()]));
            }
            NodeKind::Lookup(lookup) => {
                let number = self.row_of(code, lookup.index).at(0);
                let point = [&self.point[..], &[faults::checked_index(code, lookup, number)]].concat();
                code.source(&lookup.source, &point) + self.within(id) + column
            }
            NodeKind::Op(Op::Rearrange(layout), args) => {
                let (mut rest, mut position) = (self.within(id) + column, Expr::from(layout.start));
                for &(length, stride) in layout.dimensions.iter().rev() {
                    (position, rest) = (position + &rest % length * stride, rest / length);
                }
                let (whole, start) = sliced(self.cuts.nest, args[0]);
                let [narrow, wide] = [args[0], whole].map(|node| self.cuts.nest.cell[node].shape.width());
                let skipped = &position / narrow * (wide - narrow);
                self.tensor(code, whole) + position + skipped + start
            }
            _ => return None,
        };
        Some(rows.dot("load").of(exprs![1]).call(exprs![address.of_row(), 0]))
    }

    fn store(&self, code: &mut KernelBuilder, values: &mut Values, rows: &Expr, unit: &Expr, in_row: Expr) {
        let computed: Vec<_> =
            self.task.outputs.iter().map(|output| values.compute(code, output.lane)).collect();
        for (Output { target, start, .. }, value) in self.task.outputs.iter().zip(computed) {
            if let Target::Check(fault) = target {
                faults::check(code, *fault, rows, in_row.clone(), value);
                continue;
            }
            if let Target::Write(index) = target {
                let access = &self.cuts.nest.writes[*index].target;
                if let Some(pre_tiled_copy) =
                    self.operands.pre_tiled_copy(code, access, &self.cuts.rows, &self.point)
                {
                    code.run(pre_tiled_copy.dot("store").call(exprs![rows, unit + *start, &in_row, &value]));
                }
                if self.operands.replaces(code.context, access.buffer) {
                    continue;
                }
            }
            let (address, condition) = (self.target(code, target), self.condition(code, target));
            Store { address, condition, column: unit + *start, in_row: in_row.clone(), value }
                .write(code, rows);
        }
    }

    /// The address of a tensor that is read or stored, at the point of [`Expr::row`].
    fn tensor(&self, code: &mut KernelBuilder, node: NodeId) -> Expr {
        match self.cuts.nest.cell[node].source() {
            Some(source) => code.source(source, &self.point),
            None => self.in_scratch(code, self.cuts.stored[&node], node, &self.point),
        }
    }

    fn in_scratch(&self, code: &mut KernelBuilder, scratch: ScratchId, node: NodeId, point: &[Expr]) -> Expr {
        let Cuts { nest, rows, cells, .. } = self.cuts;
        let first = code.flat_index(nest, cells, point) * code.points(nest, rows);
        code.storage(scratch)
            + (first + Expr::row() / self.task.tensor_rows) * nest.cell[node].shape.elements()
    }

    /// Where [`Expr::row`] starts within a value's tensor. A value with fewer rows than the task's repeats.
    fn within(&self, node: NodeId) -> Expr {
        let shape = &self.cuts.nest.cell[node].shape;
        Expr::row() % shape.rows() * shape.width()
    }

    pub fn row_of(&self, code: &mut KernelBuilder, node: NodeId) -> Expr {
        let (whole, start) = sliced(self.cuts.nest, node);
        self.tensor(code, whole) + self.within(whole) + start
    }

    fn shifted(&self, vector: &[i64]) -> Vec<Expr> {
        self.point.iter().zip(vector).map(|(index, &distance)| index + distance).collect()
    }

    pub fn target(&self, code: &mut KernelBuilder, target: &Target) -> Expr {
        let Cuts { nest, staged, .. } = self.cuts;
        match target {
            Target::Write(index) => {
                code.address(&nest.writes[*index].target, &self.point)
                    + self.within(nest.writes[*index].value)
            }
            Target::Cut(node) => self.row_of(code, *node),
            Target::PreTiled | Target::Check(_) => unreachable!("{target:?} has no rows to store into"),
            Target::Operand(node) => {
                self.in_scratch(code, staged[node].scratch, *node, &self.point) + self.within(*node)
            }
            Target::Forwarded(node, forward) => {
                self.in_scratch(code, staged[node].scratch, *node, &self.shifted(&forward.vector))
                    + self.within(*node)
            }
        }
    }

    fn condition(&self, code: &mut KernelBuilder, target: &Target) -> Expr {
        let Cuts { nest, staged, .. } = self.cuts;
        match target {
            Target::Write(index) => code.pins_hold(&nest.writes[*index].only_at, &self.point),
            Target::Cut(_) | Target::PreTiled | Target::Check(_) => true.into(),
            Target::Operand(node) => match nest.cell[*node].source().zip(staged[node].forwarded.as_ref()) {
                Some((source, forwards)) => code.choose(source, &self.point, &|_, access| {
                    forwards.iter().all(|forward| forward.access != *access).into()
                }),
                None => true.into(),
            },
            Target::Forwarded(node, forward) => {
                let (reader, source) = (
                    self.shifted(&forward.vector),
                    nest.cell[*node].source().expect("only reads are forwarded"),
                );
                let moved = (0..reader.len()).filter(|&axis| forward.vector[axis] != 0);
                let exists =
                    Expr::all(moved.map(|axis| reader[axis].less(code.extent(nest.axes[axis].extent))));
                exists.and(code.choose(source, &reader, &|_, access| (*access == forward.access).into()))
            }
        }
    }
}
