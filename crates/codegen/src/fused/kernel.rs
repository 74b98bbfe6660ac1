//! Writes a fused kernel: convert the panels, run the cell step after step, and store what is wanted.

use std::collections::BTreeMap;

use wavefold_ir::nests::{Carry, NodeId, Source, Write};
use wavefold_ir::{Affine, Op, Precision, Unary, replacing};

use super::shape::Place;
use super::{Fusion, Lines, Panel, Shape, constant};
use crate::kernel::{Blocks, Builder, Expr, Role, exprs, split_index, wf};
use crate::lanes;
use crate::plan::{Draft, KernelId};
use crate::products::Format;
use crate::warpgroups::Instruction;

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
    rows: Expr,
    strip: Expr,
    band: Expr,
    panels: BTreeMap<NodeId, Expr>,
    known: BTreeMap<NodeId, Expr>,
}

pub(super) fn write(draft: &mut Draft, fusion: &Fusion, shape: Shape) -> KernelId {
    let (nest, (places, shared_bytes)) = (&fusion.nest, fusion.places(shape));
    let mut code = Builder::new(draft);
    let (per_cell, block) = (code.integer("blocks per cell"), Expr::from("blockIdx.x"));
    let per_cell = wf("u32").call(exprs![per_cell]);
    code.alias("Element", wf(if code.draft.request.precision == Precision::Bf16 { "Bf16" } else { "F16" }));
    let (cell, part) = (code.index("cell", &block / &per_cell), code.index("part", block % per_cell));
    let mut point = vec![Expr::Int(0); nest.axes.len()];
    split_index(&mut code, nest, &fusion.cells, cell, &mut point);
    split_index(&mut code, nest, &fusion.rows, Expr::row() / fusion.tensor_rows, &mut point);
    let group = code.typed("int", "group", wf("warpgroup").call(Vec::new()));
    let (strip, band) = (&group / shape.bands, &group % shape.bands);
    let (first_row, count) =
        (code.index("first row", part * shape.rows()), code.points(nest, &fusion.rows) * fusion.tensor_rows);
    let rows = code.constant("rows", wf("StripRows").call(exprs![&first_row + &strip * 64, &count]));
    let (panels, known) = (BTreeMap::new(), BTreeMap::new());
    Writer { fusion, shape, places, point, first_row, count, rows, strip, band, panels, known }
        .write(&mut code);
    let about = "Runs every step of its rows, with all that lies between inputs and results on chip.".into();
    code.finish("fused", about, Role::Fused, Blocks { shared_bytes, ..Blocks::of(shape.threads()) })
}

