//! Applies a formula to each element of operands that broadcast: at once if they are known, and otherwise in a loop.

use wavefold_dsl::element_count;
use wavefold_dsl::raw::{self, Outcome};

use crate::context::Context;
use crate::data::{Data, Frame};
use crate::kind::Kind;
use crate::known::{Known, Numbers, UNNAMED};
use crate::limits::INTEGER_COST;
use crate::size::Size;
use crate::term::Term;
use crate::value::{Value, check_shape};

impl Context<'_> {
    pub fn elementwise(
        &self,
        operands: &[&Value],
        kind: Kind,
        formula: impl Fn(&[Term]) -> Term,
    ) -> Outcome<Value> {
        let shape = self.broadcast(&Vec::from_iter(operands.iter().map(|operand| operand.shape())))?;
        check_shape(&shape)?;
        let number = |value: &Value, position| {
            value.as_known().map_or(value.uniform(), |known| known.number(position))
        };
        let folded = if kind == Kind::Float {
            self.folded(operands, &shape, kind, number, |x| Some(formula(&terms(x)).number()? as f32))?
        } else {
            self.folded(operands, &shape, kind, number, |x| {
                Some(Size::from(formula(&terms(x)).number()? as i64))
            })?
        };
        if let Some(known) = folded {
            return Ok(known.into());
        }
        if shape.iter().any(|size| size.is(0)) {
            return Ok(Value::filled(&shape, kind, 0.0));
        }
        let operands: Vec<_> =
            operands.iter().map(|&operand| operand.clone().with_rank(shape.len())).collect();
        let operands: Vec<_> = operands.iter().collect();
        let frame = Frame::spanning(&shape, &self.common_row(&operands, &shape), &operands)?;
        let terms: Vec<_> =
            operands.iter().map(|operand| self.operand(operand, &frame)).collect::<Outcome<_>>()?;
        if frame == Frame::repeating(&shape) {
            return Ok(Data::new(formula(&terms), frame, kind).into());
        }
        let tensors: Vec<_> =
            terms.iter().filter(|term| term.number().is_none()).map(|term| term.tensor()).collect();
        let result = raw::map_to_one(frame.lists.len(), &tensors, |rows| {
            let mut rows = rows.iter().copied().map(Term::from);
            let terms: Vec<_> = terms
                .iter()
                .filter_map(|&term| term.number().map(Term::from).or_else(|| rows.next()))
                .collect();
            // A formula may leave out the only operand that fills the row.
            let result = formula(&terms).tensor();
            Ok(if result.width() < frame.width() { result.broadcast_to([frame.width()]) } else { result })
        })?;
        Ok(Data::new(result, frame, kind).into())
    }

    /// The same for one operand, whose kind it keeps.
    pub fn mapped(&self, value: &Value, formula: impl Fn(Term) -> Term) -> Outcome<Value> {
        self.elementwise(&[value], value.kind(), |x| formula(x[0]))
    }

    /// The same for two, with the kind of the first.
    pub fn zipped(&self, a: &Value, b: &Value, formula: impl Fn(Term, Term) -> Term) -> Outcome<Value> {
        self.elementwise(&[a, b], a.kind(), |x| formula(x[0], x[1]))
    }

    /// The result now, if `read` knows every element of the operands and `formula` every result.
    pub fn folded<X, Y>(
        &self,
        operands: &[&Value],
        shape: &[Size],
        kind: Kind,
        read: impl Fn(&Value, usize) -> Option<X>,
        formula: impl Fn(&[X]) -> Option<Y>,
    ) -> Outcome<Option<Known>>
    where
        Numbers: FromIterator<Y>,
    {
        let is_known = |operand: &&Value| {
            operand.as_known().is_some() || operand.rank() == 0 && operand.uniform().is_some()
        };
        let lengths: Option<Vec<_>> = shape.iter().map(Size::length).collect();
        let Some(shape) = lengths.filter(|_| operands.iter().all(is_known)) else { return Ok(None) };
        let cost = operands.len().max(if kind == Kind::Float { 1 } else { INTEGER_COST });
        self.spend(element_count(&shape).saturating_mul(cost))?;
        let layouts: Vec<_> =
            operands.iter().map(|it| it.as_known().map(|it| it.broadcast_layout(&shape))).collect();
        let element = |index: usize| {
            let own = operands.iter().zip(&layouts);
            let own = own
                .map(|(operand, layout)| read(operand, layout.as_ref().map_or(0, |it| it.position(index))));
            formula(&own.collect::<Option<Vec<_>>>()?)
        };
        let numbers: Option<Numbers> = (0..element_count(&shape)).map(element).collect();
        let largest = operands
            .iter()
            .filter_map(|operand| operand.as_known())
            .max_by_key(|known| (known.is_named(), known.count()));
        Ok(numbers
            .map(|numbers| Known::new(shape, kind, numbers).named(largest.map_or(UNNAMED, |it| &it.name))))
    }
}

fn terms(numbers: &[f64]) -> Vec<Term> {
    numbers.iter().copied().map(Term::from).collect()
}
