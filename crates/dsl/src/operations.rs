//! Records one operation on the program's values, below the handles that users hold.

use wavefold_ir::program::{Statement, ValueId};
use wavefold_ir::{Layout, Op, Shape, Type};

use crate::recorder::{Checked, Recorder, refuse};

pub(crate) fn operate(recorder: &mut Recorder, op: Op, args: Vec<ValueId>) -> Checked<ValueId> {
    let shapes: Vec<_> = args.iter().map(|&arg| &recorder.program.ty(arg).shape).collect();
    let shape = op
        .result_shape(&shapes)
        .or_else(|rule| refuse(format!("{rule}, but got {}", recorder.show(&args)), remedy(&op)))?;
    let result = recorder.define(Type::tensor(shape))?;
    if op == Op::Select {
        // A state that is held or reset keeps its name in generated code.
        let name = args[1..].iter().find_map(|&side| recorder.program.values[side].label.name.clone());
        recorder.program.values[result].label.name = name;
    }
    recorder.push(Statement::Tensor { result, op, args })?;
    Ok(result)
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
            *arg = operate(recorder, Op::Rearrange(layout), vec![*arg])?;
        }
    }
    Ok(())
}
