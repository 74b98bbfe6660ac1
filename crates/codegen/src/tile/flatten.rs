//! Turns every operation of a cell into maps and reductions of strided views, so that shapes no longer matter.
//!
//! ```text
//! y = x @ w                  =>   y[n] = sum over k of x[k] * w[k * N + n]
//! y = concat(a, b)           =>   y[i] = i < A ? a[i] : b[i - A]
//! y = gather(x, index)       =>   y[i] = sum over j of (index[i] = j ? x[j] : 0)
//! ```

use std::ops::Range;

use wavefold_ir::nests::{Node, NodeId, NodeKind};
use wavefold_ir::{Arena, Binary, DType, Layout, Number, Op, Reduction, Shape, ensure};

use super::body::{Operation, Position};
use super::step::{Origin, Step};
use super::view::{Run, View, form_chain};

/// Kernels index a value's elements with 32 bits.
const MOST_ELEMENTS: usize = 1 << 30;
const SHORTEST_SHARED: usize = 8;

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
    let mut flattener = Flattener { values: Vec::new(), views: Arena::default() };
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
            &Op::RunningSum { is_reversed } => {
                let [own, other] = self.pairs(rows, width, width);
                let ends = if is_reversed { [other, own] } else { [own, other] };
                let is_beyond = self.map(Op::Binary(Binary::Less), &ends);
                let zero = self.filled(Number::of(0.0, dtype), is_beyond.elements());
                let terms = self.spread(along(0, [(width, 0), (width, 1)]));
                let terms = self.map(Op::Select, &[is_beyond, zero, terms]);
                self.reduce(Reduction::Sum, terms, width)
            }
            Op::Gather => {
                let columns = shapes[0].width();
                let [_, column] = self.pairs(rows, width, columns);
                let terms = self.spread(along(0, [(width, 0), (columns, 1)]));
                let index = self.spread(along(1, [(width, 1), (columns, 0)]));
                self.matching(Reduction::Sum, terms, [index, column], columns)
            }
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

    /// Parts that are all multiples of some width keep that as an axis, and only the one outside it is joined.
    fn concat(&mut self, parts: &[View], shapes: &[&Shape], node: &Node) -> View {
        let widths = Vec::from_iter(shapes.iter().map(|shape| shape.width()));
        let shared = (1..=widths[0]).rev().find(|&it| widths.iter().all(|width| width.is_multiple_of(it)));
        // A small common factor of unequal parts is an accident, and would cut the axes of all that they meet.
        let shared = shared.filter(|&it| it >= SHORTEST_SHARED || widths.iter().all(|&width| width == it));
        let (rows, inner) = (node.shape.rows(), shared.unwrap_or(1));
        let (places, mut first, mut joined) = (node.shape.width() / inner, 0, None);
        let place = self.counting(places);
        let place = self.spread((place, laid_out(&[(rows, 0), (places, 1), (inner, 0)])));
        for (part, width) in parts.iter().zip(widths) {
            let placed = self.placed(part, [rows, places, inner], first..first + width / inner);
            joined = Some(match joined {
                None => placed,
                Some(before) => {
                    let border = self.filled(Number::integer(first as i64, DType::I64), place.elements());
                    let is_before = self.map(Op::Binary(Binary::Less), &[place.clone(), border]);
                    self.map(Op::Select, &[is_before, before, placed])
                }
            });
            first += width / inner;
        }
        joined.expect("a join has parts")
    }

    /// A tensor that holds a part at some of its `places`, and anything elsewhere.
    fn placed(&mut self, part: &View, [rows, places, inner]: [usize; 3], own: Range<usize>) -> View {
        if own.len() == 1 {
            return self.take(part, &laid_out(&[(rows, inner), (places, 0), (inner, 1)]));
        }
        let width = own.len() * inner;
        let mut cuts = Vec::from_iter(part.cuts().chain([inner, width]));
        if !form_chain(&mut cuts) || cuts.iter().any(|&cut| inner < cut && cut < width) {
            let copy = self.copy(part);
            return self.placed(&copy, [rows, places, inner], own);
        }
        let mut operand = operand(part, &cuts);
        let at = cuts.iter().position(|&cut| cut == inner).expect("it is among them");
        (operand.runs[at].length, operand.window) = (places, Some((at, own.clone())));
        cuts[at + 1..].iter_mut().for_each(|cut| *cut = *cut / own.len() * places);
        self.push(None, cuts, 1, vec![operand], self.values[part.value].dtype)
    }

    /// Counts the elements before each, and then puts each column at that rank.
    fn sorted_columns(&mut self, [own, other]: [View; 2], shape: &Shape) -> View {
        let (rows, width) = (shape.rows(), shape.width());
        let [own_column, other_column] = self.pairs(rows, width, width);
        let mut is_below = |a: &View, b: &View| {
            let are_numbers = [b, a].map(|x| self.map(Op::Binary(Binary::Equal), &[x.clone(), x.clone()]));
            let is_below_nan = self.map(Op::Binary(Binary::Less), &are_numbers);
            let is_less = self.map(Op::Binary(Binary::Less), &[a.clone(), b.clone()]);
            self.map(Op::Binary(Binary::Max), &[is_less, is_below_nan])
        };
        let (is_smaller, is_larger) = (is_below(&other, &own), is_below(&own, &other));
        let zero = self.filled(Number::of(0.0, DType::F32), own.elements());
        let is_no_larger = self.map(Op::Binary(Binary::Equal), &[is_larger, zero]);
        let is_left = self.map(Op::Binary(Binary::Less), &[other_column.clone(), own_column.clone()]);
        let is_before = self.map(Op::Select, &[is_left, is_no_larger, is_smaller]);
        let rank = self.reduce(Reduction::Sum, is_before, width);
        let rank = self.map(Op::Cast(DType::I64), &[rank]);
        let rank = self.spread((rank, by_rows(rows, shape, [(width, 0), (width, 1)])));
        self.matching(Reduction::Sum, other_column, [rank, own_column], width)
    }

    /// Reduces each run of `count` terms, leaving out those where two indices differ.
    fn matching(&mut self, how: Reduction, terms: View, indices: [View; 2], count: usize) -> View {
        let dtype = self.values[terms.value].dtype;
        let nothing = self.filled(Number { scalar: how.identity(dtype), dtype }, terms.elements());
        let is_named = self.map(Op::Binary(Binary::Equal), &indices);
        let terms = self.map(Op::Select, &[is_named, terms, nothing]);
        self.reduce(how, terms, count)
    }

    /// The last two indices of loops over `[rows, outer, inner]`.
    fn pairs(&mut self, rows: usize, outer: usize, inner: usize) -> [View; 2] {
        [(outer, 1, 0), (inner, 0, 1)].map(|(length, outer_stride, inner_stride)| {
            let index = self.counting(length);
            self.take(&index, &laid_out(&[(rows, 0), (outer, outer_stride), (inner, inner_stride)]))
        })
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
