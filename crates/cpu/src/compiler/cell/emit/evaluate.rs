//! Turns an expression into a loop nest, whose loops are in the order in which its largest operands lie.

use std::cmp::Reverse;

use wavefold_ir::nests::NodeId;
use wavefold_ir::{DType, Layout, Reduction};

use super::Emitter;
use crate::compiler::cell::code::{Action, Operand, SlotId};
use crate::compiler::cell::expression::{Expression, Strided};
use crate::compiler::cell::layouts::{distinct, laid_out, loops_through, merged, packed};
use crate::compiler::cell::nest::{Operator, Pending, Statement};
use crate::compiler::cell::phases::Phase;
use crate::compiler::cell::slots::SlotSpec;
use crate::kernels::StridedCopy;

/// Starting a row in a kernel takes as long as transposing so many numbers.
const ROW_COST: usize = 8;

/// The loops of an expression, as the layout of its elements. Each `count` consecutive ones give one result. If it
/// `is_stored`, the results must end up in their own order.
fn order(expression: &Expression, count: usize, is_stored: bool) -> Layout {
    let mut loops =
        loops_through(expression.cuts().into_iter().chain([count])).expect("its views have loops in common");
    let (views, total) = (expression.views(), loops.shape().elements());
    let stride = |view: &Strided, along| {
        laid_out(&[along]).after(&view.layout).expect("it has that loop").dimensions[0].1
    };
    let cost = |&along @ (length, unit): &(usize, usize)| {
        let copied = views.iter().filter(|view| stride(view, along) > 1).map(|view| distinct(&view.layout));
        let kernels = expression.steps() + usize::from(count > 1) + usize::from(unit < count);
        copied.sum::<usize>()
            + usize::from(is_stored && unit > 1) * total
            + total / length * kernels * ROW_COST
    };
    let innermost = loops.dimensions.iter().copied().rev().min_by_key(cost);
    let largest = views.iter().min_by_key(|view| Reverse(distinct(&view.layout))).expect("it has a view");
    // Where no operand has all the elements, the result is what matters.
    let leads = count > 1 || distinct(&largest.layout) == total;
    loops.dimensions.sort_by_key(|&along| {
        (
            Some(along) == innermost,
            Reverse(if leads { stride(largest, along).wrapping_sub(1) } else { along.1 }),
        )
    });
    loops
}

/// Where results lie that these loops have stored with this layout, as a view in their own order.
fn in_own_order(loops: &Layout, slot: SlotId, layout: &Layout) -> Strided {
    let mut pairs =
        Vec::from_iter(loops.dimensions.iter().zip(&layout.dimensions).filter(|(_, own)| own.1 != 0));
    pairs.sort_by_key(|&(&(_, unit), _)| Reverse(unit));
    Strided { slot, layout: merged(&laid_out(&Vec::from_iter(pairs.into_iter().map(|(_, own)| *own)))) }
}

