//! The language without its Rust types, for an importer that learns how deep its lists are only from a file.
//!
//! Here a [`Tensor`] may name lists of any depth. Each function returns the trace's mistake at once.

use std::collections::HashSet;
use std::iter;

use wavefold_ir::program::{Condition, Relation, View};
use wavefold_ir::{Affine, Extent, Op, Type};

use super::recorder::{Checked, Recorder, mistake, record, refuse};
use super::views::view;
use super::{BoolTensor, Dim, IntTensor, Io, List, Ragged, Tensor, io, tensor};
use crate::Array;
use crate::model::Source;

/// A result, or what stood in its way.
pub(crate) type Outcome<T> = Result<T, String>;

fn recorded<T>(operation: impl FnOnce(&mut Recorder) -> Checked<T>) -> Outcome<T> {
    record(operation).ok_or_else(mistake)
}

/// Fails if any operation so far has.
pub(crate) fn check() -> Outcome<()> {
    recorded(|_| Ok(()))
}

/// Makes the trace fail.
pub(crate) fn abandon() {
    record(|_| refuse::<()>("the import was abandoned", ""));
}

/// Names what is being traced. A call that fails says this rather than a line of Rust.
pub(crate) fn set_subject(subject: &str) {
    record(|recorder| Ok(recorder.subject.replace(subject.into())));
}

pub(crate) fn ty(value: Tensor) -> Outcome<Type> {
    recorded(|recorder| recorder.ty(value.0).cloned())
}

/// Whether two handles name one value.
pub(crate) fn are_same(a: Tensor, b: Tensor) -> bool {
    a.0 == b.0
}

/// An input whose first `levels` dimensions are lists.
pub(crate) fn input(io: &Io, name: &str, dims: &[Dim], levels: usize) -> Outcome<Tensor> {
    let handle = io.declare_levels(name, dims, levels, Source::Required);
    check().map(|()| Tensor(handle))
}

/// The same for a weight or a literal. If its name is taken, it is numbered from 2 on.
pub(crate) fn weight(
    name: &str,
    array: Array,
    levels: usize,
    source: fn(Array) -> Source,
) -> Outcome<Tensor> {
    recorded(|recorder| {
        let dims: Vec<_> = array.shape().iter().copied().map(Dim::Fixed).collect();
        let taken = HashSet::<&str>::from_iter(recorder.program.inputs.values().map(|input| &*input.name));
        let mut names = iter::once(name.to_owned()).chain((2..).map(|number| format!("{name} {number}")));
        let name = names.find(|name| !taken.contains(&**name)).expect("the numbers do not end");
        io::declare(recorder, &name, &dims, levels, source(array)).map(Tensor)
    })
}

pub(crate) fn apply(op: Op, args: &[Tensor]) -> Tensor {
    tensor::apply(op, args)
}

/// A scalar, which may also be infinite or NaN.
pub(crate) fn number(value: f64) -> Tensor {
    if (value as f32).is_finite() {
        return tensor::constant(Vec::new(), value);
    }
    let array = Array::from_fn([], |_| value as f32);
    weight(&value.to_string(), array, 0, Source::Literal).unwrap_or(Tensor(Default::default()))
}

fn viewed(how: View, args: &[Tensor]) -> Outcome<Tensor> {
    let args: Vec<_> = args.iter().map(|arg| arg.0).collect();
    recorded(|recorder| view(recorder, how, &args)).map(Tensor)
}

/// `result[i0][i1]… = list[index[0]][index[1]]…`. The caller sees to it that the indices stay in range.
pub(crate) fn reindex(list: Tensor, extents: Vec<Extent>, index: Vec<Affine>) -> Outcome<Tensor> {
    if extents.contains(&Extent::Fixed(0)) {
        return Err("a tensor that depends on the inputs cannot have a fixed dimension of 0".into());
    }
    if index == Affine::identity(extents.len()) && ty(list)?.lists.starts_with(&extents) {
        return Ok(list);
    }
    viewed(View::Reindex { extents, index }, &[list])
}

pub(crate) fn stack(items: &[Tensor]) -> Outcome<Tensor> {
    viewed(View::Stack, items)
}

pub(crate) fn join(front: Tensor, back: Tensor) -> Outcome<Tensor> {
    let joined = List(front).join(List(back)).0;
    check().map(|()| joined)
}

/// The scalars from 0 up to and including `extent`.
pub(crate) fn counts(extent: Extent) -> Outcome<Tensor> {
    let list = reindex(number(0.0), vec![extent], Vec::new())?;
    let counts = List(list).counts().0.to_float();
    check().map(|()| counts)
}

/// The element at a computed position.
pub(crate) fn look_up(list: Tensor, index: Tensor, complaint: &str) -> Tensor {
    List(list).look_up(IntTensor(index.0), complaint)
}

pub(crate) fn as_mask(tensor: Tensor) -> BoolTensor {
    BoolTensor(tensor.0)
}

pub(crate) fn as_list(list: Tensor) -> List<Tensor> {
    List(list)
}

pub(crate) fn of_list(list: List<Tensor>) -> Tensor {
    list.0
}

/// The start of a list, given a length that is known to lie within it.
pub(crate) fn ragged(list: Tensor, length: Tensor) -> Ragged<Tensor> {
    Ragged::new(List(list), IntTensor(length.0))
}

type CarryAndResults = (Vec<Tensor>, Vec<Tensor>);

/// A scan over the outermost level of all the lists.
pub(crate) fn scan(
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
pub(crate) fn map(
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
pub(crate) fn map_to_one(
    depth: usize,
    operands: &[Tensor],
    mut body: impl FnMut(&[Tensor]) -> Outcome<Tensor>,
) -> Outcome<Tensor> {
    Ok(map(depth, operands, &mut |items| Ok(vec![body(items)?]))?[0])
}

/// The extent that is `sum / divisor`, rounded down and at least 0.
pub(crate) fn quotient(sum: Affine, divisor: i64) -> Outcome<Extent> {
    recorded(|recorder| Ok(recorder.program.formulas.quotient(&mut recorder.program.sizes, sum, divisor)))
}

pub(crate) fn product(a: Extent, b: Extent) -> Outcome<Extent> {
    recorded(|recorder| Ok(recorder.program.formulas.product(&mut recorder.program.sizes, a, b)))
}

/// A function of run-time sizes as text.
pub(crate) fn show(sum: &Affine) -> Outcome<String> {
    recorded(|recorder| Ok(sum.show(&recorder.program.sizes)))
}

/// Refuses any call whose sizes do not stand in this relation.
pub(crate) fn require(left: Affine, relation: Relation, right: Affine) -> Outcome<()> {
    recorded(|recorder| {
        let subject = recorder.place();
        let conditions = &mut recorder.program.conditions;
        if !conditions.iter().any(|old| (&old.left, old.relation, &old.right) == (&left, relation, &right)) {
            conditions.push(Condition { left, relation, right, subject });
        }
        Ok(())
    })
}
