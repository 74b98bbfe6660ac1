//! Writes a fused kernel: convert the shared tiles, run the cell step after step, and store what is wanted.

use std::collections::BTreeMap;

use wavefold_ir::nests::{Carry, NodeId, Source, Write};
use wavefold_ir::{Affine, DType, Op, Precision, Reduction, Scalar, Unary};

use super::fusion::{Fusion, Lines, SharedTile, constant};
use super::shape::{Place, Shape};
use crate::cell::lanes;
use crate::cuda::{Blocks, Expr, Format, Instruction, KernelId, Role, exprs, literal, number_type, wf};
use crate::emit::{KernelBuilder, PlanBuilder, split_index};

/// How long before the end of a block the next one's values are asked for.
const WARMING_STEPS: usize = 3;

#[derive(Clone)]
struct Writer<'w> {
    fusion: &'w Fusion,
    shape: Shape,
    places: BTreeMap<NodeId, Place>,
    /// With its row axes in terms of [`Expr::row`].
    point: Vec<Expr>,
    /// The block's first row, and the rows of its cell.
    first_row: Expr,
    count: Expr,
    fragment: Expr,
    band: Expr,
    shared_tiles: BTreeMap<NodeId, Expr>,
    known: BTreeMap<NodeId, Expr>,
    /// As in [`Fusion::partial_sums`].
    partial: BTreeMap<NodeId, NodeId>,
}

pub(super) fn write(plan: &mut PlanBuilder, fusion: &Fusion, shape: Shape) -> KernelId {
    let (nest, (places, shared_bytes)) = (&fusion.nest, fusion.places(shape));
    let mut code = KernelBuilder::new(plan);
    code.describe_ownership(&format!(
        "A block owns {} rows, and holds each step's matrices in shared memory. \
         A warpgroup holds 64 of those rows in registers{}, each row within four lanes.",
        shape.rows(),
        if shape.bands > 1 {
            format!(", with 1 in {} of the wide values' columns", shape.bands)
        } else {
            String::new()
        }
    ));
    let per_cell = wf("u32").call(exprs![code.integer("blocks per cell")]);
    code.alias("Element", wf(if code.context.request.precision == Precision::Bf16 { "Bf16" } else { "F16" }));
    let group = code.typed("int", "group", wf("warpgroup").call(Vec::new()));
    let count = code.points(nest, &fusion.rows) * fusion.tensor_rows;
    let writer = |code: &mut KernelBuilder, block: &Expr| {
        let (cell, part) = (code.index("cell", block / &per_cell), code.index("part", block % &per_cell));
        let mut point = vec![Expr::Int(0); nest.axes.len()];
        split_index(code, nest, &fusion.cells, cell, &mut point);
        split_index(code, nest, &fusion.rows, Expr::row() / fusion.tensor_rows, &mut point);
        let (fragment, band) = (&group / shape.bands, &group % shape.bands);
        let (first_row, count) = (code.index("first row", part * shape.rows()), count.clone());
        let (places, (shared_tiles, known, partial)) = (places.clone(), Default::default());
        Writer {
            fusion,
            shape,
            places,
            point,
            first_row,
            count,
            fragment,
            band,
            shared_tiles,
            known,
            partial,
        }
    };
    let (block, together) = (Expr::from("blockIdx.x"), fusion.together(code.context, shape));
    let (own, successor) =
        (writer(&mut code, &block), block + together * code.context.request.target.sm_count);
    match fusion.time.filter(|_| !fusion.has_one_step()) {
        None => own.write_turns(&mut code, wf("Index").call(exprs![&per_cell]) * shape.rows()),
        Some(time) => own.write_steps(&mut code, time, |code, is_due| {
            let is_wanted = Expr::all([shape.prefetches.into(), is_due, successor.less("gridDim.x")]);
            code.when(is_wanted, |code| writer(code, &successor).warm(code));
        }),
    }
    let about = "Runs every step of its rows, with all that lies between inputs and results on chip.".into();
    code.finish("fused", about, Role::Fused, Blocks { shared_bytes, together, ..Blocks::of(shape.threads()) })
}

