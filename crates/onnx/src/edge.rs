//! The inputs and outputs of the main graph as those of a model.

use std::collections::HashSet;

use wavefold_dsl::raw::{self, Outcome};
use wavefold_dsl::{Dim, Tensor, Trace};
use wavefold_ir::{DType, Extent, SizeId};

use crate::context::Context;
use crate::data::{Data, Frame};
use crate::item::Item;
use crate::limits::{MOST_OPERANDS, MOST_RANK};
use crate::proto;
use crate::size::Size;
use crate::stored::dtype_numbered;
use crate::value::{Value, check_shape};

/// What exporters call a dimension that they know nothing of. Two of them need not be equal.
const UNNAMED: [&str; 5] = ["", "?", "None", "none", "-1"];

struct Input<'a> {
    name: &'a str,
    dtype: DType,
    dims: Vec<Dim>,
    /// How many of its last dimensions are best kept in one tensor.
    tensor_rank: usize,
}

/// The inputs that a call gives. One that has an initializer is a constant.
pub(crate) struct Signature<'a>(Vec<Input<'a>>);

impl<'a> Signature<'a> {
    pub fn new(graph: &'a proto::Graph, example: &[(String, Vec<usize>)]) -> Outcome<Self> {
        let constants: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
        let given: Vec<_> = graph.input.iter().filter(|info| !constants.contains(&info.name)).collect();
        if given.len().max(graph.output.len()) > MOST_OPERANDS {
            return Err(format!("the graph is beyond the limit of {MOST_OPERANDS} inputs or outputs"));
        }
        let matrices = matrices(graph);
        let inputs = given.into_iter().map(|info| {
            let rank = example.iter().find(|(name, _)| *name == info.name).map(|(_, shape)| shape.len());
            let (dtype, dims) =
                declared(info, rank).map_err(|problem| format!("input `{}`: {problem}", info.name))?;
            // Tokens and lengths are used one by one.
            let tensor_rank = usize::from(dtype.is_float()) + usize::from(matrices.contains(&*info.name));
            Ok(Input { name: &info.name, dtype, dims, tensor_rank })
        });
        inputs.collect::<Outcome<_>>().map(Self)
    }

    /// The same inputs with some dimensions of one call. None if that changes nothing, or if the call does not suit them.
    pub fn fixed_at(mut self, example: &[(String, Vec<usize>)], is_fixed: fn(usize) -> bool) -> Option<Self> {
        let mut has_changed = false;
        for input in &mut self.0 {
            let (_, shape) =
                example.iter().find(|(name, shape)| name == input.name && shape.len() == input.dims.len())?;
            for (dim, &length) in input.dims.iter_mut().zip(shape).filter(|(_, length)| is_fixed(**length)) {
                has_changed |= matches!(dim, Dim::Named(_));
                (length > 0 && !matches!(*dim, Dim::Fixed(own) if own != length))
                    .then(|| *dim = Dim::Fixed(length))?;
            }
        }
        has_changed.then_some(self)
    }

    /// The same inputs with 1 for one of their run-time sizes, counted in order of appearance.
    pub fn with_one_at(mut self, place: usize) -> Option<Self> {
        let mut seen = HashSet::new();
        let dims = self.0.iter().flat_map(|input| &input.dims);
        let chosen =
            dims.filter(|dim| matches!(dim, Dim::Named(name) if seen.insert(name))).nth(place)?.clone();
        let dims = self.0.iter_mut().flat_map(|input| &mut input.dims);
        dims.filter(|dim| **dim == chosen).for_each(|dim| *dim = Dim::Fixed(1));
        Some(self)
    }

    /// Declares the inputs, and adds the name of each of their run-time sizes to `sizes`.
    pub fn declare(&self, trace: &Trace, sizes: &mut Vec<(SizeId, Dim)>) -> Outcome<Vec<(&'a str, Value)>> {
        let inputs = self.0.iter().map(|Input { name, dtype, dims, tensor_rank }| {
            let fixed = dims.iter().rev().take_while(|dim| matches!(dim, Dim::Fixed(_))).count();
            let levels = dims.len() - fixed.min(*tensor_rank);
            let tensor = raw::input(trace, name, dims, levels, *dtype)?;
            let ty = raw::ty(tensor)?;
            for (extent, dim) in ty.lists.iter().zip(dims) {
                sizes.extend(if let Extent::Named(size) = extent {
                    Some((*size, dim.clone()))
                } else {
                    None
                });
            }
            let extents = ty.lists.iter().copied().chain(ty.shape.0.iter().copied().map(Extent::Fixed));
            let shape: Vec<Size> = extents.map(Size::from).collect();
            check_shape(&shape).map_err(|problem| format!("input `{name}`: {problem}"))?;
            Ok((*name, Data::new(tensor, Frame::listing(&shape, levels)?, *dtype).into()))
        });
        inputs.collect()
    }

