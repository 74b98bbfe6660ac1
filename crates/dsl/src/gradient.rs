//! Tensors with a gradient that the user has written.

use std::collections::HashMap;

use wavefold_ir::Op;
use wavefold_ir::program::{GradientRule, Statement, ValueId};

use crate::composite::{at_callers_line, broadcast_shapes, demand};
use crate::operations::operate;
use crate::recorder::{Checked, Recorder, complain, record, refuse};
use crate::tensor::Tensor;
use crate::value::{Value, copy, handles};

impl Tensor {
    /// The result of `forward`, with a gradient of your own. `backward` gets the inputs, that result and its gradient,
    /// and returns the gradient of each input. Both may use any earlier tensor, but only the inputs get a gradient.
    #[track_caller]
    pub fn with_gradient<V: Value>(
        inputs: V,
        forward: impl FnOnce(V) -> Self,
        backward: impl FnOnce(V, Self, Self) -> V,
    ) -> Self {
        let tensors = |value: &V| Vec::from_iter(handles(value).into_iter().map(Self));
        let result = forward(copy(&inputs));
        custom_gradient(result, &tensors(&inputs), |d| tensors(&backward(inputs, result, d)))
    }
}

/// `value`, whose gradient goes only to `inputs`. `backward` turns it into one for each of them, and may use any earlier
/// tensor. What it returns for an input that holds no floats is ignored.
#[track_caller]
pub fn custom_gradient(
    value: Tensor,
    inputs: &[Tensor],
    backward: impl FnOnce(Tensor) -> Vec<Tensor>,
) -> Tensor {
    let opened = record(|recorder| {
        let ty = recorder.ty(value.0)?.clone();
        recorder.open_loop()?;
        let cotangent = recorder.define(ty)?;
        Ok((cotangent, recorder.handle(cotangent), recorder.depth()))
    });
    let gradients = backward(opened.map_or(Tensor::invalid(), |(_, handle, _)| Tensor(handle)));
    if gradients.len() != inputs.len() {
        let problem =
            format!("a gradient has {} parts, but there are {} inputs", gradients.len(), inputs.len());
        complain(problem, "return one for each input");
    }
    let pairs: Option<Vec<_>> = at_callers_line(|| {
        let floats = inputs.iter().zip(gradients).filter(|(input, _)| input.dtype().is_float());
        floats.map(|(&input, gradient)| Some((input.0, fitted(gradient, input)?.0))).collect()
    });
    let result = opened.zip(pairs).and_then(|((cotangent, _, depth), pairs)| {
        record(|recorder| {
            if recorder.depth() != depth {
                return refuse(
                    "a loop inside this gradient was left by a panic",
                    "let the panic end the trace",
                );
            }
            let (inputs, gradients): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
            let gradients = recorder.resolve_all(&gradients)?;
            let rule =
                GradientRule { parameters: Vec::new(), cotangent, body: recorder.close_loop(), gradients };
            let args = recorder.resolve_all(&[&[value.0], &inputs[..]].concat())?;
            let result = attach(recorder, rule, args)?;
            Ok(recorder.handle(result))
        })
    });
    Tensor(result.unwrap_or_default())
}

/// A gradient in the shape and the dtype of its input.
fn fitted(gradient: Tensor, input: Tensor) -> Option<Tensor> {
    let shape = input.dims()?;
    let fits = broadcast_shapes(&gradient.dims()?, &shape).as_ref() == Some(&shape);
    let remedy = "`sum` it over the dimensions along which the input was repeated";
    demand(fits, "a gradient needs the shape of its input", &[gradient, input], remedy)?;
    Some(gradient.filling(shape, input))
}

/// Makes whatever a rule names from outside into a further argument, and records the operation.
fn attach(recorder: &mut Recorder, mut rule: GradientRule, mut args: Vec<ValueId>) -> Checked<ValueId> {
    let inputs = args.len() - 1;
    for_each_use(&mut rule, &mut |value| {
        if recorder.is_visible(*value) && !args.contains(value) {
            args.push(*value);
        }
    });
    if let Some(&list) = args.iter().find(|&&arg| !recorder.program.ty(arg).lists.is_empty()) {
        let problem = format!("a gradient of your own works on tensors, but got {}", recorder.show(&[list]));
        return refuse(problem, "read the list's elements before it, or put it inside a `map`");
    }
    for &arg in &args {
        rule.parameters.push(recorder.define(recorder.program.ty(arg).clone())?);
    }
    let names: HashMap<_, _> = args.iter().copied().zip(rule.parameters.clone()).collect();
    for_each_use(&mut rule, &mut |value| *value = names.get(value).copied().unwrap_or(*value));
    let rule = recorder.program.gradient_rules.push(rule);
    operate(recorder, Op::CustomGradient { rule, inputs }, args)
}

fn for_each_use(rule: &mut GradientRule, visit: &mut dyn FnMut(&mut ValueId)) {
    fn in_body(body: &mut [Statement], visit: &mut dyn FnMut(&mut ValueId)) {
        for statement in body {
            match statement {
                Statement::Tensor { args, .. }
                | Statement::View { args, .. }
                | Statement::ListReduction { args, .. } => args.iter_mut().for_each(&mut *visit),
                Statement::Lookup { list, index, .. } => [list, index].into_iter().for_each(&mut *visit),
                Statement::Loop(looped) => {
                    looped.reads.iter_mut().for_each(|read| visit(&mut read.list));
                    looped
                        .carries
                        .iter_mut()
                        .flat_map(|it| [&mut it.initial, &mut it.next])
                        .for_each(&mut *visit);
                    looped.results.iter_mut().for_each(|result| visit(&mut result.element));
                    in_body(&mut looped.body, visit);
                }
            }
        }
    }
    in_body(&mut rule.body, visit);
    rule.gradients.iter_mut().for_each(visit);
}
