//! The operators. Each follows the ONNX specification from opset 7 on, and takes an argument as an attribute or as
//! an input, whichever the node has.

mod activations;
mod arithmetic;
mod constants;
mod convolution;
mod einsum;
mod elementwise;
mod gather;
mod normalise;
mod order;
mod pooling;
mod products;
mod recurrent;
mod reduce;
mod scan;
mod scatter;
mod shapes;
mod slicing;

use wavefold_dsl::raw::Outcome;

use crate::call::Call;
use crate::value::Value;

#[derive(Clone, Copy)]
pub(crate) enum Operator {
    Single(fn(&Call) -> Outcome<Value>),
    Several(fn(&Call) -> Outcome<Vec<Value>>),
}

impl Operator {
    pub fn apply(self, call: &Call) -> Outcome<Vec<Value>> {
        match self {
            Self::Single(operator) => Ok(vec![operator(call)?]),
            Self::Several(operator) => operator(call),
        }
    }
}

/// The standard operator of this name, if it is supported.
pub(crate) fn find(name: &str) -> Option<Operator> {
    use Operator::{Several, Single};
    Some(match name {
        "LSTM" | "GRU" | "RNN" => Several(recurrent::recurrent),
        "Scan" => Several(scan::scan),
        "If" => Several(scan::branch),
        "MatMul" => Single(products::matmul),
        "Gemm" => Single(products::gemm),
        "Det" => Single(products::determinant),
        "Einsum" => Single(einsum::einsum),
        "Conv" => Single(convolution::conv),
        "ConvTranspose" => Single(convolution::conv_transpose),
        "AveragePool" | "MaxPool" => Single(pooling::pool),
        "GlobalAveragePool" | "GlobalMaxPool" => Single(pooling::global_pool),

        "Constant" => Single(constants::constant),
        "ConstantOfShape" => Single(constants::constant_of_shape),
        "Range" => Single(constants::range),
        "Shape" => Single(constants::shape),
        "Size" => Single(constants::size),
        "Cast" | "CastLike" => Single(arithmetic::cast),
        "Identity" => Single(|call| call.input(0).cloned()),
        "Dropout" => Several(constants::dropout),

        "Reshape" => Single(shapes::reshape),
        "Flatten" => Single(shapes::flatten),
        "Squeeze" => Single(shapes::squeeze),
        "Unsqueeze" => Single(shapes::unsqueeze),
        "Transpose" => Single(shapes::transpose),
        "Expand" => Single(shapes::expand),
        "Tile" => Single(shapes::tile),
        "Slice" => Single(slicing::slice),
        "Split" => Several(slicing::split),
        "Concat" => Single(slicing::concat),
        "Pad" => Single(slicing::pad),
        "Gather" => Single(gather::gather),
        "GatherElements" => Single(gather::gather_elements),
        "GatherND" => Single(gather::gather_nd),
        "ReverseSequence" => Single(gather::reverse_sequence),
        "OneHot" => Single(order::one_hot),
        "Trilu" => Single(order::trilu),
        "TopK" => Several(order::top_k),
        "Scatter" | "ScatterElements" => Single(scatter::scatter_elements),
        "ArgMax" | "ArgMin" => Single(order::arg_extreme),

        "CumSum" => Single(reduce::cumulative_sum),
        "Softmax" | "LogSoftmax" => Single(normalise::softmax),
        "LayerNormalization" => Several(normalise::layer),
        "RMSNormalization" => Single(normalise::root_mean_square),
        "BatchNormalization" => Single(normalise::batch),
        "InstanceNormalization" | "GroupNormalization" => Single(normalise::group),
        "LpNormalization" => Single(normalise::unit_length),
        "BitShift" => Single(arithmetic::bit_shift),
        "IsInf" => Single(arithmetic::is_infinite),
        "Clip" => Single(arithmetic::clip),
        _ if reduce::is_reduction(name) => Single(reduce::reduce),
        _ if arithmetic::find(name).is_some() => Single(arithmetic::arithmetic),
        _ if activations::find(name).is_some() => Single(activations::activate),
        _ => return None,
    })
}
