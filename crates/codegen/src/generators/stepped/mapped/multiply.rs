//! Writes a task with matmuls: their main loops, and then the epilogue.

use wavefold_ir::DType;

use super::kernel::Writer;
use super::pack::Packing;
use super::pieces::loaded;
use super::products::{BLOCK, Matmul, Products, ROW, UNIT};
use super::windows::{Loading, Windows};
use crate::cuda::{Expr, wf};
use crate::emit::KernelBuilder;
use crate::mapped::{
    Cursor, Deposit, Domain, Index, Inside, Item, MainLoop, Matrix, Place, Printer, Side, Terms, Tile,
};

/// One matmul of a block.
#[derive(Clone, Copy)]
pub(super) struct Factors<'f> {
    pub products: &'f Products,
    pub matmul: &'f Matmul,
    pub tile: Tile,
    pub spans: usize,
    pub loading: &'f Loading,
}

/// Which of a task's diagonal blocks a block of threads has, and which of the tiles across its units.
pub(super) struct Columns {
    pub block: Index,
    pub across: Index,
}

impl Columns {
    /// How many there are.
    pub fn count(products: &Products) -> usize {
        products.blocks * products.units.div_ceil(products.shape().units)
    }

    pub fn new(products: &Products, number: &Index) -> Self {
        let (block, across) = number.divided(Self::count(products) / products.blocks);
        Self { block, across }
    }

    fn unit(&self, products: &Products, within: Index, guards: &mut Vec<Inside>) -> Index {
        (self.across.clone() * products.shape().units + within).below(products.units, guards)
    }
}

impl Factors<'_> {
    /// The term of the sum at which the taps of a span's channel begin.
    fn first_tap(self, span: &Index, channel: Index, guards: &mut Vec<Inside>) -> Index {
        self.loading.order.column(span.clone() * self.tile.channels + channel, guards)
            * self.tile.taps.count()
    }

    /// Where an item of the matrix is found. Within a span, the channels of one tap lie together.
    pub fn matrix(self, terms: &mut Terms, columns: &Columns, span: &Index, item: &mut Item) -> Place {
        let (tap, channel) = item.channel.divided(self.tile.channels);
        let along = self.first_tap(span, channel, &mut item.guards) + tap;
        let (gate, within) = item.position.divided(self.products.shape().units);
        let gate = gate.below(self.matmul.gates.len(), &mut item.guards);
        let unit = columns.unit(self.products, within, &mut item.guards);
        let (node, index) = self.matmul.right(&terms.nest, [&columns.block, &gate, &unit], &along);
        terms.place(node, &index, &[])
    }

    /// The same for the left operand, with the points that it lies at.
    fn operand<'c>(
        self,
        terms: &mut Terms,
        rows: &Rows<'c>,
        span: &Index,
        mut item: Item,
    ) -> (Place, Domain<'c>) {
        let along = self.first_tap(span, item.channel, &mut item.guards);
        let ((node, index), mut domain) = match rows.windows {
            None => {
                let (row, domain) = rows.cursor.row(item.position, item.lanes);
                (self.matmul.left(&terms.nest, [&row, rows.block], &along), domain)
            }
            Some(windows) => {
                let (plane, within) =
                    (windows.position(&rows.cursor.first_row) + item.position).divided(windows.plane);
                let (further_points, plane) = plane.divided(self.products.rows / windows.rows());
                let (node, first) = terms.fully_viewed(self.matmul.left(
                    &terms.nest,
                    [&(plane * windows.rows()), rows.block],
                    &along,
                ));
                ((node, first + within), rows.cursor.domain(further_points, item.lanes))
            }
        };
        domain.guards.extend(item.guards);
        (terms.place(node, &index, &[]), domain)
    }
}

/// The rows of one matmul of a block.
struct Rows<'r> {
    cursor: &'r Cursor<'r>,
    block: &'r Index,
    windows: Option<&'r Windows>,
}

