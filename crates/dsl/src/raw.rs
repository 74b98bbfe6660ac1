//! The language without its Rust types, for an importer that learns how deep its lists are only from a file.
//!
//! Here a [`Tensor`] may name lists of any depth, and numbers of any dtype. Each function returns the trace's mistake at once.

use std::collections::HashMap;

use wavefold_ir::program::{Condition, Place, Relation, View};
use wavefold_ir::{Affine, DType, Extent, Type};
pub use wavefold_ir::{Layout, Op, Reduction};

use crate::discrete::{BoolTensor, IntTensor};
pub use crate::einsum::{Label, parse_term, result_labels};
pub use crate::gradient::custom_gradient;
pub use crate::linalg::{Unchecked, cholesky, inverse, solve, solve_triangular};
use crate::list::List;
use crate::ragged::Ragged;
pub use crate::ragged::step_if;
use crate::recorder::{Checked, Recorder, mistake, record, refuse};
use crate::recording::{Numbers, Source};
use crate::tensor::{self, Tensor};
use crate::trace::{self, Dim, Trace};
use crate::value::{Dense, handles};
use crate::views::view;

/// A result, or what stood in its way.
pub type Outcome<T> = Result<T, String>;

fn recorded<T>(operation: impl FnOnce(&mut Recorder) -> Checked<T>) -> Outcome<T> {
    record(operation).ok_or_else(mistake)
}

/// Fails if any operation so far has.
pub fn check() -> Outcome<()> {
    recorded(|_| Ok(()))
}

/// Makes the trace fail.
pub fn abandon() {
    record(|_| refuse::<()>("the import was abandoned", ""));
}

/// Names what is being traced. A call that fails says this rather than a line of Rust.
pub fn set_subject(subject: &str) {
    record(|recorder| Ok(recorder.subject.replace(Place::Named(subject.into()))));
}

/// The type of a value.
pub fn ty(value: Tensor) -> Outcome<Type> {
    recorded(|recorder| recorder.ty(value.0).cloned())
}

/// Whether two handles name one value.
pub fn are_same(a: Tensor, b: Tensor) -> bool {
    a.0 == b.0
}

/// An input whose first `levels` dimensions are lists.
pub fn input(trace: &Trace, name: &str, dims: &[Dim], levels: usize, dtype: DType) -> Outcome<Tensor> {
    let handle = trace.declare_levels(name, dims, levels, dtype, Source::Required);
    check().map(|()| Tensor(handle))
}

/// The same for a weight or a literal. If its name is taken, it is numbered from 2 on.
pub fn weight(
    name: &str,
    numbers: Numbers,
    levels: usize,
    source: fn(Numbers) -> Source<Numbers>,
) -> Outcome<Tensor> {
    recorded(|recorder| {
        let dims: Vec<_> = numbers.shape.iter().copied().map(Dim::Fixed).collect();
        let name = free_name(&mut recorder.input_names, name);
        trace::declare(recorder, &name, &dims, levels, numbers.dtype, source(numbers)).map(Tensor)
    })
}

fn free_name(taken: &mut HashMap<String, usize>, name: &str) -> String {
    let mut candidate = name.to_owned();
    while taken.contains_key(&candidate) {
        let number = taken.get_mut(name).expect("it was the first candidate");
        candidate = format!("{name} {number}");
        *number += 1;
    }
    candidate
}

/// One operation on tensors.
pub fn apply(op: Op, args: &[Tensor]) -> Tensor {
    match (op, args) {
        (Op::Rearrange(layout), [x]) => x.laid_out(layout),
        (op, _) => tensor::apply(op, args),
    }
}

/// Each element rounded to a dtype of any kind.
pub fn cast(tensor: Tensor, dtype: DType) -> Tensor {
    tensor.converted(dtype)
}

/// Integers under their own Rust type.
pub fn as_integers(tensor: Tensor) -> IntTensor {
    IntTensor(tensor.0)
}

/// A tensor or list without its Rust type.
pub fn untyped(value: impl Dense) -> Tensor {
    Tensor(handles(&value)[0])
}

/// A scalar, which may also be infinite or NaN.
pub fn number(value: f64) -> Tensor {
    tensor::constant(Vec::new(), value)
}

fn viewed(how: View, args: &[Tensor]) -> Outcome<Tensor> {
    let args: Vec<_> = args.iter().map(|arg| arg.0).collect();
    recorded(|recorder| view(recorder, how, &args)).map(Tensor)
}

/// `result[i0][i1]… = list[index[0]][index[1]]…`. The caller sees to it that the indices stay in range.
pub fn reindex(list: Tensor, extents: Vec<Extent>, index: Vec<Affine>) -> Outcome<Tensor> {
    if extents.contains(&Extent::Fixed(0)) {
        return Err("a tensor that depends on the inputs cannot have a fixed dimension of 0".into());
    }
    if index == Affine::identity(extents.len()) && ty(list)?.lists.starts_with(&extents) {
        return Ok(list);
    }
    viewed(View::Reindex { extents, index }, &[list])
}