fn across_row(how: Reduction, parts: Expr) -> Expr {
    wf("across_row").of(exprs![lanes::reduction(how)]).call(exprs![parts])
}

impl Writer<'_> {
    /// A cell without a loop. Its matrices serve one tile of rows after another, `apart` from each other.
    fn write_turns(mut self, code: &mut KernelBuilder, apart: Expr) {
        let finish = |writer: &mut Self, code: &mut KernelBuilder| {
            writer.fill(code, |shared_tile| shared_tile.kind == Lines::RowsOfLeft);
            code.run(wf("publish_shared_tiles").call(Vec::new()));
            writer.fusion.nest.writes.iter().for_each(|write| writer.store(code, write));
        };
        self.fill(code, |shared_tile| shared_tile.kind != Lines::RowsOfLeft);
        if self.shape.turns == 1 {
            return finish(&mut self, code);
        }
        let range = [self.first_row.clone(), self.count.clone(), apart];
        code.repeat(wf("Index"), "first row", range, |code, first_row| {
            finish(&mut Self { first_row, ..self }, code);
            code.run(Expr::from("__syncthreads").call(Vec::new()));
        });
    }

    /// `look_ahead` is written into each step, with the condition under which it should prepare for the next block.
    fn write_steps(
        mut self,
        code: &mut KernelBuilder,
        time: usize,
        look_ahead: impl FnOnce(&mut KernelBuilder, Expr),
    ) {
        let (fusion, nest) = (self.fusion, &self.fusion.nest);
        let length = code.extent(nest.axes[time].extent);
        if self.shape.prefetches {
            self.begin_relays(code, time, &length);
        } else {
            self.fill(code, |shared_tile| shared_tile.is_steady);
        }
        // What needs only the final carries waits until the loop has ended, and its sums' registers are free.
        let last = [(time, Affine::from(nest.axes[time].extent) - 1)];
        let is_late = |write: &&Write| write.only_at == last && self.needs_only_carries(write.value);
        let (late, early): (Vec<_>, Vec<_>) = nest.writes.iter().partition(is_late);
        self.partial = fusion.partial_sums(&early);
        let partial = self.partial.clone();
        let is_in_parts = |carry: &Carry| partial.contains_key(&carry.next);

        let start = |carry: &Carry| {
            let value = self.clone().value(code, carry.read);
            let value = if is_in_parts(carry) { wf("in_parts").call(exprs![value]) } else { value };
            code.variable(&format!("{} carry", lanes::name(code.context, nest, carry.next)), value)
        };
        let registers: Vec<_> = fusion.nest.carries.iter().map(start).collect();

        code.repeat(wf("Index"), "t", [0.into(), length.clone(), 1.into()], |code, t| {
            let mut step = self.clone();
            step.point[time] = t.clone();
            step.fetch(code, time, &length);
            step.known
                .extend(fusion.nest.carries.iter().map(|carry| carry.read).zip(registers.iter().cloned()));
            let mut nexts: Vec<_> =
                fusion.nest.carries.iter().map(|carry| carry.next).zip(&registers).collect();
            nexts.sort_by_key(|(next, _)| *next);
            let values: Vec<_> = nexts.iter().map(|&(next, _)| (step.value(code, next), next)).collect();
            let values: Vec<_> =
                values.into_iter().map(|(value, next)| step.named(code, next, value)).collect();
            early.iter().for_each(|write| step.store(code, write));
            nexts.iter().zip(values).for_each(|((_, register), value)| code.assign(register, value));
            look_ahead(code, (t + WARMING_STEPS).equals(&length));
        });
        self.point[time] = length - 1;
        for (carry, value) in fusion.nest.carries.iter().zip(registers) {
            let value = if is_in_parts(carry) { across_row(Reduction::Sum, value) } else { value };
            self.known.insert(carry.next, self.named(code, carry.next, value));
        }
        late.into_iter().for_each(|write| self.store(code, &Write { only_at: Vec::new(), ..write.clone() }));
    }

    /// Brings what all steps use into L2. Blocks start at the same time, which would choke the memory.
    fn warm(&self, code: &mut KernelBuilder) {
        for (&id, _) in self.fusion.shared_tiles.iter().filter(|(_, shared_tile)| shared_tile.is_steady) {
            let lines = self.lines(code, id, &self.point);
            code.run(self.shared_tile_type(id).scoped("warm").call(exprs![lines]));
        }
    }

    fn needs_only_carries(&self, value: NodeId) -> bool {
        let (fusion, mut is_ready) = (self.fusion, self.fusion.nest.cell.map(|_| false));
        for (id, node) in fusion.nest.cell.iter() {
            let is_local =
                node.op().is_some_and(|op| *op != Op::MatMul) && node.args().iter().all(|&arg| is_ready[arg]);
            is_ready[id] = is_local || fusion.nest.carries.iter().any(|carry| carry.next == id);
        }
        is_ready[value]
    }

    fn shared_tile_type(&self, id: NodeId) -> Expr {
        let shared_tile = self.fusion.shared_tiles[&id];
        let is_aligned = shared_tile.is_aligned(&self.fusion.nest);
        wf("SharedTile").of(exprs![
            "Element",
            self.places[&id].lines,
            shared_tile.width,
            is_aligned,
            self.shape.threads()
        ])
    }

    fn rows(&self) -> Expr {
        wf("FragmentRows").call(exprs![&self.first_row + &self.fragment * 64, &self.count])
    }

    fn open(&mut self, code: &mut KernelBuilder, id: NodeId, shared_tile: Expr) -> Expr {
        let name = format!(
            "{} shared tile",
            lanes::name(code.context, &self.fusion.nest, self.fusion.shared_tiles[&id].read)
        );
        let shared_tile = code.constant(&name, shared_tile);
        self.shared_tiles.insert(id, shared_tile.clone());
        shared_tile
    }

    /// The address of each line of a shared tile.
    fn lines(&self, code: &mut KernelBuilder, id: NodeId, point: &[Expr]) -> Expr {
        let (shared_tile, nest) = (self.fusion.shared_tiles[&id], &self.fusion.nest);
        let source = nest.cell[shared_tile.read].source().expect("shared tiles are read");
        if shared_tile.kind != Lines::RowsOfLeft {
            let first = code.source(source, point) + shared_tile.start;
            return (code.constant("first line", first) + Expr::row() * shared_tile.stride).of_row();
        }
        let address = self.address(code, source, id).of_row();
        let row =
            wf("least").of(exprs![wf("Index")]).call(exprs![&self.first_row + Expr::row(), &self.count - 1]);
        code.constant("address", address).call(exprs![row]).of_row()
    }

    fn fill(&mut self, code: &mut KernelBuilder, is_wanted: impl Fn(&SharedTile) -> bool) {
        for (&id, _) in self.fusion.shared_tiles.iter().filter(|(_, shared_tile)| is_wanted(shared_tile)) {
            let lines = self.lines(code, id, &self.point);
            let shared_tile =
                self.open(code, id, self.shared_tile_type(id).call(exprs![self.places[&id].at]));
            code.run(shared_tile.dot("fill").call(exprs![lines]));
        }
    }

    /// Fills the shared tiles of the first step while the values of the second are on their way.
    fn begin_relays(&mut self, code: &mut KernelBuilder, time: usize, length: &Expr) {
        let (changing, mut second) = (self.fusion.changing(), self.point.clone());
        second[time] = Expr::Int(1);
        code.when(second[time].less(length), |code| {
            for &id in &changing {
                let (lines, Place { at, bytes, .. }) = (self.lines(code, id, &second), self.places[&id]);
                code.run(self.shared_tile_type(id).scoped("request").call(exprs![at + 2 * bytes, lines]));
            }
        });
        code.run(wf("begin_relays").of(exprs![changing.len()]).call(Vec::new()));
        self.fill(code, |_| true);
        code.run(wf("publish_shared_tiles").call(Vec::new()));
    }

    /// Brings in the matrices of a step.
    fn fetch(&mut self, code: &mut KernelBuilder, time: usize, length: &Expr) {
        if !self.shape.prefetches {
            code.run(Expr::from("__syncthreads").call(Vec::new()));
            self.fill(code, |shared_tile| !shared_tile.is_steady);
            return code.run(wf("publish_shared_tiles").call(Vec::new()));
        }
        let (changing, mut later) = (self.fusion.changing(), self.point.clone());
        later[time] = &self.point[time] + 2;
        for (index, &id) in changing.iter().enumerate() {
            let (lines, Place { at, bytes, .. }) = (self.lines(code, id, &later), self.places[&id]);
            let relay = wf("relay").of(exprs![self.shared_tile_type(id), at, bytes, index, changing.len()]);
            self.open(code, id, relay.call(exprs![&self.point[time], length, lines]));
        }
    }

    /// Where [`Expr::row`] of a value starts. A value with fewer rows than others repeats.
    fn within(&self, id: NodeId) -> Expr {
        let shape = &self.fusion.nest.cell[id].shape;
        Expr::row() % shape.rows() * shape.width()
    }

    fn address(&self, code: &mut KernelBuilder, source: &Source, id: NodeId) -> Expr {
        code.source(source, &self.point) + self.within(id)
    }

    fn width(&self, id: NodeId) -> usize {
        self.fusion.width(id, self.shape)
    }

    fn first_column(&self, id: NodeId) -> Expr {
        if self.width(id) == self.fusion.nest.cell[id].shape.width() {
            0.into()
        } else {
            &self.band * self.width(id)
        }
    }

    fn named(&self, code: &mut KernelBuilder, id: NodeId, value: Expr) -> Expr {
        code.constant(&lanes::name(code.context, &self.fusion.nest, id), value)
    }

    fn value(&mut self, code: &mut KernelBuilder, root: NodeId) -> Expr {
        let fusion = self.fusion;
        let needs = |id: NodeId| match fusion.accumulation(id) {
            Some((matmul, start)) => [fusion.needs(matmul), vec![start]].concat(),
            None => fusion.needs(id),
        };
        let mut is_missing = fusion.nest.cell.map(|_| false);
        is_missing[root] = true;
        for id in fusion.nest.cell.ids().rev() {
            is_missing[id] &= !self.known.contains_key(&id);
            needs(id).into_iter().for_each(|arg| is_missing[arg] |= is_missing[id]);
        }
        for id in fusion.nest.cell.ids().filter(|&id| is_missing[id]) {
            let value = self.compute(code, id);
            self.known.insert(id, self.named(code, id, value));
        }
        self.known[&root].clone()
    }

    /// A known value, repeated along the row if `user` is wider.
    fn argument(&self, arg: NodeId, user: NodeId) -> Expr {
        let value = self.known[&arg].clone();
        if self.width(arg) == self.width(user) {
            value
        } else {
            wf("spread").of(exprs![self.width(user)]).call(exprs![value])
        }
    }

    fn compute(&self, code: &mut KernelBuilder, id: NodeId) -> Expr {
        let (node, width) = (&self.fusion.nest.cell[id], self.width(id));
        let filled = |value: Scalar| {
            let ty = (node.dtype != DType::F32).then(|| number_type(node.dtype));
            wf("Fragment")
                .of(exprs![width].into_iter().chain(ty).collect())
                .call(exprs![literal(value, node.dtype)])
        };
        if let Some((matmul, start)) = self.fusion.accumulation(id) {
            return self.matmul(code, matmul, self.argument(start, id));
        }
        match (node.op(), node.args()) {
            (Some(Op::Constant(value, _)), _) => filled(value.scalar),
            (Some(Op::Columns(_)), _) => {
                wf("fragment_columns").of(exprs![width]).call(exprs![self.first_column(id)])
            }
            (Some(Op::MatMul), _) => self.matmul(code, id, filled(0.0.into())),
            (Some(Op::Reduce(_)), &[row]) if self.width(row) == 1 => self.known[&row].clone(),
            (Some(&Op::Reduce(how)), &[row]) => self.reduction(id, how, row),
            // Such kernels are bound by their exponentials, whose results f16 rounds far more than this does.
            (Some(Op::Unary(Unary::Exp)), &[x]) if node.dtype == DType::F32 => {
                match self.fusion.below_level(x) {
                    Some((wide, level)) => {
                        let (wide, factor) = self.fusion.unscaled(wide).unwrap_or((wide, 1.0));
                        let args = exprs![&self.known[&wide], Expr::Float(factor), &self.known[&level]];
                        wf("exp_below").of(exprs![width]).call(args)
                    }
                    None => wf("fast_exp").call(exprs![&self.known[&x]]),
                }
            }
            (Some(op), args) => lanes::elementwise(
                code.context,
                op,
                node.dtype,
                args.iter().map(|&arg| self.argument(arg, id)).collect(),
            ),
            (None, _) => {
                // A carry is computed here only for the first step.
                let initial = self.fusion.nest.carry(id).map(|carry| &carry.initial);
                let source = initial.or(node.source()).expect("look-ups are not fused");
                if let Some(Op::Constant(value, _)) = constant(code.context, source) {
                    return filled(value.scalar);
                }
                let address = self.address(code, source, id) + self.first_column(id);
                self.rows().dot("load").of(exprs![width]).call(exprs![address.of_row()])
            }
        }
    }

    fn reduction(&self, id: NodeId, how: Reduction, row: NodeId) -> Expr {
        let within_lane = wf("within_lane").of(exprs![lanes::reduction(how), self.width(row)]);
        let dtype = self.fusion.nest.cell[id].dtype;
        let own = |row: NodeId| {
            within_lane.call(exprs![lanes::converted(self.known[&row].clone(), dtype, DType::F32)])
        };
        match self.fusion.unscaled(row).filter(|_| how == Reduction::Max) {
            Some((row, factor)) => wf("scaled").call(exprs![across_row(how, own(row)), Expr::Float(factor)]),
            None if self.partial.values().any(|&sum| sum == id) => own(row),
            None => lanes::converted(across_row(how, own(row)), DType::F32, dtype),
        }
    }

    fn matmul(&self, code: &mut KernelBuilder, id: NodeId, start: Expr) -> Expr {
        let (cell, format) = (&self.fusion.nest.cell, Format::new(code.context.request.precision, true));
        let (left, matrix) = (cell[id].args()[0], cell[id].args()[1]);
        code.plan.use_instruction(Instruction::new(format, self.width(id).next_multiple_of(8)));
        let depth = cell[left].shape.width();
        let left = if self.fusion.is_left_shared_tile(left) {
            wf("fragment_of").call(exprs![&self.shared_tiles[&left], &self.fragment])
        } else {
            wf("Packed").of(exprs!["Element", depth]).call(exprs![&self.known[&left]])
        };
        let matmul =
            wf("fragment_matmul").of(exprs![depth, self.fusion.shared_tiles[&matrix].kind == Lines::Rows]);
        matmul.call(exprs![left, &self.shared_tiles[&matrix], self.first_column(id), start])
    }

    fn store(&mut self, code: &mut KernelBuilder, write: &Write) {
        let value = self.value(code, write.value);
        let address = code.address(&write.target, &self.point)
            + self.within(write.value)
            + self.first_column(write.value);
        let is_wanted = code.pins_hold(&write.only_at, &self.point);
        let store = self.rows().dot("store").of(exprs![self.width(write.value)]);
        code.when(is_wanted, |code| code.run(store.call(exprs![address.of_row(), value])));
    }
}
