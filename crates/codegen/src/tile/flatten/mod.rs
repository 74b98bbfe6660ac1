//! Turns every operation of a cell into maps and reductions of strided views, so that shapes no longer matter.
//!
//! ```text
//! y = x @ w                  =>   y[n] = sum over k of x[k] * w[k * N + n]
//! y = concat(a, b)           =>   y[i] = i < A ? a[i] : b[i - A]
//! y = scatter(x, index)      =>   y[j] = sum over i of (index[i] = j ? x[i] : 0)
//! ```

mod indices;
mod joins;

use std::collections::HashMap;
use std::ops::Range;

use wavefold_ir::nests::{Node, NodeId, NodeKind};
use wavefold_ir::{Arena, DType, Layout, Number, Op, Reduction, Shape, ensure};

use crate::tile::body::{Operation, Position};
use crate::tile::step::{Origin, Step};
use crate::tile::view::{Run, View, form_chain};

/// Kernels index a value's elements with 32 bits.
const MOST_ELEMENTS: usize = 1 << 30;

/// A value that is computed by row-major loops. The positions in its operation are still to be filled in.
pub(super) struct Flat {
    /// None for a copy of its operand.
    pub op: Option<Operation>,
    pub dtype: DType,
    pub name: Option<String>,
    /// How many iterations one step of each loop passes over, from 1 up, and last how many there are in all.
    pub cuts: Vec<usize>,
    /// How many consecutive iterations give one element.
    pub reduced: usize,
    pub operands: Vec<Operand>,
}

/// What each iteration reads of an earlier value.
pub(super) struct Operand {
    pub value: usize,
    pub start: usize,
    /// One for each loop, innermost first.
    pub runs: Vec<Run>,
    /// A loop of which only these indices matter. The first of them reads `start`.
    pub window: Option<(usize, Range<usize>)>,
}

/// A view, and which of its elements each iteration of some loops reads.
type Spread = (View, Layout);

pub(super) fn flatten(step: &Step) -> Result<Vec<Flat>, String> {
    let mut flattener =
        Flattener { values: Vec::new(), views: Arena::default(), grains: joins::grains(step) };
    for (id, node) in step.cell.iter() {
        let widest = node.args().iter().map(|&arg| step.cell[arg].shape.width()).max().unwrap_or(1);
        let is_nested = !node.op().is_some_and(|op| op.is_elementwise() || matches!(op, Op::Rearrange(_)));
        let iterations = node.shape.elements().saturating_mul(if is_nested { widest } else { 1 });
        ensure!(iterations <= MOST_ELEMENTS, "one of its tensors is too large");
        let (before, view) = (flattener.values.len(), flattener.node(step, id));
        if view.value >= before {
            flattener.values[view.value].name = node.label.name.clone();
        }
        flattener.views.push(view);
    }
    for (index, state) in step.states.iter().enumerate() {
        let both =
            [flattener.views[state.read].clone(), flattener.copy(&flattener.views[state.next].clone())];
        flattener.each(Operation::Next(index), &both, step.cell[state.read].dtype);
    }
    for (index, store) in step.stores.iter().enumerate() {
        let (op, view) = (Operation::Store(index, Position::default()), flattener.views[store.value].clone());
        flattener.each(op, &[view], step.cell[store.value].dtype);
    }
    Ok(flattener.values)
}

struct Flattener {
    values: Vec<Flat>,
    views: Arena<NodeId, View>,
    grains: HashMap<usize, usize>,
}

fn laid_out(dimensions: &[(usize, usize)]) -> Layout {
    Layout { start: 0, dimensions: dimensions.into() }
}

/// For loops over `rows` and then two more, along which a tensor of this shape has these lengths and strides.
fn by_rows(rows: usize, shape: &Shape, [outer, inner]: [(usize, usize); 2]) -> Layout {
    laid_out(&[(rows / shape.rows(), 0), (shape.rows(), shape.width()), outer, inner])
}

