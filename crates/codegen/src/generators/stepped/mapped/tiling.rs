//! Chooses the tiles of the tasks that multiply in one launch.

use super::pieces::{Target, loaded};
use super::products::{FEWEST_UNITS, Matmul, Products};
use super::tasks::{Cell, Kind, Task};
use super::windows::Loading;
use crate::cell::matmuls::packable;
use crate::context::Context;
use crate::mapped::{Direction, Index, Matrix, Terms, Tile, Workload, padded_rows};

/// The steps of a span, each of which is spelt out in the kernel.
const MOST_STEPS: usize = 32;
/// Those that one instruction can take.
const MOST_COLUMNS: usize = 256;

/// How the blocks of one task divide its work.
#[derive(Clone)]
pub(super) struct Shape {
    /// Those of a block.
    pub units: usize,
    /// The room that the rows of one point take among the tiles.
    pub padded_rows: usize,
    /// Of the threads that use the sums.
    pub direction: Direction,
    /// With a tile for each matmul, in the order of the sums.
    pub workload: Workload,
    pub loadings: Vec<Loading>,
    pub us: f64,
}

impl Shape {
    pub fn rows(&self) -> usize {
        self.workload.tiles[0].0.rows()
    }
}

/// How a matmul's operands can be loaded.
struct Operands {
    left: Direction,
    matrices: Vec<Matrix>,
    loadings: Vec<Loading>,
}

/// What a task's shape is chosen from.
struct Options<'t> {
    products: &'t Products,
    operands: Vec<Operands>,
    direction: Direction,
    padded_rows: usize,
    /// The points that share their matrices, and how many such sets a launch has, those of its other tasks included.
    points: usize,
    sets: usize,
}

/// The tasks share a kernel, and so the size of their blocks. None if one does not fit.
pub(super) fn choose(context: &Context, cells: &mut [Cell], level: usize) -> Option<()> {
    let multiplies = |task: &Task| task.level == level && matches!(task.kind, Kind::Products(_));
    let tasks =
        Vec::from_iter(cells.iter().flat_map(|cell| {
            cell.tasks.iter().filter(|task| multiplies(task)).map(move |task| (cell, task))
        }));
    let options = Vec::from_iter(
        tasks.iter().filter_map(|(cell, task)| Options::new(context, cell, task, tasks.len())),
    );
    let ways = [2, 1, 4]
        .into_iter()
        .filter_map(|groups| options.iter().map(|it| it.best(context, groups)).collect::<Option<Vec<_>>>());
    let us = |shapes: &[Shape]| shapes.iter().map(|shape| shape.us).sum::<f64>();
    let shapes = ways.min_by(|a, b| us(a).total_cmp(&us(b)))?;
    for (task, shape) in
        cells.iter_mut().flat_map(|cell| &mut cell.tasks).filter(|task| multiplies(task)).zip(shapes)
    {
        if let Kind::Products(products) = &mut task.kind {
            products.shape = Some(shape);
        }
    }
    Some(())
}

impl<'t> Options<'t> {
    fn new(context: &Context, cell: &Cell, task: &'t Task, tasks: usize) -> Option<Self> {
        let Kind::Products(products) = &task.kind else { return None };
        let mut terms = Terms::clone(&task.terms);
        let operands = Vec::from_iter(
            products.sums.iter().flatten().map(|matmul| Operands::new(context, &mut terms, products, matmul)),
        );
        let stored = task.outputs.iter().flat_map(|output| {
            let targets = output.piece.targets.iter().filter(|target| !matches!(target, Target::Check(_)));
            targets.map(|&target| output.position(&task.terms, target))
        });
        let (stored, [row, _, unit]) = (Vec::from_iter(stored), products.variables());
        // A store that misses its neighbours costs more than a load, which finds them in the cache.
        let addressed =
            stored.iter().chain(&stored).chain(loaded(&task.terms, task.outputs.iter().map(|it| it.value)));
        let direction = Direction::of(addressed, &row, &unit);
        let runs_along_rows =
            direction == Direction::Channels || operands.iter().any(|it| it.left == Direction::Channels);
        let is_padded = runs_along_rows
            && operands.iter().all(|it| it.loadings.iter().all(|loading| loading.windows.is_none()));
        let [points, cells] = cell.points(context);
        Some(Self {
            products,
            operands,
            direction,
            padded_rows: padded_rows(products.rows, if is_padded { 8 } else { 1 }),
            points,
            sets: cells * tasks,
        })
    }