    /// Gives dimensions that must be equal one name, or their number. False if none is new.
    pub fn learn(&mut self, sizes: &[(SizeId, Dim)], equalities: &[(Size, Size)]) -> bool {
        let (mut sizes, mut has_learnt) = (sizes.to_vec(), false);
        for (a, b) in equalities {
            let [a, b] = [a, b].map(|side| match side.length() {
                Some(length) => (length > 0).then_some((0, Dim::Fixed(length))),
                None => {
                    let place = sizes.iter().position(|&(size, _)| Some(size) == side.as_named())?;
                    let dim = sizes[place].1.clone();
                    Some((if matches!(dim, Dim::Fixed(_)) { 0 } else { place + 1 }, dim))
                }
            });
            let (Some(a), Some(b)) = (a, b) else { continue };
            let ((_, kept), (place, dropped)) = if a.0 <= b.0 { (a, b) } else { (b, a) };
            if place > 0 && kept != dropped {
                let dims = self.0.iter_mut().flat_map(|input| &mut input.dims);
                let dims = dims.chain(sizes.iter_mut().map(|(_, dim)| dim));
                dims.filter(|dim| **dim == dropped).for_each(|dim| *dim = kept.clone());
                has_learnt = true;
            }
        }
        has_learnt
    }
}

/// The dtype and dimensions of an input. `rank` stands in for a shape that the file leaves out.
fn declared(info: &proto::ValueInfo, rank: Option<usize>) -> Outcome<(DType, Vec<Dim>)> {
    let ty = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref()).ok_or("it is not a tensor")?;
    let unnamed = |axis: usize| Dim::Named(format!("{}[{axis}]", info.name));
    let dims: Vec<_> = match (&ty.shape, rank) {
        (Some(shape), _) => {
            let dims = shape.dim.iter().enumerate().map(|(axis, dim)| match usize::try_from(dim.value) {
                Ok(length @ 1..) => Dim::Fixed(length),
                _ if UNNAMED.contains(&&*dim.param) => unnamed(axis),
                _ => Dim::Named(dim.param.clone()),
            });
            dims.take(MOST_RANK + 1).collect()
        }
        (None, Some(rank)) => (0..rank).map(unnamed).collect(),
        (None, None) => return Err("the graph does not declare its shape, not even its rank".into()),
    };
    Ok((dtype_numbered(ty.elem_type.into())?, dims))
}

/// The values that some node multiplies by.
fn matrices(graph: &proto::Graph) -> HashSet<&str> {
    let operands = proto::all_nodes(&graph.node).into_iter().flat_map(|node| {
        let count = match &*node.op_type {
            "LSTM" | "GRU" | "RNN" => 2,
            "MatMul" | "Gemm" | "Conv" => 1,
            _ => 0,
        };
        node.input.iter().skip(1).take(count)
    });
    operands.map(String::as_str).collect()
}

pub(crate) fn declare_outputs(
    context: &Context,
    trace: &Trace,
    graph: &proto::Graph,
    values: Vec<Item>,
) -> Outcome<()> {
    let mut names = HashSet::new();
    for (info, value) in graph.output.iter().zip(values).filter(|(info, _)| names.insert(&info.name)) {
        raw::set_subject(&format!("output `{}`", info.name));
        let array = value
            .tensor()
            .and_then(|value| dense(context, value))
            .map_err(|problem| format!("output `{}`: {problem}", info.name))?;
        trace.output(&info.name, array);
    }
    raw::check()
}

/// A value with a list level or a tensor dimension for each axis, in order, and exactly its dtype.
fn dense(context: &Context, value: &Value) -> Outcome<Tensor> {
    let (data, shape) = (context.data(value)?, value.shape());
    let is_in_tensor = |&axis: &usize| data.frame.in_row(axis).is_some() || shape[axis].is(1);
    let tail = (0..shape.len()).rev().take_while(is_in_tensor);
    let levels = match tail.filter(|&axis| !shape[axis].is(1)).last() {
        Some(first) => first,
        // A last axis that repeats, or has a length of 1, may as well be the row.
        None if shape.last().is_some_and(|size| size.fixed().is_some()) && !value.varies(shape.len() - 1) => {
            shape.len() - 1
        }
        None => shape.len(),
    };
    let leaf: Vec<_> = shape[levels..].iter().filter_map(Size::length).collect();
    let array = context.fitted_as(&data.into(), &Frame::listing(&shape, levels)?, &leaf)?;
    if array.dtype() == value.dtype() {
        return Ok(array);
    }
    raw::map_to_one(levels, &[array], |row| Ok(raw::cast(row[0], value.dtype())))
}
