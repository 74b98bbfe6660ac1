//! Finds the operations that one kernel can do together. That changes how they round, so it must not depend on how
//! the work is cut up.

use wavefold_ir::nests::{Accumulation, Accumulations, Cell, NodeId};
use wavefold_ir::{Arena, Binary, DType, Op, Reduction, Unary};

use super::phases::Phase;
use super::slots::is_large;
use crate::compiler::loops::Loops;
use crate::compiler::storage::Storage;
use crate::kernels::{Format, Formula, Gate, LONGEST_SUM, MOST_TERMS};

/// The most products that one running sum takes, which keeps it accurate.
const LONGEST_ACCUMULATION: usize = 3 * LONGEST_SUM;

/// A matrix with up to so many columns, of at least so many rows, would leave most lanes of a matmul idle.
const MOST_DOTS: usize = 4;
const SHORTEST_DOT: usize = 32;

/// How a value is computed.
#[derive(Clone)]
pub(super) enum Form {
    /// By itself, and not on vectors of f32.
    Plain,
    /// As a part of its only user.
    Absorbed,
    /// Matmuls, those of the earliest phase first, added to a value that is no later than any of them.
    MatMuls(Vec<NodeId>, Option<NodeId>),
    /// `first`, combined with each of some terms in turn.
    Taps {
        op: Binary,
        first: NodeId,
        terms: Vec<Term>,
    },
    /// A matmul of a large tensor and a vector, or an outer product that gives one.
    Contraction,
    /// A matmul of so few columns that each is a product of two rows.
    Dots,
    Formula(Formula, Vec<NodeId>),
    /// Of one value, or of the product of two.
    Reduce(Reduction, Vec<NodeId>),
}

/// Rows that are read, and the one row that all of them are multiplied by, if they are.
#[derive(Clone, Copy)]
pub(super) struct Term {
    pub rows: NodeId,
    pub weights: Option<NodeId>,
}

struct Fuser<'a> {
    loops: &'a Loops<'a>,
    storage: &'a Storage<'a>,
    cell: &'a Cell,
    phases: &'a Arena<NodeId, Phase>,
    uses: Arena<NodeId, usize>,
    forms: Arena<NodeId, Form>,
}

pub(super) fn fuse(loops: &Loops, phases: &Arena<NodeId, Phase>, storage: &Storage) -> Arena<NodeId, Form> {
    let cell = &loops.nest.cell;
    let mut fuser =
        Fuser { loops, storage, cell, phases, uses: loops.nest.use_counts(), forms: Arena::default() };
    let sums = Accumulations::new(loops.nest, |id, parts, sum| fuser.can_accumulate(id, parts, sum));
    for id in cell.ids() {
        let form = match fuser.form(id, &sums) {
            Form::Formula(formula, _) if (storage.vectors.row_kernel)(formula).is_none() => Form::Plain,
            Form::Formula(formula, args) => {
                fuser.chained(id, formula, &args).unwrap_or(Form::Formula(formula, args))
            }
            form => form,
        };
        fuser.forms.push(form);
    }
    fuser.forms
}