impl Flattener {
    fn node(&mut self, step: &Step, id: NodeId) -> View {
        let Node { kind, shape, dtype, .. } = &step.cell[id];
        let load = |origin| Operation::Load(origin, Position::default());
        match (kind, step.states.iter().position(|state| state.read == id)) {
            (_, Some(state)) => {
                let initial = self.leaf(load(step.states[state].initial.clone()), shape.elements(), *dtype);
                self.each(Operation::State(state), &[initial], *dtype)
            }
            (NodeKind::Read(source), _) => {
                self.leaf(load(Origin::Source(source.clone())), shape.elements(), *dtype)
            }
            (NodeKind::Lookup(lookup), _) => {
                let index = (self.views[lookup.index].clone(), laid_out(&[(shape.elements(), 0)]));
                self.compute(
                    Some(Operation::Lookup(lookup.clone(), Position::default())),
                    &[index],
                    1,
                    *dtype,
                )
            }
            (NodeKind::Op(op, args), _) => {
                let views = Vec::from_iter(args.iter().map(|&arg| self.views[arg].clone()));
                let shapes = Vec::from_iter(args.iter().map(|&arg| &step.cell[arg].shape));
                self.operation(op, &views, &shapes, &step.cell[id])
            }
            (NodeKind::ListReduction(..) | NodeKind::Position, _) => unreachable!("a step has neither"),
        }
    }

    fn operation(&mut self, op: &Op, args: &[View], shapes: &[&Shape], node: &Node) -> View {
        let (rows, width, dtype) = (node.shape.rows(), node.shape.width(), node.dtype);
        let along = |arg: usize, loops| (args[arg].clone(), by_rows(rows, shapes[arg], loops));
        match op {
            Op::Constant(number, shape) => self.filled(*number, shape.elements()),
            Op::Columns(_) => self.counting(width),
            Op::Rearrange(layout) => self.take(&args[0], layout),
            &Op::Slice { start, .. } => self
                .take(&args[0], &Layout { start, dimensions: vec![(rows, shapes[0].width()), (width, 1)] }),
            Op::Concat => self.concat(args, shapes, node),
            Op::MatMul => {
                let [blocks, k, n] = shapes[1].as_matrix().expect("verified");
                let left = laid_out(&[(rows, blocks * k), (blocks, k), (n, 0), (k, 1)]);
                let right = laid_out(&[(rows, 0), (blocks, k * n), (n, 1), (k, n)]);
                let factors = [(args[0].clone(), left), (args[1].clone(), right)];
                self.compute(Some(Operation::Reduce(Reduction::Sum)), &factors, k, dtype)
            }
            &Op::Reduce(how) => self.reduce(how, args[0].clone(), shapes[0].width()),
            &Op::RunningSum { is_reversed } => self.running_sum(&args[0], width, is_reversed),
            Op::Gather => self.gather(args, shapes, node),
            &Op::Scatter { how, .. } => {
                let count = shapes[0].width();
                let [column, _] = self.pairs(rows, width, count);
                let [terms, index] = [0, 1].map(|arg| self.spread(along(arg, [(width, 0), (count, 1)])));
                self.matching(how, terms, [index, column], count)
            }
            Op::ArgSort => {
                let numbers = [[(width, 1), (width, 0)], [(width, 0), (width, 1)]];
                let numbers = numbers.map(|loops| self.spread(along(0, loops)));
                self.sorted_columns(numbers, &node.shape)
            }
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::Check(_) => {
                let spreads = (0..args.len())
                    .map(|arg| along(arg, [(1, 0), (width, usize::from(shapes[arg].width() > 1))]));
                self.compute(Some(Operation::Map(op.clone())), &Vec::from_iter(spreads), 1, dtype)
            }
            Op::Matrix(..) => unreachable!("only the chunked generator is asked to run it"),
            Op::CustomGradient { .. } => unreachable!("only a Program has it"),
        }
    }
}