impl<'w> Writer<'w> {
    pub(super) fn multiply(
        &self,
        code: &mut KernelBuilder,
        products: &'w Products,
        packings: &mut Vec<Packing<'w>>,
    ) {
        let (shape, count) = (products.shape(), Columns::count(products));
        let number = Index::named(code, "columns", &self.block.part % count, count);
        let columns = Columns::new(products, &number);
        let cursor =
            self.cursor(code, [products.rows, shape.padded_rows], &self.block.part / count, shape.rows());
        let own_row = shape.workload.tiles[0].0.own_row(code);
        let (mut tiles, mut all) = (shape.workload.tiles.iter().zip(&shape.loadings), Vec::new());
        for matmuls in &products.sums {
            let own = Vec::from_iter(matmuls.iter().zip(&mut tiles));
            let (_, (&(first, _), _)) = own[0];
            let sums = first.sums(code);
            for (matmul, (&(tile, spans), loading)) in own {
                let (factors, rows) = (
                    Factors { products, matmul, tile, spans, loading },
                    Rows { cursor: &cursor, block: &columns.block, windows: loading.windows.as_ref() },
                );
                let packed = matches!(tile.right, Matrix::Packed { .. }).then(|| {
                    let packing = Packing::new(code.plan, self.task, factors);
                    let packed = packing.at(code, &self.block.point, &number, &Index::default());
                    packings.push(packing);
                    packed
                });
                let own_position = self.own_position(code, &rows, &own_row);
                let main_loop = MainLoop { sums: sums.clone(), own_position, spans: spans.into(), packed };
                tile.multiply(code, main_loop, |code, span, operands| {
                    let span = Index::of_name(&span, spans);
                    operands.fill(code, |code, side, item| {
                        self.load(code, factors, (&rows, &columns), side, &span, item)
                    });
                });
            }
            all.push((sums, first.columns));
        }
        let deposit = Deposit::new(code, shape.rows(), &all, shape.direction);
        let loads = loaded(&self.task.terms, self.task.outputs.iter().map(|output| output.value)).len();
        deposit.for_each(
            code,
            shape.units,
            [shape.workload.spare_registers(code.context), loads + self.task.outputs.len()],
            |code, mut item| {
                let (row, mut domain) = cursor.row(item.position.clone(), item.lanes);
                let unit = columns.unit(products, item.channel.clone(), &mut item.guards);
                domain.guards.append(&mut item.guards);
                let homes = |code: &mut KernelBuilder, node, point: &[Expr]| self.home(code, node, point);
                let mut printer = Printer::new(code, &self.task.terms, &homes, domain);
                [(ROW, row), (BLOCK, columns.block.clone()), (UNIT, unit)]
                    .into_iter()
                    .for_each(|(name, index)| printer.bind(name, index));
                let mut first_column = 0;
                for (matmuls, (_, width)) in products.sums.iter().zip(&all) {
                    for (at, gate) in matmuls[0].gates.iter().enumerate() {
                        let sums = deposit.take(code, &mut printer, &item, first_column + at * shape.units);
                        printer.set(gate.term, sums);
                    }
                    // The first has their terms too.
                    for gate in matmuls[1..].iter().flat_map(|matmul| &matmul.gates) {
                        printer.set(gate.term, printer.filled(DType::F32, 0.into()));
                    }
                    first_column += width;
                }
                self.finish(code, &mut printer, &true.into());
            },
        );
    }

    /// Among those that the block loads.
    fn own_position(&self, code: &mut KernelBuilder, rows: &Rows, own_row: &Index) -> Expr {
        let homes = |code: &mut KernelBuilder, node, point: &[Expr]| self.home(code, node, point);
        let mut printer =
            Printer::new(code, &self.task.terms, &homes, Domain::at(&self.block.point, 1, Vec::new()));
        let Some(windows) = rows.windows else { return printer.index(code, own_row) };
        let first = &rows.cursor.first_row;
        let [own, first] = [&(first.clone() + own_row.clone()), first]
            .map(|row| printer.index(code, &windows.position(row)));
        code.typed(wf("i32"), "own position", own - first)
    }

    fn load(
        &self,
        code: &mut KernelBuilder,
        factors: Factors,
        (rows, columns): (&Rows, &Columns),
        side: Side,
        span: &Index,
        mut item: Item,
    ) -> Expr {
        let mut terms = Terms::clone(&self.task.terms);
        let (place, domain) = match side {
            Side::Left => factors.operand(&mut terms, rows, span, item),
            Side::Right => (
                factors.matrix(&mut terms, columns, span, &mut item),
                Domain::at(&self.block.point, item.lanes, item.guards),
            ),
        };
        let homes = |code: &mut KernelBuilder, node, point: &[Expr]| self.home(code, node, point);
        Printer::new(code, &terms, &homes, domain).load(code, &place, DType::F32)
    }
}
