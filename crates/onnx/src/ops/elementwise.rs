//! Applies a formula to each element of operands that broadcast: at once if they are known, and otherwise in a loop.

use wavefold_dsl::element_count;
use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::DType;

use crate::context::Context;
use crate::data::{Data, Frame};
use crate::known::{Known, Numbers, UNNAMED};
use crate::limits::{MOST_OPERANDS, SIZE_COST};
use crate::size::Size;
use crate::term::Term;
use crate::value::{Value, check_shape};

impl Context<'_> {
    /// The formula's results become numbers of `dtype`.
    pub fn elementwise(
        &self,
        operands: &[&Value],
        dtype: DType,
        formula: impl Fn(&[Term]) -> Term,
    ) -> Outcome<Value> {
        let formula = |terms: &[Term]| formula(terms).computed_as(dtype);
        let shape = self.broadcast(&Vec::from_iter(operands.iter().map(|operand| operand.shape())))?;
        check_shape(&shape)?;
        let folded = self.folded(operands, &shape, dtype.words(), |positions| {
            Some(formula(&terms_at(operands, positions)?).number()?.scalar)
        })?;
        if let Some(scalars) = folded {
            return Ok(result_of(operands, &shape, dtype, Numbers::of_scalars(dtype, scalars)));
        }
        if shape.iter().any(|size| size.is(0)) {
            return Ok(Value::filled(&shape, dtype, 0.0));
        }
        let operands: Vec<_> =
            operands.iter().map(|&operand| operand.clone().with_rank(shape.len())).collect();
        let operands: Vec<_> = operands.iter().collect();
        let frame = Frame::spanning(&shape, &self.common_row(&operands, &shape), &operands)?;
        let terms: Vec<_> =
            operands.iter().map(|operand| self.operand(operand, &frame)).collect::<Outcome<_>>()?;
        if frame == Frame::repeating(&shape) {
            return Ok(Data::new(formula(&terms), frame, dtype).into());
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
        Ok(Data::new(result, frame, dtype).into())
    }

    /// The same for a formula that `on_sizes` can also apply to functions of the run-time sizes, so that its results
    /// can still be shapes. Where that gives None, the model computes them.
    pub fn symbolic(
        &self,
        operands: &[&Value],
        dtype: DType,
        formula: impl Fn(&[Term]) -> Term,
        on_sizes: impl Fn(&[Size]) -> Option<Size>,
    ) -> Outcome<Value> {
        let shape = self.broadcast(&Vec::from_iter(operands.iter().map(|operand| operand.shape())))?;
        // Each element may need a formula of its own.
        let is_small = Size::product(&shape).is_ok_and(|count| count.is_at_most(MOST_OPERANDS as i64));
        if is_small && operands.iter().any(|operand| operand.as_known().is_some_and(Known::needs_sizes)) {
            let element = |positions: &[usize]| match terms_at(operands, positions) {
                Some(terms) => Size::of_number(formula(&terms).computed_as(dtype).number()?),
                None => {
                    let sizes = operands.iter().zip(positions).map(|(operand, &at)| operand.size_at(at));
                    on_sizes(&sizes.collect::<Option<Vec<_>>>()?).filter(|size| size.lies_in(dtype))
                }
            };
            if let Some(sizes) = self.folded(operands, &shape, SIZE_COST, element)? {
                return Ok(result_of(operands, &shape, dtype, Numbers::of_sizes(dtype, sizes)));
            }
        }
        self.elementwise(operands, dtype, formula)
    }

    /// A formula of one operand, whose dtype it keeps.
    pub fn mapped(&self, value: &Value, formula: impl Fn(Term) -> Term) -> Outcome<Value> {
        self.elementwise(&[value], value.dtype(), |x| formula(x[0]))
    }

    /// The same for two, with the dtype of the first.
    pub fn zipped(&self, a: &Value, b: &Value, formula: impl Fn(Term, Term) -> Term) -> Outcome<Value> {
        self.elementwise(&[a, b], a.dtype(), |x| formula(x[0], x[1]))
    }

    /// Each element rounded to a dtype.
    pub fn cast(&self, value: &Value, dtype: DType) -> Outcome<Value> {
        if let Some(floats) = (dtype == DType::F32).then(|| self.twin(value)).flatten() {
            return Ok(floats);
        }
        match value.clone() {
            value if value.dtype() == dtype => Ok(value),
            // Halves and booleans are held as such floats already.
            Value::Known(known) if known.dtype.computed_as() == dtype => Ok(Known { dtype, ..known }.into()),
            Value::Data(data) if data.dtype.computed_as() == dtype => Ok(Data { dtype, ..data }.into()),
            value => self.symbolic(&[&value], dtype, |x| x[0].cast(dtype), |sizes| Some(sizes[0].clone())),
        }
    }

    /// Every result now, if `element` knows each from its position in every operand. Each takes `cost` words.
    fn folded<T>(
        &self,
        operands: &[&Value],
        shape: &[Size],
        cost: usize,
        element: impl Fn(&[usize]) -> Option<T>,
    ) -> Outcome<Option<Vec<T>>> {
        let is_known = |operand: &&Value| {
            operand.as_known().is_some() || operand.rank() == 0 && operand.uniform().is_some()
        };
        let lengths: Option<Vec<_>> = shape.iter().map(Size::length).collect();
        let Some(shape) = lengths.filter(|_| operands.iter().all(is_known)) else { return Ok(None) };
        self.spend(element_count(&shape).saturating_mul(cost.max(operands.len())))?;
        let layouts: Vec<_> =
            operands.iter().map(|it| it.as_known().map(|it| it.broadcast_layout(&shape))).collect();
        let results = (0..element_count(&shape)).map(|index| {
            let positions = layouts.iter().map(|layout| layout.as_ref().map_or(0, |it| it.position(index)));
            element(&Vec::from_iter(positions))
        });
        Ok(results.collect())
    }
}

/// One element of each operand, if all are numbers.
fn terms_at(operands: &[&Value], positions: &[usize]) -> Option<Vec<Term>> {
    operands.iter().zip(positions).map(|(operand, &at)| operand.number_at(at).map(Term::from)).collect()
}

/// What was folded, under the name of its largest named operand.
fn result_of(operands: &[&Value], shape: &[Size], dtype: DType, numbers: Numbers) -> Value {
    let largest = operands
        .iter()
        .filter_map(|operand| operand.as_known())
        .max_by_key(|known| (known.is_named(), known.count()));
    let shape = shape.iter().filter_map(Size::length).collect();
    Known::new(shape, dtype, numbers).named(largest.map_or(UNNAMED, |it| &it.name)).into()
}
