//! Records one operation on the program's values, below the handles that users hold.

use wavefold_ir::program::{Statement, ValueId};
use wavefold_ir::{DType, Layout, Number, Op, Shape, Type};

use crate::recorder::{Checked, Recorder, refuse};

pub(crate) fn operate(recorder: &mut Recorder, op: Op, mut args: Vec<ValueId>) -> Checked<ValueId> {
    match op {
        Op::Binary(_) | Op::MatMul | Op::Concat => promote(recorder, &mut args)?,
        Op::Select => promote(recorder, args.get_mut(1..).unwrap_or_default())?,
        _ => {}
    }
    let types = Vec::from_iter(args.iter().map(|&arg| recorder.program.ty(arg)));
    let broken = |rule| format!("{rule}, but got {}", recorder.show(&args));
    let shape = op
        .result_shape(&Vec::from_iter(types.iter().map(|ty| &ty.shape)))
        .or_else(|rule| refuse(broken(rule), remedy(&op)))?;
    let dtype = op
        .result_dtype(&Vec::from_iter(types.iter().map(|ty| ty.dtype)))
        .or_else(|rule| refuse(rule, "`cast` to a dtype that it takes"))?;
    let result = recorder.define(Type::tensor(shape, dtype))?;
    if op == Op::Select {
        // A state that is held or reset keeps its name in generated code.
        let name = args[1..].iter().find_map(|&side| recorder.program.values[side].label.name.clone());
        recorder.program.values[result].label.name = name;
    }
    if matches!(op, Op::Constant(..) | Op::Rearrange(_)) {
        recorder.made_by.insert(result, (op.clone(), args.clone()));
    }
    recorder.push(Statement::Tensor { result, op, args })?;
    Ok(result)
}

/// Brings numbers that meet to one dtype. A scalar constant takes that of the others if it can, as in PyTorch.
fn promote(recorder: &mut Recorder, args: &mut [ValueId]) -> Checked<()> {
    let scalar = |recorder: &Recorder, arg: &ValueId| match recorder.made_by.get(arg) {
        Some((Op::Constant(number, shape), _)) if shape.0.is_empty() => Some(*number),
        _ => None,
    };
    let tensors = args.iter().filter(|arg| scalar(recorder, arg).is_none());
    let firm = tensors.map(|&arg| recorder.program.ty(arg).dtype).reduce(DType::promoted);
    let dtypes = args.iter().map(|arg| match (scalar(recorder, arg), firm) {
        (Some(number), Some(firm)) if adapts_to(number, firm) => firm,
        _ => recorder.program.ty(*arg).dtype,
    });
    let Some(common) = dtypes.reduce(DType::promoted) else { return Ok(()) };
    for arg in args {
        let dtype = recorder.program.ty(*arg).dtype;
        *arg = match scalar(recorder, arg) {
            Some(number) if dtype != common => {
                operate(recorder, Op::Constant(in_dtype(number, common), Shape::default()), Vec::new())?
            }
            _ if dtype.computed_as() == common.computed_as() => *arg,
            _ => operate(recorder, Op::Cast(common), vec![*arg])?,
        };
    }
    Ok(())
}

/// A constant in another dtype. A float loses no digits.
pub(crate) fn in_dtype(number: Number, dtype: DType) -> Number {
    match number.dtype.is_integer() && dtype.is_integer() {
        true => Number::integer(number.scalar.integer(), dtype),
        false => Number::of(number.get(), dtype),
    }
}

fn adapts_to(number: Number, dtype: DType) -> bool {
    let held = number.scalar.integer();
    let fits = || dtype.value_of(dtype.wrap(held)) == number.dtype.value_of(held);
    dtype.is_float() || dtype.is_integer() && number.dtype.is_integer() && fits()
}

/// Some elements of a tensor, by the cheapest operation. One rearrangement of another becomes one of its source.
pub(crate) fn rearrange(recorder: &mut Recorder, value: ValueId, layout: Layout) -> Checked<ValueId> {
    let shape = recorder.program.ty(value).shape.clone();
    let (dense, wanted) = (Layout::dense(&shape), layout.shape());
    if wanted == shape && layout.takes_same(&dense) {
        return Ok(value);
    }
    let (start, width) = (layout.start, wanted.width());
    if let Some(last) = shape.0.len().checked_sub(1).filter(|_| wanted == shape.with_width(width))
        && start + width <= shape.width()
        && layout.takes_same(&dense.narrowed(last, start..start + width))
    {
        return operate(recorder, Op::Slice { start, width }, vec![value]);
    }
    let operation = Op::Rearrange(layout.clone());
    match recorder.made_by.get(&value) {
        Some((Op::Rearrange(inner), source))
            if operation.result_shape(&[&shape]).is_ok()
                && wanted.elements() > 0
                && let Some(both) = layout.after(inner) =>
        {
            rearrange(recorder, source[0], both)
        }
        _ => operate(recorder, operation, vec![value]),
    }
}

fn remedy(op: &Op) -> &'static str {
    match op {
        Op::MatMul => {
            "a matrix is [inputs, outputs]; transpose one that is stored the other way, as PyTorch's are"
        }
        Op::Slice { .. } => "give a range that is not empty and ends at or before the width",
        Op::Concat => "`reshape` or `broadcast_to` them so that only their widths differ",
        Op::Reduce(_) => "give the tensor at least one dimension",
        _ => "bring both sides to one width with `slice`, `split` or `matmul`",
    }
}

/// The layout that repeats a tensor to a shape, if it broadcasts to that.
pub(crate) fn repeating(old: &Shape, new: &Shape) -> Option<Layout> {
    let missing = std::iter::repeat_n((1, 0), new.0.len().checked_sub(old.0.len())?);
    let dimensions =
        missing.chain(Layout::dense(old).dimensions).zip(&new.0).map(|((length, stride), &wanted)| {
            if length == wanted { Some((length, stride)) } else { (length == 1).then_some((wanted, 0)) }
        });
    Some(Layout { start: 0, dimensions: dimensions.collect::<Option<_>>()? })
}

/// Spells out the repeats that an elementwise operation cannot do itself: those along a leading dimension of 1.
pub(crate) fn broadcast_leading(recorder: &mut Recorder, args: &mut [ValueId]) -> Checked<()> {
    let shapes: Vec<_> = args.iter().map(|&arg| recorder.program.ty(arg).shape.clone()).collect();
    let longest = |back: usize| shapes.iter().filter_map(|shape| shape.leading().iter().nth_back(back)).max();
    for (arg, shape) in args.iter_mut().zip(&shapes) {
        let leading = (0..shape.leading().len()).rev().filter_map(longest).copied();
        let wanted = Shape(leading.chain(shape.0.last().copied()).collect());
        if let Some(layout) = repeating(shape, &wanted).filter(|_| wanted != *shape) {
            *arg = rearrange(recorder, *arg, layout)?;
        }
    }
    Ok(())
}