impl Emitter<'_> {
    /// Computes a value, in one of its targets if the loops suit that.
    pub(super) fn evaluate(&mut self, id: NodeId, expression: &Expression) -> Strided {
        let (loops, spec) = (order(expression, 1, !self.writes[id].is_empty()), self.spec(id));
        let suits = loops.dimensions.last().is_none_or(|&(_, unit)| unit == 1);
        match suits.then(|| self.target(id, 0)).flatten() {
            Some(target) => self.nest(expression, None, &loops, (target, loops.clone()), spec),
            None => self.evaluate_by(expression, None, &loops, 1, spec),
        }
    }

    pub(super) fn evaluate_in_scratch(&mut self, expression: &Expression, spec: SlotSpec) -> Strided {
        self.evaluate_by(expression, None, &order(expression, 1, false), 1, spec)
    }

    /// Reduces each `count` consecutive elements to one.
    pub(super) fn evaluate_reduced(
        &mut self,
        terms: &Expression,
        how: Reduction,
        count: usize,
        spec: SlotSpec,
    ) -> Strided {
        self.evaluate_by(terms, Some(how), &order(terms, count, false), count, spec)
    }

    /// Into a new slot, in the order of the loops.
    fn evaluate_by(
        &mut self,
        expression: &Expression,
        how: Option<Reduction>,
        loops: &Layout,
        count: usize,
        spec: SlotSpec,
    ) -> Strided {
        let layout = packed(loops, |at| loops.dimensions[at].1 >= count);
        let out = self.slot(spec.flat(distinct(&layout)));
        self.nest(expression, how, loops, (out, layout), spec)
    }

    /// The layout of the result has a dimension for each loop.
    fn nest(
        &mut self,
        expression: &Expression,
        how: Option<Reduction>,
        loops: &Layout,
        (result, layout): (Operand, Layout),
        spec: SlotSpec,
    ) -> Strided {
        let (operator, args) = match (how, expression) {
            (Some(Reduction::Sum), _) if let Some(factors) = expression.factors() => {
                (Operator::Reduce(Reduction::Sum), factors)
            }
            (Some(how), _) => (Operator::Reduce(how), std::slice::from_ref(expression)),
            (None, Expression::Apply(function, args)) => (Operator::Map(*function), &args[..]),
            (None, Expression::View(_)) => unreachable!("a view needs no computing"),
        };
        let (mut statements, out) = (Vec::new(), Strided { slot: result.slot, layout: merged(&layout) });
        let args = args.iter().map(|arg| self.argument(arg, loops, spec, &mut statements)).collect();
        let view = in_own_order(loops, out.slot, &layout);
        statements.push(Statement { operator, args, out });
        self.pending[spec.phase as usize].push(Pending::Nest(statements));
        view
    }

    /// Adds the statements of an expression, and returns where each iteration finds its element.
    fn argument(
        &mut self,
        expression: &Expression,
        loops: &Layout,
        spec: SlotSpec,
        statements: &mut Vec<Statement>,
    ) -> Strided {
        match expression {
            Expression::Apply(function, args) => {
                let args = args.iter().map(|arg| self.argument(arg, loops, spec, statements)).collect();
                let slot = self.slot(spec.flat(loops.shape().elements())).slot;
                let out = Strided { slot, layout: merged(&packed(loops, |_| true)) };
                statements.push(Statement { operator: Operator::Map(*function), args, out: out.clone() });
                out
            }
            &Expression::View(Strided { slot, ref layout }) => {
                let mut layout = loops.after(layout).expect("each loop lies within one of the view's");
                if layout.dimensions.last().is_none_or(|&(_, stride)| stride <= 1) {
                    return Strided { slot, layout: merged(&layout) };
                }
                let dense = packed(&layout, |at| layout.dimensions[at].1 != 0);
                layout.dimensions.retain(|&(_, stride)| stride != 0);
                let copy = self.densified(&Strided { slot, layout: merged(&layout) }, DType::F32, spec);
                Strided { slot: copy.slot, layout: merged(&dense) }
            }
        }
    }

    /// A copy in which the elements of a view lie in order. That of a constant is made only once.
    pub(super) fn densified(&mut self, view: &Strided, dtype: DType, user: SlotSpec) -> Strided {
        let (source, elements) = (self.draft.slots[view.slot], view.layout.shape().elements());
        let spec = SlotSpec {
            is_f32: dtype == DType::F32,
            ..if source.phase == Phase::Once { source } else { user }
        };
        let key = (view.clone(), spec.phase, spec.is_shared);
        if !self.dense.contains_key(&key) {
            let out = self.slot(spec.flat(elements * dtype.words()));
            self.copy_view(view, dtype.words(), spec.phase, out);
            self.dense.insert(key.clone(), out.slot);
        }
        Strided { slot: self.dense[&key], layout: merged(&laid_out(&[(elements, 1)])) }
    }

    /// Copies numbers of so many words to an operand whose rows lie end to end.
    pub(super) fn copy_view(&mut self, view: &Strided, words: usize, phase: Phase, out: Operand) -> Operand {
        let copy =
            StridedCopy::new(&view.layout, &packed(&view.layout, |_| true), words, self.storage.vectors);
        let from = Operand { slot: view.slot, column: view.layout.start * words, ..out };
        self.instruction(phase, Action::Copy(copy.into(), from), out)
    }
}