/// The list of these values.
pub fn stack(items: &[Tensor]) -> Outcome<Tensor> {
    viewed(View::Stack, items)
}

/// One list followed by another.
pub fn join(front: Tensor, back: Tensor) -> Outcome<Tensor> {
    let joined = List(front).join(List(back)).0;
    check().map(|()| joined)
}

/// The scalars from 0 up to and including `extent`.
pub fn counts(extent: Extent) -> Outcome<Tensor> {
    let list = reindex(number(0.0), vec![extent], Vec::new())?;
    let counts = Tensor(List(list).counts().0.0);
    check().map(|()| counts)
}

/// The element at a computed position.
pub fn look_up(list: Tensor, index: Tensor, complaint: &str) -> Tensor {
    List(list).look_up(IntTensor(index.0), complaint)
}

/// A tensor of 0s and 1s as booleans.
pub fn as_mask(tensor: Tensor) -> BoolTensor {
    BoolTensor(tensor.0)
}

/// Lists of any depth as a list of their elements.
pub fn as_list(list: Tensor) -> List<Tensor> {
    List(list)
}

/// The same for two levels.
pub fn as_lists(lists: Tensor) -> List<List<Tensor>> {
    List(List(lists))
}

/// Undoes [`as_list`].
pub fn of_list(list: List<Tensor>) -> Tensor {
    list.0
}

/// The start of a list, given a length that is known to lie within it.
pub fn ragged(list: Tensor, length: Tensor) -> Ragged<Tensor> {
    Ragged::new(List(list), IntTensor(length.0))
}

type CarryAndResults = (Vec<Tensor>, Vec<Tensor>);

/// A scan over the outermost level of all the lists.
pub fn scan(
    lists: &[Tensor],
    initial: Vec<Tensor>,
    step: impl FnOnce(Vec<Tensor>, Vec<Tensor>) -> Outcome<CarryAndResults>,
) -> Outcome<CarryAndResults> {
    let mut outcome = Ok(());
    let (last, results) = List::zip_all(lists.iter().copied().map(List)).scan(initial, |carry, items| {
        step(carry.clone(), items).unwrap_or_else(|problem| {
            outcome = Err(problem);
            (carry, Vec::new())
        })
    });
    outcome.and_then(|()| check()).map(|()| (last, results.0))
}

/// A map over `depth` levels, which each operand has unless it is no list at all.
pub fn map(
    depth: usize,
    operands: &[Tensor],
    body: &mut dyn FnMut(&[Tensor]) -> Outcome<Vec<Tensor>>,
) -> Outcome<Vec<Tensor>> {
    if depth == 0 {
        return body(operands).and_then(|results| check().map(|()| results));
    }
    let (mut places, mut lists, mut inner) = (Vec::new(), Vec::new(), operands.to_vec());
    for (place, &operand) in operands.iter().enumerate() {
        if !ty(operand)?.lists.is_empty() {
            places.push(place);
            lists.push(operand);
        }
    }
    let step = |carry, items| {
        places.into_iter().zip(items).for_each(|(place, item)| inner[place] = item);
        Ok((carry, map(depth - 1, &inner, body)?))
    };
    Ok(scan(&lists, Vec::new(), step)?.1)
}

/// The same with one result.
pub fn map_to_one(
    depth: usize,
    operands: &[Tensor],
    mut body: impl FnMut(&[Tensor]) -> Outcome<Tensor>,
) -> Outcome<Tensor> {
    Ok(map(depth, operands, &mut |items| Ok(vec![body(items)?]))?[0])
}

/// The extent that is `sum / divisor`, rounded down and at least 0.
pub fn quotient(sum: Affine, divisor: i64) -> Outcome<Extent> {
    recorded(|recorder| Ok(recorder.program.formulas.quotient(&mut recorder.program.sizes, sum, divisor)))
}

/// The extent that is the product of two.
pub fn product(a: Extent, b: Extent) -> Outcome<Extent> {
    recorded(|recorder| Ok(recorder.program.formulas.product(&mut recorder.program.sizes, a, b)))
}

/// A function of run-time sizes as text.
pub fn show(sum: &Affine) -> Outcome<String> {
    recorded(|recorder| Ok(sum.show(&recorder.program.sizes)))
}

/// Refuses any call whose sizes do not stand in this relation.
pub fn require(left: Affine, relation: Relation, right: Affine) -> Outcome<()> {
    recorded(|recorder| {
        let subject = recorder.place().to_string();
        let conditions = &mut recorder.program.conditions;
        if !conditions.iter().any(|old| (&old.left, old.relation, &old.right) == (&left, relation, &right)) {
            conditions.push(Condition { left, relation, right, subject });
        }
        Ok(())
    })
}
