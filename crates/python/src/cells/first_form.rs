//! Descriptions of the kind "cells", which programs exported by the first release hold. All their numbers are `f32`.

use wavefold::Tensor;

use super::description::{Description, Layer, Operation, Returned};
use super::stack::Step;

/// A name, the positions of earlier operations, some sizes and a number.
type FirstOperation = (String, Vec<usize>, Vec<usize>, f32);
/// The operations, and which of them give the next carries and the step's results.
pub type FirstLayer = (Vec<FirstOperation>, Vec<usize>, Vec<usize>);

/// Its leaves get today's names. Other operations have their sizes where today's have a shape.
pub fn migrated(layers: Vec<FirstLayer>) -> Description {
    let operation = |(name, args, shape, number): FirstOperation| {
        let op = match &*name {
            "row" => "row_input".into(),
            "dropout" => "random".into(),
            _ => name,
        };
        Operation {
            op,
            args,
            shape,
            numbers: vec![f64::from(number).to_bits().cast_signed()],
            ..Default::default()
        }
    };
    let returned =
        |values: Vec<usize>| values.into_iter().map(|value| Returned { value, dtype: None }).collect();
    let layer = |(operations, carries, ys): FirstLayer| Layer {
        operations: operations.into_iter().map(operation).collect(),
        carries: returned(carries),
        ys: returned(ys),
        lines: Vec::new(),
    };
    Description { is_batch_first: false, is_reversed: false, layers: layers.into_iter().map(layer).collect() }
}

pub fn evaluate(layer: &Layer, step: &Step) -> Result<Vec<Option<Tensor>>, String> {
    let mut values = step.leaves(layer);
    for (at, operation) in layer.operations.iter().enumerate() {
        let value = values[at].or_else(|| apply(operation, &values, step, at));
        values[at] = Some(value.ok_or_else(|| operation.op.clone())?);
    }
    Ok(values)
}

/// Booleans are 0 or 1.
fn apply(operation: &Operation, values: &[Option<Tensor>], step: &Step, at: usize) -> Option<Tensor> {
    let args: Vec<_> = operation.args.iter().map(|&at| values[at]).collect::<Option<_>>()?;
    let (sizes, number) = (&operation.shape, operation.float()? as f32);
    Some(match (&*operation.op, &args[..], &sizes[..]) {
        ("constant", [], _) => Tensor::full(sizes.clone(), number),
        ("random", [x], _) => x.dropout(number, step.seed?.at(step.row?).at(step.position?).at(at as i64)),
        ("neg", &[x], []) => -x,
        ("abs", [x], []) => x.abs(),
        ("sigmoid", [x], []) => x.sigmoid(),
        ("tanh", [x], []) => x.tanh(),
        ("exp", [x], []) => x.exp(),
        ("expm1", [x], []) => x.expm1(),
        ("log", [x], []) => x.log(),
        ("log1p", [x], []) => x.log1p(),
        ("sqrt", [x], []) => x.sqrt(),
        ("rsqrt", [x], []) => x.rsqrt(),
        ("erf", [x], []) => x.erf(),
        ("floor", [x], []) => x.floor(),
        ("detach", [x], []) => x.detach(),
        ("sum", [x], []) => x.row_sum(),
        ("mean", [x], []) => x.row_mean(),
        ("amax", [x], []) => x.row_max(),
        ("softmax", [x], []) => x.softmax(),
        ("log_softmax", [x], []) => x.log_softmax(),
        ("layer_norm", [x], []) => x.layer_norm(number),
        ("rms_norm", [x], []) => x.rms_norm(number),
        ("add", &[a, b], []) => a + b,
        ("sub", &[a, b], []) => a - b,
        ("mul", &[a, b], []) => a * b,
        ("div", &[a, b], []) => a / b,
        ("pow", &[a, b], []) => a.pow(b),
        ("max", &[a, b], []) => a.max(b),
        ("min", &[a, b], []) => a.min(b),
        ("less", &[a, b], []) => a.less(b).to_float(),
        ("equal", &[a, b], []) => a.equals(b).to_float(),
        ("where", &[mask, yes, no], []) => mask.equals(0.0).select(no, yes),
        ("matmul", &[x, matrix], []) => x.matmul(matrix),
        ("concat", _, []) => Tensor::concat(args.clone()),
        ("slice", [x], &[start, end]) => x.slice(start..end),
        ("narrow", [x], &[dimension, start, end]) => x.narrow(dimension, start..end),
        ("transpose", [x], &[a, b]) => x.transpose(a, b),
        ("reshape", [x], _) => x.reshape(sizes.clone()),
        ("broadcast", [x], _) => x.broadcast_to(sizes.clone()),
        _ => return None,
    })
}
