//! Values as [`Expression`]s, and the ways between those and rows.

use wavefold_ir::nests::NodeId;
use wavefold_ir::{Binary, DType, Layout, Number, Op, Reduction};

use super::Emitter;
use crate::compiler::cell::code::{Action, Operand};
use crate::compiler::cell::expression::{Expression, Function, Strided};
use crate::compiler::cell::layouts::{laid_out, loops_through, merged};
use crate::compiler::cell::slots::{SlotSpec, is_large};
use crate::kernels::scalar::Operation;
use crate::kernels::{Formula, Packing};

/// An expression is computed once it has so many steps, which bounds the depth of recursion over it.
const MOST_STEPS: usize = 32;

impl Emitter<'_> {
    /// Leaves a value as an expression for its one user, or else computes it.
    pub(super) fn define(&mut self, id: NodeId, expression: Expression) {
        let can_wait = self.uses[id] == 1 && expression.steps() < MOST_STEPS || expression.is_cheap();
        self.operands.remove(&id);
        self.expressions.insert(id, expression);
        if !self.writes[id].is_empty() {
            self.operand(id);
        } else if !can_wait {
            self.settle(id);
        }
    }

    /// Computes a value if it is still waiting.
    pub(super) fn settle(&mut self, id: NodeId) -> Strided {
        let view = match self.expression(id) {
            Expression::View(view) => return view,
            waiting => self.evaluate(id, &waiting),
        };
        self.expressions.insert(id, Expression::View(view.clone()));
        view
    }

    fn expression(&self, id: NodeId) -> Expression {
        self.expressions.get(&id).cloned().unwrap_or_else(|| {
            let (Operand { slot, column, width, rows, row }, words) =
                (self.operands[&id], self.cell[id].dtype.words());
            let layout =
                Layout { start: column / words, dimensions: vec![(rows, row / words), (width / words, 1)] };
            Expression::View(Strided { slot, layout: merged(&layout) })
        })
    }

    /// A value as rows that are dense and evenly spaced.
    pub(super) fn operand(&mut self, id: NodeId) -> Operand {
        if let Some(&operand) = self.operands.get(&id) {
            return operand;
        }
        let (view, spec, shape) = (self.settle(id), self.spec(id), &self.cell[id].shape);
        let words = self.cell[id].dtype.words();
        let as_rows = laid_out(&[(shape.rows(), shape.width()), (shape.width(), 1)]).after(&view.layout);
        let operand = match as_rows.filter(|rows| matches!(rows.dimensions[1], (1, _) | (_, 1))) {
            Some(Layout { start, dimensions }) => {
                let row = if spec.rows == 1 { spec.width } else { dimensions[0].1 * words };
                Operand { slot: view.slot, column: start * words, width: spec.width, rows: spec.rows, row }
            }
            None => {
                let out = self.result(id);
                self.copy_view(&view, words, spec.phase, out)
            }
        };
        *self.operands.entry(id).or_insert(operand)
    }

    /// The elements of a value that a layout names, for a `user`.
    fn taken(&mut self, id: NodeId, layout: &Layout, user: NodeId) -> Expression {
        let ([own, users], expression) = ([id, user].map(|value| self.spec(value)), self.expression(id));
        // Waiting any longer must repeat no work, and needs a loop nest of the user's.
        let is_once = layout.shape().elements() <= self.cell[id].shape.elements()
            && (own.phase, own.is_shared) == (users.phase, users.is_shared);
        let expression = if is_once { expression } else { Expression::View(self.settle(id)) };
        expression.taken(layout).unwrap_or_else(|| {
            let view = self.settle(id);
            let dense = Expression::View(self.densified(&view, self.cell[id].dtype, own));
            dense.taken(layout).expect("any layout can be taken of dense numbers")
        })
    }

    pub(super) fn rearranged(&mut self, id: NodeId) -> Expression {
        let (node, arg) = (&self.cell[id], self.cell[id].args()[0]);
        let layout = match node.op() {
            Some(Op::Rearrange(layout)) => layout.clone(),
            Some(&Op::Slice { start, width }) => Layout {
                start,
                dimensions: vec![(node.shape.rows(), self.cell[arg].shape.width()), (width, 1)],
            },
            _ => unreachable!("nothing else only rearranges"),
        };
        self.taken(arg, &layout, id)
    }

    /// One number, seen at every element.
    pub(super) fn constant(&mut self, id: NodeId, number: Number) -> Expression {
        let (node, spec) = (&self.cell[id], self.spec(id));
        let out = self.slot(spec.flat(node.dtype.words()));
        let operation = Operation { op: Op::Constant(number, Default::default()), dtype: node.dtype };
        self.instruction(spec.phase, Action::Other(operation.into(), Vec::new()), out);
        Expression::View(Strided { slot: out.slot, layout: merged(&laid_out(&[(node.shape.elements(), 0)])) })
    }

    /// The kernel of a large value of f32 that has one but no formula.
    pub(super) fn typed_function(&self, id: NodeId) -> Option<Function> {
        let node = &self.cell[id];
        let op = node.op().filter(|op| op.is_elementwise() && is_large(node))?;
        node.args().iter().chain([&id]).all(|&value| self.cell[value].dtype == DType::F32).then_some(())?;
        (self.storage.vectors.typed_kernel)(op, DType::F32).map(Function::Kernel)
    }

    /// An argument with an element for each of a value's, as an elementwise operation repeats it.
    fn broadcast(&mut self, arg: NodeId, like: NodeId, user: NodeId) -> Expression {
        let (own, shape) = (&self.cell[arg].shape, &self.cell[like].shape);
        let columns = (shape.width(), usize::from(own.width() > 1));
        self.taken(
            arg,
            &laid_out(&[(shape.rows() / own.rows(), 0), (own.rows(), own.width()), columns]),
            user,
        )
    }

    /// Makes the arguments dense, unless they have loops in common that also end at `cut`.
    fn aligned(&mut self, args: Vec<Expression>, cut: usize, spec: SlotSpec) -> Vec<Expression> {
        if loops_through(args.iter().flat_map(Expression::cuts).chain([cut])).is_some() {
            return args;
        }
        let dense = args.into_iter().map(|arg| {
            let view =
                if let Expression::View(view) = arg { view } else { self.evaluate_in_scratch(&arg, spec) };
            Expression::View(self.densified(&view, DType::F32, spec))
        });
        dense.collect()
    }

    pub(super) fn apply(&mut self, id: NodeId, function: Function, args: &[NodeId]) -> Expression {
        // A gradient spreads a sum's over its terms by such a product.
        let is_one = |arg: &NodeId| matches!(self.cell[*arg].op(), Some(Op::Constant(number, _)) if number.get() == 1.0);
        if let (Function::Formula(Formula::PRODUCT), Some(one)) = (function, args.iter().position(is_one)) {
            return self.broadcast(args[1 - one], id, id);
        }
        let args = args.iter().map(|&arg| self.broadcast(arg, id, id)).collect();
        let args = self.aligned(args, 1, self.spec(id));
        let product = args.iter().enumerate().find_map(|(at, arg)| Some((at, arg.factors()?)));
        match (function, product) {
            (Function::Formula(Formula::Binary(Binary::Add)), Some((at, factors))) => Expression::Apply(
                Function::Formula(Formula::PRODUCT_PLUS),
                [factors, &args[1 - at..][..1]].concat(),
            ),
            _ => Expression::Apply(function, args),
        }
    }

    /// Reduces the rows of a large value, which is one of the `factors` or their product.
    pub(super) fn reduce_rows(&mut self, id: NodeId, how: Reduction, factors: &[NodeId]) -> Expression {
        let terms = self.cell[id].args()[0];
        let factors = factors.iter().map(|&factor| self.broadcast(factor, terms, id)).collect();
        self.reduced(id, how, factors, self.cell[terms].shape.width())
    }

    fn reduced(&mut self, id: NodeId, how: Reduction, factors: Vec<Expression>, count: usize) -> Expression {
        let factors = self.aligned(factors, count, self.spec(id));
        let terms = match &factors[..] {
            [terms] => terms.clone(),
            _ => Expression::Apply(Function::Formula(Formula::PRODUCT), factors),
        };
        if count == 1 {
            terms
        } else {
            Expression::View(self.evaluate_reduced(&terms, how, count, self.spec(id)))
        }
    }

    /// A matmul that is too thin for its kernel: an outer product, or a matrix times a vector on either side.
    pub(super) fn contraction(&mut self, id: NodeId) -> Expression {
        let (&[left, matrix], rows) = (self.cell[id].args(), self.cell[id].shape.rows()) else {
            unreachable!("a matmul has two arguments")
        };
        let [blocks, k, n] = self.cell[matrix].shape.as_matrix().expect("verified");
        let left = self.taken(left, &laid_out(&[(rows, blocks * k), (blocks, k), (n, 0), (k, 1)]), id);
        let right = if self.storage.holds_packed(&self.cell[matrix]) {
            // With one row or one column, all its panels are one.
            let packing = Packing::new(k, n, self.storage.vectors);
            let layout = laid_out(&[(rows, 0), (blocks, packing.length()), (n, 1), (k, packing.panel)]);
            Expression::View(Strided { slot: self.operand(matrix).slot, layout: merged(&layout) })
        } else {
            self.taken(matrix, &laid_out(&[(rows, 0), (blocks, k * n), (n, 1), (k, n)]), id)
        };
        self.reduced(id, Reduction::Sum, vec![left, right], k)
    }
}