/// The few operations that the others are written in.
impl Flattener {
    fn push(
        &mut self,
        op: Option<Operation>,
        cuts: Vec<usize>,
        reduced: usize,
        operands: Vec<Operand>,
        dtype: DType,
    ) -> View {
        let elements = cuts[cuts.len() - 1] / reduced;
        self.values.push(Flat { op, dtype, name: None, cuts, reduced, operands });
        View::dense(self.values.len() - 1, elements)
    }

    fn leaf(&mut self, op: Operation, elements: usize, dtype: DType) -> View {
        self.push(Some(op), View::dense(0, elements).cuts().collect(), 1, Vec::new(), dtype)
    }

    fn filled(&mut self, number: Number, length: usize) -> View {
        let scalar = self.leaf(Operation::Constant(number), 1, number.dtype.computed_as());
        View::new(scalar.value, 0, [Run { length, stride: 0 }])
    }

    fn counting(&mut self, length: usize) -> View {
        self.leaf(Operation::Index(Position::default()), length, DType::I64)
    }

    /// The same elements as a value of their own, of which any layout can be taken.
    fn copy(&mut self, view: &View) -> View {
        let cuts = Vec::from_iter(view.cuts());
        let operands = vec![operand(view, &cuts)];
        self.push(None, cuts, 1, operands, self.values[view.value].dtype)
    }

    fn take(&mut self, view: &View, layout: &Layout) -> View {
        view.take(layout).unwrap_or_else(|| self.copy(view).take(layout).expect("a copy has one run"))
    }

    fn spread(&mut self, (view, layout): Spread) -> View {
        self.take(&view, &layout)
    }

    fn map(&mut self, op: Op, args: &[View]) -> View {
        let dtypes = Vec::from_iter(args.iter().map(|arg| self.values[arg.value].dtype));
        let dtype = op.result_dtype(&dtypes).expect("the cell's dtypes suit it").computed_as();
        self.each(Operation::Map(op), args, dtype)
    }

    /// An operation on views of equally many elements.
    fn each(&mut self, op: Operation, args: &[View], dtype: DType) -> View {
        let spreads = args.iter().map(|arg| (arg.clone(), laid_out(&[(arg.elements(), 1)])));
        self.compute(Some(op), &Vec::from_iter(spreads), 1, dtype)
    }

    fn reduce(&mut self, how: Reduction, terms: View, count: usize) -> View {
        let (dtype, all) = (self.values[terms.value].dtype, laid_out(&[(terms.elements(), 1)]));
        self.compute(Some(Operation::Reduce(how)), &[(terms, all)], count, dtype)
    }

    /// Loops that suit all operands. If their runs cut across each other, they are copied first.
    fn compute(&mut self, op: Option<Operation>, args: &[Spread], reduced: usize, dtype: DType) -> View {
        let mut views = Vec::from_iter(args.iter().map(|(view, layout)| self.take(view, layout)));
        let cuts_of = |views: &[View]| Vec::from_iter(views.iter().flat_map(View::cuts).chain([reduced]));
        let mut cuts = cuts_of(&views);
        if !form_chain(&mut cuts) {
            for (own, (view, layout)) in views.iter_mut().zip(args) {
                let source = if view.runs.len() > 1 { self.copy(view) } else { view.clone() };
                *own = self.take(&source, layout);
            }
            cuts = cuts_of(&views);
            assert!(form_chain(&mut cuts), "the layouts of one operation have the same loops");
        }
        let operands = views.iter().map(|view| operand(view, &cuts)).collect();
        self.push(op, cuts, reduced, operands, dtype)
    }
}

/// `cuts` include the view's own.
fn operand(view: &View, cuts: &[usize]) -> Operand {
    let runs = cuts.windows(2).map(|pair| Run { length: pair[1] / pair[0], stride: view.stride_at(pair[0]) });
    Operand { value: view.value, start: view.start, runs: runs.collect(), window: None }
}