impl Fuser<'_> {
    fn form(&mut self, id: NodeId, sums: &Accumulations) -> Form {
        if !self.is_all_f32(id) {
            return Form::Plain;
        }
        if sums.computed_at(id) != id
            || self.loops.folds.iter().any(|fold| [fold.read, fold.next].contains(&id))
        {
            return Form::Absorbed;
        }
        if let Some(form) = self.thin(id) {
            return form;
        }
        if let Some(Accumulation { mut matmuls, addend }) = sums.get(id).cloned() {
            matmuls.sort_by_key(|&matmul| self.phases[matmul]);
            return Form::MatMuls(matmuls, addend);
        }
        let (node, args) = (&self.cell[id], self.cell[id].args());
        let alone = |formula| Form::Formula(formula, args.to_vec());
        match node.op() {
            Some(Op::Binary(Binary::Mul)) => self.gated(id, args[0], args[1]),
            Some(Op::Binary(Binary::Add)) => {
                let (a, b) = (args[0], args[1]);
                (self.gated_onto(id, b, a).or_else(|| self.gated_onto(id, a, b)))
                    .unwrap_or_else(|| alone(Formula::Binary(Binary::Add)))
            }
            Some(&Op::Reduce(op)) => {
                self.dot(id, op, args[0]).unwrap_or_else(|| Form::Reduce(op, args.to_vec()))
            }
            Some(&Op::Binary(op)) => alone(Formula::Binary(op)),
            Some(&Op::Unary(op)) => alone(Formula::Unary(op)),
            Some(Op::Select) => self.leaky(id, args).unwrap_or_else(|| alone(Formula::Select)),
            _ => Form::Plain,
        }
    }

    fn is_all_f32(&self, id: NodeId) -> bool {
        self.cell[id].args().iter().chain([&id]).all(|&value| self.cell[value].dtype == DType::F32)
    }

    /// The form of a matmul that is too thin for its kernel.
    fn thin(&self, id: NodeId) -> Option<Form> {
        let (Some(Op::MatMul), &[left, matrix]) = (self.cell[id].op(), self.cell[id].args()) else {
            return None;
        };
        let ([blocks, k, n], is_row) =
            (self.cell[matrix].shape.as_matrix()?, self.cell[left].shape.rows() == 1);
        let is_own = self.phases[matrix] == Phase::Step
            && !self.loops.is_shared(matrix)
            && !self.storage.holds_packed(&self.cell[matrix]);
        if k == 1 && is_large(&self.cell[id])
            || n == 1 && is_large(&self.cell[left])
            || is_row && is_own && is_large(&self.cell[matrix])
        {
            Some(Form::Contraction)
        } else if (blocks, k) == (1, 1) && !is_row && n > 0 {
            Some(Form::Formula(Formula::PRODUCT, vec![left, matrix]))
        } else {
            let is_narrow = blocks == 1 && (1..=MOST_DOTS).contains(&n) && k >= SHORTEST_DOT;
            (is_narrow && self.phases[matrix] == Phase::Once).then_some(Form::Dots)
        }
    }

    /// Whether computing `part` within `user` repeats no work, their phases aside.
    fn is_private(&self, part: NodeId, user: NodeId) -> bool {
        self.uses[part] == 1
            && self.loops.is_shared(part) == self.loops.is_shared(user)
            && (self.cell[part].shape == self.cell[user].shape
                || matches!(self.cell[user].op(), Some(Op::Reduce(_))))
    }

    /// The formula of `part` and its arguments, if `user` may absorb it.
    fn formula(&self, part: NodeId, user: NodeId) -> Option<(Formula, Vec<NodeId>)> {
        let Form::Formula(formula, args) = &self.forms[part] else { return None };
        (self.is_private(part, user) && self.phases[part] == self.phases[user])
            .then(|| (*formula, args.clone()))
    }

    fn gated(&mut self, id: NodeId, a: NodeId, b: NodeId) -> Form {
        let is = |part, op| self.formula(part, id).is_some_and(|(formula, _)| formula == Formula::Unary(op));
        let ways = [
            (Gate::SigmoidTanh, [Some(Unary::Sigmoid), Some(Unary::Tanh)]),
            (Gate::Sigmoid, [Some(Unary::Sigmoid), None]),
            (Gate::Tanh, [Some(Unary::Tanh), None]),
        ];
        let (gate, activations, factors) = (ways.into_iter())
            .flat_map(|(gate, activations)| [(gate, activations, [a, b]), (gate, activations, [b, a])])
            .find(|(_, activations, factors)| {
                factors.iter().zip(activations).all(|(&factor, op)| op.is_none_or(|op| is(factor, op)))
            })
            .unwrap_or((Gate::Plain, [None; 2], [a, b]));
        let args = factors.into_iter().zip(activations).map(|(factor, activation)| match activation {
            Some(_) => {
                self.forms[factor] = Form::Absorbed;
                self.cell[factor].args()[0]
            }
            None => factor,
        });
        Form::Formula(Formula::Gated { gate, adds: false }, args.collect())
    }

    fn gated_onto(&mut self, id: NodeId, part: NodeId, addend: NodeId) -> Option<Form> {
        let (Formula::Gated { gate, adds: false }, mut args) = self.formula(part, id)? else { return None };
        self.forms[part] = Form::Absorbed;
        args.push(addend);
        Some(Form::Formula(Formula::Gated { gate, adds: true }, args))
    }

    /// A formula of parallel work as an operation, a running result and a term, if it has that form.
    fn as_tap(&self, id: NodeId, formula: Formula, args: &[NodeId]) -> Option<(Binary, NodeId, Term)> {
        let (shape, is_read) = (&self.cell[id].shape, |value: NodeId| self.cell[value].source().is_some());
        let are_rows =
            shape.rows() == 1 && args.iter().all(|&arg| self.cell[arg].shape.width() == shape.width());
        (are_rows && self.loops.member.sweep.is_none()).then_some(())?;
        match (formula, args) {
            (Formula::Binary(op @ (Binary::Add | Binary::Max)), &[before, rows]) if is_read(rows) => {
                Some((op, before, Term { rows, weights: None }))
            }
            (Formula::PRODUCT_PLUS, &[rows, weights, before])
                if is_read(rows) && self.phases[weights] == Phase::Once =>
            {
                Some((Binary::Add, before, Term { rows, weights: Some(weights) }))
            }
            _ => None,
        }
    }

    /// Takes in the operation before, if both add a read to a running result, or take the larger.
    fn chained(&mut self, id: NodeId, formula: Formula, args: &[NodeId]) -> Option<Form> {
        let (op, before, term) = self.as_tap(id, formula, args)?;
        (self.is_private(before, id) && self.phases[before] == self.phases[id]).then_some(())?;
        let (earlier_op, first, mut terms) = match &self.forms[before] {
            Form::Taps { op, first, terms } => (*op, *first, terms.clone()),
            Form::Formula(formula, args) => {
                self.as_tap(before, *formula, args).map(|(op, first, term)| (op, first, vec![term]))?
            }
            _ => return None,
        };
        let is_alike = earlier_op == op && terms[0].weights.is_some() == term.weights.is_some();
        (is_alike && terms.len() < MOST_TERMS).then(|| {
            self.forms[before] = Form::Absorbed;
            terms.push(term);
            Form::Taps { op, first, terms }
        })
    }

    /// `x < 0 ? x * slope : x`.
    fn leaky(&mut self, id: NodeId, args: &[NodeId]) -> Option<Form> {
        let &[mask, scaled, x] = args else { return None };
        let ((Formula::Binary(Binary::Less), compared), (Formula::PRODUCT, factors)) =
            (self.formula(mask, id)?, self.formula(scaled, id)?)
        else {
            return None;
        };
        let slope = factors[1 - factors.iter().position(|&factor| factor == x)?];
        let is_zero =
            matches!(self.cell[compared[1]].op(), Some(Op::Constant(number, _)) if number.get() == 0.0);
        (compared[0] == x && is_zero).then(|| {
            (self.forms[mask], self.forms[scaled]) = (Form::Absorbed, Form::Absorbed);
            Form::Formula(Formula::Leaky, vec![x, slope])
        })
    }

    fn dot(&mut self, id: NodeId, op: Reduction, part: NodeId) -> Option<Form> {
        let (formula, args) = self.formula(part, id)?;
        let is_dot = (op, formula) == (Reduction::Sum, Formula::PRODUCT)
            && args.iter().all(|&arg| self.cell[arg].shape == self.cell[part].shape);
        is_dot.then(|| {
            self.forms[part] = Form::Absorbed;
            Form::Reduce(op, args)
        })
    }

    /// Whether one kernel can compute a sum, which absorbs these `parts` of the addition `id`.
    fn can_accumulate(&self, id: NodeId, parts: &[NodeId], sum: &Accumulation) -> bool {
        let is_once = |value: NodeId| self.phases[value] == Phase::Once;
        let dimensions =
            |&matmul: &NodeId| self.cell[self.cell[matmul].args()[1]].shape.as_matrix().expect("verified");
        let format = |matmul: NodeId| self.storage.format(&self.cell[self.cell[matmul].args()[1]]);
        // Sums of bytes take their addend last, so they would round differently if a part were computed ahead.
        let is_like_first = |matmul: NodeId| {
            format(matmul) == format(sum.matmuls[0])
                && (format(matmul) == Format::Floats || self.phases[matmul] == self.phases[sum.matmuls[0]])
        };
        let fits = |matmul: &NodeId| {
            let [blocks, k, n] = dimensions(matmul);
            k <= LONGEST_SUM
                && (blocks == 1 || n.is_multiple_of(self.storage.vectors.lanes))
                && blocks == dimensions(&sum.matmuls[0])[0]
                && is_like_first(*matmul)
                && self.thin(*matmul).is_none()
        };
        let can_start = |addend: NodeId| {
            self.cell[addend].shape.width() == self.cell[id].shape.width()
                && sum.matmuls.iter().all(|&matmul| self.phases[addend] <= self.phases[matmul])
        };
        self.is_all_f32(id)
            && parts.iter().all(|&part| self.is_private(part, id) && is_once(part) == is_once(id))
            && sum.matmuls.len() <= MOST_TERMS
            && sum.matmuls.iter().all(fits)
            && sum.matmuls.iter().map(|matmul| dimensions(matmul)[1]).sum::<usize>() <= LONGEST_ACCUMULATION
            && self.loops.folds.iter().all(|fold| fold.next != id)
            && sum.addend.is_none_or(can_start)
    }
}
