//! Finds the operations that one kernel can do together. That changes how they round, so it must not depend on how
//! the work is cut up.

use wavefold_ir::nests::{Accumulation, Accumulations, Cell, NodeId};
use wavefold_ir::{Arena, Binary, DType, Op, Reduction, Unary};

use super::code::LONGEST_SUM;
use super::phases::Phase;
use crate::compiler::dependences::Loops;
use crate::kernels::{Formula, Gate, MOST_TERMS, Vectors};

/// How a value is computed.
#[derive(Clone)]
pub(super) enum Form {
    /// By itself, and not on vectors of f32.
    Plain,
    /// As a part of its only user.
    Absorbed,
    /// Matmuls, those of the earliest phase first, added to a value that is no later than any of them.
    MatMuls(Vec<NodeId>, Option<NodeId>),
    Formula(Formula, Vec<NodeId>),
}

struct Fuser<'a> {
    loops: &'a Loops<'a>,
    cell: &'a Cell,
    phases: &'a Arena<NodeId, Phase>,
    uses: Arena<NodeId, usize>,
    forms: Arena<NodeId, Form>,
}

pub(super) fn fuse(loops: &Loops, phases: &Arena<NodeId, Phase>, vectors: Vectors) -> Arena<NodeId, Form> {
    let cell = &loops.nest.cell;
    let mut fuser = Fuser { loops, cell, phases, uses: loops.nest.use_counts(), forms: Arena::default() };
    let sums = Accumulations::new(loops.nest, |id, parts, sum| fuser.can_accumulate(id, parts, sum));
    for id in cell.ids() {
        let form = match fuser.form(id, &sums) {
            Form::Formula(formula, _) if (vectors.row_kernel)(formula).is_none() => Form::Plain,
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
        if sums.computed_at(id) != id {
            return Form::Absorbed;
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
            Some(&Op::Reduce(op)) => self.dot(id, op, args[0]).unwrap_or_else(|| alone(Formula::Reduce(op))),
            Some(&Op::Binary(op)) => alone(Formula::Binary(op)),
            Some(&Op::Unary(op)) => alone(Formula::Unary(op)),
            Some(Op::Select) => alone(Formula::Select),
            _ => Form::Plain,
        }
    }

    fn is_all_f32(&self, id: NodeId) -> bool {
        self.cell[id].args().iter().chain([&id]).all(|&value| self.cell[value].dtype == DType::F32)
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

    fn dot(&mut self, id: NodeId, op: Reduction, part: NodeId) -> Option<Form> {
        let (formula, args) = self.formula(part, id)?;
        let is_dot = (op, formula) == (Reduction::Sum, Formula::Gated { gate: Gate::Plain, adds: false })
            && args.iter().all(|&arg| self.cell[arg].shape == self.cell[part].shape);
        is_dot.then(|| {
            self.forms[part] = Form::Absorbed;
            Form::Formula(Formula::Dot, args)
        })
    }

    /// Whether one kernel can compute a sum, which absorbs these `parts` of the addition `id`.
    fn can_accumulate(&self, id: NodeId, parts: &[NodeId], sum: &Accumulation) -> bool {
        let is_once = |value: NodeId| self.phases[value] == Phase::Once;
        let is_short = |&matmul: &NodeId| {
            matches!(self.cell[self.cell[matmul].args()[1]].shape.as_matrix(), Some([1, ..=LONGEST_SUM, _]))
        };
        let can_start = |addend: NodeId| {
            self.cell[addend].shape.width() == self.cell[id].shape.width()
                && sum.matmuls.iter().all(|&matmul| self.phases[addend] <= self.phases[matmul])
        };
        self.is_all_f32(id)
            && parts.iter().all(|&part| self.is_private(part, id) && is_once(part) == is_once(id))
            && sum.matmuls.len() <= MOST_TERMS
            && sum.matmuls.iter().all(is_short)
            && sum.addend.is_none_or(can_start)
    }
}