impl Writer<'_> {
    fn write(mut self, code: &mut Builder) {
        let fusion = self.fusion;
        let (nest, Some(time)) = (&fusion.nest, fusion.time.filter(|_| !fusion.has_one_step())) else {
            self.fill(code, |_| true);
            code.run(wf("publish_panels").call(Vec::new()));
            return fusion.nest.writes.iter().for_each(|write| self.store(code, write));
        };
        self.request(code, &self.point);

        self.fill(code, |panel| panel.is_steady);
        let start = |carry: &Carry| {
            let value = self.clone().value(code, carry.read);
            code.variable(&format!("{} carry", lanes::name(code.draft, nest, carry.next)), value)
        };
        let registers: Vec<_> = fusion.carries.iter().map(start).collect();

        // What needs only the final carries waits until the loop has ended, and its sums' registers are free.
        let last = [(time, Affine::from(nest.axes[time].extent) - 1)];
        let is_late = |write: &&Write| write.only_at == last && self.needs_only_carries(write.value);
        let (late, early): (Vec<_>, Vec<_>) = nest.writes.iter().partition(is_late);
        let length = code.extent(nest.axes[time].extent);
        code.repeat(wf("Index"), "t", [0.into(), length.clone(), 1.into()], |code, t| {
            let mut step = self.clone();
            step.point[time] = t.clone();
            step.fetch(code, time, &length);
            step.known.extend(fusion.carries.iter().map(|carry| carry.read).zip(registers.iter().cloned()));
            let mut nexts: Vec<_> = fusion.carries.iter().map(|carry| carry.next).zip(&registers).collect();
            nexts.sort_by_key(|(next, _)| *next);
            let values: Vec<_> = nexts.iter().map(|&(next, _)| (step.value(code, next), next)).collect();
            let values: Vec<_> =
                values.into_iter().map(|(value, next)| step.named(code, next, value)).collect();
            early.iter().for_each(|write| step.store(code, write));
            nexts.iter().zip(values).for_each(|((_, register), value)| code.assign(register, value));
        });
        self.point[time] = length - 1;
        self.known.extend(fusion.carries.iter().map(|carry| carry.next).zip(registers));
        late.into_iter().for_each(|write| self.store(code, &Write { only_at: Vec::new(), ..write.clone() }));
    }

    fn needs_only_carries(&self, value: NodeId) -> bool {
        let (fusion, mut is_ready) = (self.fusion, self.fusion.nest.cell.map(|_| false));
        for (id, node) in fusion.nest.cell.iter() {
            let is_local =
                node.op().is_some_and(|op| *op != Op::MatMul) && node.args().iter().all(|&arg| is_ready[arg]);
            is_ready[id] = is_local || fusion.carries.iter().any(|carry| carry.next == id);
        }
        is_ready[value]
    }

    fn panel_type(&self, id: NodeId) -> Expr {
        let panel = self.fusion.panels[&id];
        let is_aligned = panel.is_aligned(&self.fusion.nest);
        wf("Panel").of(exprs![
            "Element",
            self.places[&id].lines,
            panel.width,
            is_aligned,
            self.shape.threads()
        ])
    }

    fn open(&mut self, code: &mut Builder, id: NodeId, offset: Expr) -> Expr {
        let name =
            format!("{} panel", lanes::name(code.draft, &self.fusion.nest, self.fusion.panels[&id].read));
        let panel = code.constant(&name, self.panel_type(id).call(exprs![offset + self.places[&id].at]));
        self.panels.insert(id, panel.clone());
        panel
    }

    /// The address of each line of a panel.
    fn lines(&self, code: &mut Builder, id: NodeId, point: &[Expr]) -> Expr {
        let (panel, nest) = (self.fusion.panels[&id], &self.fusion.nest);
        let source = nest.cell[panel.read].source().expect("panels are read");
        if panel.kind != Lines::RowsOfLeft {
            let first = code.source(source, point) + panel.start;
            return (code.constant("first line", first) + Expr::row() * panel.stride).of_row();
        }
        let address = self.address(code, source, id).of_row();
        let row =
            wf("least").of(exprs![wf("Index")]).call(exprs![&self.first_row + Expr::row(), &self.count - 1]);
        code.constant("address", address).call(exprs![row]).of_row()
    }

    fn fill(&mut self, code: &mut Builder, is_wanted: impl Fn(&Panel) -> bool) {
        for (&id, _) in self.fusion.panels.iter().filter(|(_, panel)| is_wanted(panel)) {
            let (lines, panel) = (self.lines(code, id, &self.point), self.open(code, id, 0.into()));
            code.run(panel.dot("fill").call(exprs![lines]));
        }
    }

    fn prefetched(&self) -> Vec<(NodeId, usize)> {
        let changing =
            self.fusion.panels.iter().filter(|(_, panel)| self.shape.prefetches && !panel.is_steady);
        changing.map(|(&id, _)| (id, self.places[&id].at + 2 * self.places[&id].bytes)).collect()
    }

    fn request(&self, code: &mut Builder, point: &[Expr]) {
        for (id, raw) in self.prefetched() {
            let lines = self.lines(code, id, point);
            code.run(self.panel_type(id).scoped("request").call(exprs![raw, lines]));
        }
    }

    /// Brings in the matrices of a step.
    fn fetch(&mut self, code: &mut Builder, time: usize, length: &Expr) {
        let (t, mut next) = (self.point[time].clone(), self.point.clone());
        next[time] = &t + 1;
        if self.shape.prefetches {
            for (id, raw) in self.prefetched() {
                let panel = self.open(code, id, &t % 2 * self.places[&id].bytes);
                code.run(panel.dot("receive").call(exprs![raw]));
            }

            code.when(next[time].less(length), |code| self.request(code, &next));
        } else {
            code.run(Expr::from("__syncthreads").call(Vec::new()));
            self.fill(code, |panel| !panel.is_steady);
        }
        code.run(wf("publish_panels").call(Vec::new()));
    }

    /// Where [`Expr::row`] of a value starts. A value with fewer rows than others repeats.
    fn within(&self, id: NodeId) -> Expr {
        let shape = &self.fusion.nest.cell[id].shape;
        Expr::row() % shape.rows() * shape.width()
    }

    fn address(&self, code: &mut Builder, source: &Source, id: NodeId) -> Expr {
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

    fn named(&self, code: &mut Builder, id: NodeId, value: Expr) -> Expr {
        code.constant(&lanes::name(code.draft, &self.fusion.nest, id), value)
    }

    fn value(&mut self, code: &mut Builder, root: NodeId) -> Expr {
        let fusion = self.fusion;
        let needs = |id: NodeId| match fusion.accumulation(id) {
            Some((product, start)) => [fusion.needs(product), vec![start]].concat(),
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

    fn compute(&self, code: &mut Builder, id: NodeId) -> Expr {
        let (node, width) = (&self.fusion.nest.cell[id], self.width(id));
        let filled = |value: f64| wf("Strip").of(exprs![width]).call(exprs![Expr::Float(value as f32)]);
        if let Some((product, start)) = self.fusion.accumulation(id) {
            return self.product(code, product, self.argument(start, id));
        }
        match (node.op(), node.args()) {
            (Some(Op::Constant(value, _)), _) => filled(value.get()),
            (Some(Op::Columns(_)), _) => {
                wf("strip_columns").of(exprs![width]).call(exprs![self.first_column(id)])
            }
            (Some(Op::MatMul), _) => self.product(code, id, filled(0.0)),
            (Some(Op::Reduce(_)), &[row]) if self.width(row) == 1 => self.known[&row].clone(),
            (Some(&Op::Reduce(how)), &[row]) => wf("across_row")
                .of(exprs![lanes::reduction(how), self.width(row)])
                .call(exprs![&self.known[&row]]),
            // Such kernels are bound by their exponentials, whose results f16 rounds far more than this does.
            (Some(Op::Unary(Unary::Exp)), &[x]) => wf("fast_exp").call(exprs![&self.known[&x]]),
            (Some(op), args) => {
                lanes::elementwise(code.draft, op, args.iter().map(|&arg| self.argument(arg, id)).collect())
            }
            (None, _) => {
                let source = node.source().expect("look-ups are not fused");
                // A carry is computed here only for the first step.
                let time =
                    self.fusion.time.filter(|_| self.fusion.carries.iter().any(|carry| carry.read == id));
                let source =
                    time.map_or_else(|| source.clone(), |time| source.substitute(&replacing(time, 0)));
                if let Some(Op::Constant(value, _)) = constant(code.draft, &source) {
                    return filled(value.get());
                }
                let address = self.address(code, &source, id) + self.first_column(id);
                self.rows.dot("load").of(exprs![width]).call(exprs![address.of_row()])
            }
        }
    }

    fn product(&self, code: &mut Builder, id: NodeId, start: Expr) -> Expr {
        let (cell, format) = (&self.fusion.nest.cell, Format::new(code.draft.request.precision, true));
        let (left, matrix) = (cell[id].args()[0], cell[id].args()[1]);
        code.draft.instructions.insert(Instruction::new(format, self.width(id).next_multiple_of(8)));
        let depth = cell[left].shape.width();
        let left = if self.fusion.is_left_panel(left) {
            wf("strip_of").call(exprs![&self.panels[&left], &self.strip])
        } else {
            wf("Packed").of(exprs!["Element", depth]).call(exprs![&self.known[&left]])
        };
        let product = wf("strip_product").of(exprs![depth, self.fusion.panels[&matrix].kind == Lines::Rows]);
        product.call(exprs![left, &self.panels[&matrix], self.first_column(id), start])
    }

    fn store(&mut self, code: &mut Builder, write: &Write) {
        let value = self.value(code, write.value);
        let address = code.address(&write.target, &self.point)
            + self.within(write.value)
            + self.first_column(write.value);
        let is_wanted = code.pins_hold(&write.only_at, &self.point);
        let store = self.rows.dot("store").of(exprs![self.width(write.value)]);
        code.when(is_wanted, |code| code.run(store.call(exprs![address.of_row(), value])));
    }
}