    fn best(&self, context: &Context, groups: usize) -> Option<Shape> {
        let runs = 1..=self.products.units.min(MOST_COLUMNS).div_ceil(FEWEST_UNITS);
        runs.rev()
            .filter_map(|runs| self.shape(context, groups, runs * FEWEST_UNITS))
            .min_by(|a, b| a.us.total_cmp(&b.us))
    }

    fn shape(&self, context: &Context, groups: usize, units: usize) -> Option<Shape> {
        let Products { sums, blocks, units: all, .. } = self.products;
        let width = |matmul: &Matmul| Tile::padded_columns(context, matmul.gates.len() * units);
        let down = self.points.saturating_mul(self.padded_rows).div_ceil(64 * groups);
        let mut workload = Workload {
            tiles: Vec::new(),
            columns: sums.iter().map(|matmuls| width(&matmuls[0])).sum(),
            blocks: down.saturating_mul(self.sets * blocks * all.div_ceil(units)),
        };
        (workload.columns <= MOST_COLUMNS).then_some(())?;
        let mut loadings = Vec::new();
        for (matmul, operands) in sums.iter().flatten().zip(&self.operands) {
            let priced = operands.tiles(context, groups, width(matmul)).filter_map(|(tile, loading)| {
                let spans = loading.order.places().div_ceil(tile.channels);
                let us = Workload { tiles: vec![(tile, spans)], ..workload }.estimate_us(context)?;
                Some((us, (tile, spans), loading))
            });
            let (_, tile, own) = priced.min_by(|a, b| a.0.total_cmp(&b.0))?;
            workload.tiles.push(tile);
            loadings.push(own.clone());
        }
        let us = workload.estimate_us(context)?;
        Some(Shape {
            units,
            padded_rows: self.padded_rows,
            direction: self.direction,
            workload,
            loadings,
            us,
        })
    }
}

impl Operands {
    fn new(context: &Context, terms: &mut Terms, products: &Products, matmul: &Matmul) -> Self {
        let (nest, [row, block, unit]) = (terms.nest.clone(), products.variables());
        let (depth, gate) = (matmul.depth(&nest), Index::default());
        let along = Index::variable("along", depth);
        let mut direction = |(node, index), positions: &Index| {
            Direction::of_place(&terms.place(node, &index, &[]), positions, &along)
        };
        let left = direction(matmul.left(&nest, [&row, &block], &along), &row);
        let matrices = match packable(context, &nest, matmul.node) {
            Some(_) => [3, 2].into_iter().map(|slots| Matrix::Packed { slots }).collect(),
            None => {
                vec![Matrix::Gathered(direction(matmul.right(&nest, [&block, &gate, &unit], &along), &unit))]
            }
        };
        Self { left, matrices, loadings: Loading::all(terms, products, matmul) }
    }

    fn tiles(
        &self,
        context: &Context,
        groups: usize,
        columns: usize,
    ) -> impl Iterator<Item = (Tile, &Loading)> {
        let plain = self.matrices.iter().flat_map(move |&right| {
            Tile::spans(context).iter().map(move |&channels| Tile {
                channels,
                ..Tile::new(context, groups, columns, self.left, right)
            })
        });
        let all = plain.flat_map(|tile| {
            self.loadings.iter().map(move |loading| match &loading.windows {
                Some(windows) => (
                    Tile {
                        taps: windows.taps,
                        positions: windows.positions(tile.rows()),
                        left: Direction::Positions,
                        ..tile
                    },
                    loading,
                ),
                None if loading.order.taps > 1 => (Tile { left: Direction::Positions, ..tile }, loading),
                None => (tile, loading),
            })
        });
        all.filter(|(tile, _)| tile.steps() <= MOST_STEPS)
    }
}
