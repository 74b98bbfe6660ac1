//! One step of a cell: its operations in order, with those of a backward pass inside their gradient rules.

use std::collections::HashMap;

use wavefold::internal::raw::{self, Unchecked};
use wavefold::{DType, Tensor};

use super::description::{Layer, Operation};
use super::operations::{apply, as_matrices};
use super::stack::Step;

pub fn evaluate(layer: &Layer, step: &Step) -> Result<Vec<Option<Tensor>>, String> {
    let mut is_backward = Vec::new();
    for Operation { op, args, .. } in &layer.operations {
        is_backward.push(op == "cotangent" || op != "custom" && args.iter().any(|&arg| is_backward[arg]));
    }
    let mut evaluator = Evaluator { layer, step, values: step.leaves(layer), factored: HashMap::new() };
    for (at, operation) in layer.operations.iter().enumerate() {
        if !is_backward[at] && evaluator.values[at].is_none() {
            evaluator.define(at, true).ok_or_else(|| operation.op.clone())?;
        }
    }
    Ok(evaluator.values)
}

struct Evaluator<'a> {
    layer: &'a Layer,
    step: &'a Step<'a>,
    values: Vec<Option<Tensor>>,
    /// By operation and matrix. Asking whether one failed must not factor the matrix again.
    factored: HashMap<(&'static str, usize), Unchecked>,
}

impl Evaluator<'_> {
    /// Only the forward pass checks its indices.
    fn define(&mut self, at: usize, is_forward: bool) -> Option<()> {
        let operation = self.layer.operations.get(at)?;
        self.layer.lines.get(at).into_iter().flatten().for_each(|line| raw::set_subject(line));
        if operation.op == "custom" {
            self.values[at] = Some(self.with_gradient(operation)?);
            return Some(());
        }
        let args = self.tensors(&operation.args)?;
        let value = match (&*operation.op, &args[..]) {
            ("step", []) => raw::untyped(self.step.position?),
            ("length", []) => raw::untyped(self.step.length?),
            ("row", []) => raw::untyped(self.step.row?),
            ("random", []) => self.random(operation)?,
            ("result", &[joined]) => self.result(operation, joined)?,
            ("solve" | "solve_info" | "cholesky" | "cholesky_info", _) => self.factor(operation, &args)?,
            _ => apply(operation, &args, is_forward)?,
        };
        self.values[at] = Some(fitted(value, operation));
        Some(())
    }

    fn tensors(&self, positions: &[usize]) -> Option<Vec<Tensor>> {
        positions.iter().map(|&at| self.values[at]).collect()
    }

    fn random(&self, operation: &Operation) -> Option<Tensor> {
        let &[stream, is_per_row] = &operation.numbers[..] else { return None };
        let seed = self.step.seed?.at(stream);
        let seed = if is_per_row == 1 { seed.at(self.step.row?) } else { seed }.at(self.step.position?);
        let (shape, dtype) = (operation.shape.clone(), operation.dtype);
        Some(match operation.text.as_deref()? {
            "uniform" => seed.uniform_as(shape, dtype),
            "open" => seed.open_uniform_as(shape, dtype),
            "normal" => seed.normal_as(shape, dtype),
            "bits" => raw::untyped(seed.bits(shape)),
            _ => return None,
        })
    }

    fn factor(&mut self, operation: &Operation, args: &[Tensor]) -> Option<Tensor> {
        let kind = if operation.op.starts_with("solve") { "solve" } else { "cholesky" };
        let (key, matrix) = ((kind, *operation.args.first()?), as_matrices(args[0]));
        let wants_info = operation.op != kind;
        let is_alike = |known: &&Unchecked| count(&known.info().shape()) == count(&operation.shape);
        if wants_info && let Some(known) = self.factored.get(&key).filter(is_alike) {
            return Some(raw::untyped(known.info()));
        }
        let right = || args.get(1).copied().unwrap_or_else(|| matrix.slice(0..1).zeros_like());
        let factored =
            if kind == "solve" { raw::solve(matrix, as_matrices(right())) } else { raw::cholesky(matrix) };
        self.factored.insert(key, factored);
        Some(if wants_info { raw::untyped(factored.info()) } else { factored.value })
    }

    /// Its values, joined into one row if there are several, since a rule has one cotangent.
    fn with_gradient(&mut self, operation: &Operation) -> Option<Tensor> {
        let sizes = operation.sizes()?;
        let (&[outputs, inputs], body) = sizes.split_first_chunk()?;
        let (values, rest) = operation.args.split_at_checked(outputs)?;
        let (cotangents, rest) = rest.split_at_checked(outputs)?;
        let (inputs, gradients) = rest.split_at_checked(inputs)?;
        let (parts, inputs) = (self.tensors(values)?, self.tensors(inputs)?);
        let dtype = parts.iter().map(|part| part.dtype()).fold(DType::F32, DType::promoted);
        let joined = match parts[..] {
            [only] => only,
            _ => Tensor::concat(parts.iter().map(|&part| raw::cast(part.flatten(), dtype))),
        };
        let (factored, mut is_known) = (std::mem::take(&mut self.factored), true);
        let result = raw::custom_gradient(joined, &inputs, |cotangent| {
            let mut backward = || {
                for (output, &at) in cotangents.iter().enumerate() {
                    let part = self.part(cotangent, values, output)?;
                    self.values[at] = Some(fitted(part, &self.layer.operations[at]));
                }
                for &at in body.iter().filter(|at| !cotangents.contains(at)) {
                    self.define(at, false)?;
                }
                self.tensors(gradients)
            };
            backward().unwrap_or_else(|| {
                is_known = false;
                inputs.clone()
            })
        });
        self.factored = factored;
        is_known.then_some(result)
    }

    fn result(&self, operation: &Operation, joined: Tensor) -> Option<Tensor> {
        let custom = &self.layer.operations[operation.args[0]];
        self.part(joined, custom.args.get(..*custom.sizes()?.first()?)?, *operation.sizes()?.first()?)
    }

    /// What stands for one of these values where they are joined.
    fn part(&self, joined: Tensor, values: &[usize], output: usize) -> Option<Tensor> {
        let size = |&at: &usize| count(&self.layer.operations[at].shape);
        let start: usize = values.get(..output)?.iter().map(size).sum();
        Some(if values.len() == 1 { joined } else { joined.slice(start..start + size(values.get(output)?)) })
    }
}

fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// In the operation's shape, and in the dtype that its own is computed as.
fn fitted(value: Tensor, operation: &Operation) -> Tensor {
    let dtype = if operation.dtype.is_float() { operation.dtype.computed_as() } else { operation.dtype };
    let value = if value.dtype() == dtype { value } else { raw::cast(value, dtype) };
    if value.shape() == operation.shape { value } else { value.reshape(operation.shape.clone()) }
}
