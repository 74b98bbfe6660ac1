//! The operations of a cell that need nothing but their arguments, in the language's terms.

use wavefold::internal::raw::{self, Layout, Op, Reduction};
use wavefold::{BoolTensor, DType, IntTensor, Keep, Tensor, Triangle, Window};

use super::description::Operation;

/// The result's elements are right, but its shape may have other dimensions of 1.
pub fn apply(operation: &Operation, args: &[Tensor], checks_indices: bool) -> Option<Tensor> {
    let Operation { op, shape, dtype, .. } = operation;
    if !operation.axes.is_empty() {
        return along(operation, args);
    }
    let scatter = |how| Some(raw::apply(Op::Scatter { how, width: *shape.last()? }, args));
    Some(match (&**op, args) {
        ("constant", []) => constant(operation)?,
        ("iota", []) => raw::untyped(IntTensor::arange(*shape.last()?)),
        ("select", [_, _, _]) => raw::apply(Op::Select, args),
        ("cast", &[x]) => raw::cast(x, *dtype),
        ("check", &[holds]) => {
            raw::as_mask(holds).assert(operation.complaint()?);
            holds
        }
        ("straight", &[source, value]) => raw::custom_gradient(value, &[source], |cotangent| vec![cotangent]),
        ("layout", [_]) => {
            let sizes = operation.sizes()?;
            let (&start, strides) = sizes.split_first()?;
            let dimensions = shape.iter().copied().zip(strides.iter().copied()).collect();
            raw::apply(Op::Rearrange(Layout { start, dimensions }), args)
        }
        ("gather", &[rows, index]) => {
            if let Some(complaint) = operation.complaint().filter(|_| checks_indices) {
                let index = raw::as_integers(index);
                (index.at_least(0) & index.less(i64::try_from(rows.width()).ok()?)).assert(complaint);
            }
            raw::apply(Op::Gather, args)
        }
        ("scatter_add", [_, _]) => scatter(Reduction::Sum)?,
        ("scatter_max", [_, _]) => scatter(Reduction::Max)?,
        ("lookup", &[table, index]) => {
            let complaint = operation.complaint()?;
            Tensor::concat(
                (0..index.width()).map(|at| raw::look_up(table, index.slice(at..at + 1), complaint)),
            )
        }
        ("matmul", &[left, right]) => left.batch_matmul(right),
        ("conv", &[x, weight]) => convolution(operation, x, weight)?,
        ("solve_lower" | "solve_upper", &[matrix, right]) => {
            let triangle = if op == "solve_lower" { Triangle::Lower } else { Triangle::Upper };
            raw::solve_triangular(as_matrices(matrix), as_matrices(right), triangle).value
        }
        ("det", &[matrix]) => as_matrices(matrix).det(),
        ("detsign", &[matrix]) => as_matrices(matrix).slogdet().0,
        ("logabsdet", &[matrix]) => as_matrices(matrix).slogdet().1,
        (_, [_]) => raw::apply(Op::Unary(op.parse().ok()?), args),
        (_, [_, _]) => raw::apply(Op::Binary(op.parse().ok()?), args),
        _ => return None,
    })
}

fn constant(operation: &Operation) -> Option<Tensor> {
    let (shape, number) = (operation.shape.clone(), *operation.numbers.first()?);
    Some(match operation.dtype {
        DType::Bool => raw::untyped(BoolTensor::full(shape, number != 0)),
        dtype if dtype.is_integer() => raw::untyped(IntTensor::full_as(shape, number, dtype)),
        dtype => Tensor::full_as(shape, operation.float()?, dtype),
    })
}

fn along(operation: &Operation, args: &[Tensor]) -> Option<Tensor> {
    let (axes, axis) = (&operation.axes[..], operation.axes[0]);
    let least = axes.iter().map(|axis| axis.unsigned_abs() as usize).max()?;
    let rank = args.iter().map(|arg| arg.shape().len()).max()?.max(least);
    let x = with_rank(args[0], rank);
    Some(match &*operation.op {
        "sum" => x.sum(Keep(axes)),
        "amax" => x.amax(Keep(axes)),
        "prod" => x.prod(Keep(axes)),
        "argmax" => raw::untyped(x.argmax_along(Keep(axes))),
        "cumsum" => x.cumsum(axis),
        "cumprod" => x.cumprod(axis),
        "cummax" => x.cummax(axis),
        "logcumsumexp" => x.logcumsumexp(axis),
        "argsort" if operation.numbers == [1] => raw::untyped(x.argsort_descending(axis)),
        "argsort" => raw::untyped(x.argsort(axis)),
        "top_k" => raw::untyped(x.top_k(axis, *operation.sizes()?.first()?).1),
        "softmax" => x.softmax_along(axis),
        "log_softmax" => x.log_softmax_along(axis),
        "layer_norm" => x.layer_norm(Tensor::number(operation.float()?)),
        "concat" => Tensor::concat_along(axis, args.iter().map(|&part| with_rank(part, rank))),
        _ => return None,
    })
}

fn convolution(operation: &Operation, x: Tensor, weight: Tensor) -> Option<Tensor> {
    let sizes = operation.sizes()?;
    let (&[groups, is_transposed], sweeps) = sizes.split_first_chunk()?;
    let rank = sweeps.len() / 4;
    let [stride, padding, dilation, output_padding] = [0, 1, 2, 3].map(|at| &sweeps[at * rank..][..rank]);
    let window = Window::new().stride(stride).padding(padding).dilation(dilation).groups(groups);
    let (x, weight) = (with_rank(x, rank + 1), with_rank(weight, rank + 2));
    Some(match is_transposed {
        0 => x.conv(weight, &window),
        _ => x.conv_transpose(weight, &window.output_padding(output_padding)),
    })
}

pub fn as_matrices(x: Tensor) -> Tensor {
    with_rank(x, 2)
}

/// With leading dimensions of 1, up to this rank.
fn with_rank(x: Tensor, rank: usize) -> Tensor {
    let shape = x.shape();
    if shape.len() < rank { x.reshape([vec![1; rank - shape.len()], shape].concat()) } else { x }
}
