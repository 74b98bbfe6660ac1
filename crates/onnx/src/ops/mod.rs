//! The operators. Each follows the ONNX specification from opset 7 on, and takes an argument as an attribute or as
//! an input, whichever the node has.

mod activations;
mod arithmetic;
mod constants;
mod convolution;
mod einsum;
mod elementwise;
mod fused;
mod gather;
mod loops;
mod normalise;
mod order;
mod pooling;
mod products;
mod quantised;
mod recurrent;
mod reduce;
mod resize;
mod scan;
mod scatter;
mod sequence;
mod shapes;
mod slicing;
mod spectrum;
mod transposed;
mod windows;

use wavefold_dsl::raw::Outcome;

use crate::call::Call;
use crate::item::Item;
use crate::proto;
use crate::value::Value;

#[derive(Clone, Copy)]
pub(crate) enum Operator {
    Single(fn(&Call) -> Outcome<Value>),
    Several(fn(&Call) -> Outcome<Vec<Value>>),
    /// One that takes or gives more than tensors.
    General(fn(&Call) -> Outcome<Vec<Item>>),
}

impl Operator {
    pub fn apply(self, call: &Call) -> Outcome<Vec<Item>> {
        if !matches!(self, Self::General(_)) {
            call.items.iter().flatten().try_for_each(|item| item.tensor().map(drop))?;
        }
        match self {
            Self::Single(operator) => Ok(vec![operator(call)?.into()]),
            Self::Several(operator) => Ok(operator(call)?.into_iter().map(Item::from).collect()),
            Self::General(operator) => operator(call),
        }
    }
}

/// The operator of a node, if it is supported.
pub(crate) fn find(node: &proto::Node) -> Option<Operator> {
    match &*node.domain {
        "com.microsoft" => of_onnx_runtime(&node.op_type),
        domain => standard(&node.op_type).filter(|_| proto::is_standard(domain)),
    }
}

fn of_onnx_runtime(name: &str) -> Option<Operator> {
    use Operator::{Several, Single};
    Some(match name {
        "DynamicQuantizeLSTM" => Several(quantised::lstm),
        "DynamicQuantizeMatMul" | "MatMulIntegerToFloat" => Single(quantised::matmul_to_float),
        "QuantizeLinear" | "DequantizeLinear" => return standard(name),
        "FusedConv" => Single(fused::conv),
        "FusedGemm" => Single(fused::gemm),
        "FusedMatMul" => Single(fused::matmul),
        "Gelu" | "BiasGelu" | "FastGelu" | "QuickGelu" => Single(fused::gelu),
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => Several(fused::skip_norm),
        _ => return None,
    })
}

fn standard(name: &str) -> Option<Operator> {
    use Operator::{General, Several, Single};
    Some(match name {
        "LSTM" | "GRU" | "RNN" => Several(recurrent::recurrent),
        "Scan" => Several(scan::scan),
        "Loop" => General(loops::run),
        "If" => General(scan::branch),
        "SequenceEmpty" | "SequenceConstruct" => General(sequence::construct),
        "SequenceInsert" => General(sequence::insert),
        "SequenceErase" => General(sequence::erase),
        "SequenceAt" => General(sequence::at),
        "SequenceLength" => General(sequence::length),
        "SplitToSequence" => General(sequence::split),
        "ConcatFromSequence" => General(sequence::concat),

        "MatMul" => Single(products::matmul),
        "Gemm" => Single(products::gemm),
        "STFT" => Single(spectrum::short_time_transform),
        "Det" => Single(products::determinant),
        "Einsum" => Single(einsum::einsum),
        "Conv" => Single(convolution::conv),
        "ConvTranspose" => Single(transposed::conv_transpose),
        "AveragePool" | "MaxPool" => Single(pooling::pool),
        "GlobalAveragePool" | "GlobalMaxPool" => Single(pooling::global_pool),

        "Constant" => Single(constants::constant),
        "ConstantOfShape" => Single(constants::constant_of_shape),
        "Range" => Single(constants::range),
        "Shape" => Single(constants::shape),
        "Size" => Single(constants::size),
        "Cast" | "CastLike" => Single(arithmetic::cast),
        "Identity" => General(|call| Ok(vec![call.item(0)?.clone()])),
        "Dropout" => Several(constants::dropout),

        "Reshape" => Single(shapes::reshape),
        "Flatten" => Single(shapes::flatten),
        "Squeeze" => Single(shapes::squeeze),
        "Unsqueeze" => Single(shapes::unsqueeze),
        "Transpose" => Single(shapes::transpose),
        "Expand" => Single(shapes::expand),
        "Tile" => Single(shapes::tile),
        "DepthToSpace" => Single(shapes::depth_to_space),
        "SpaceToDepth" => Single(shapes::space_to_depth),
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
        "ScatterND" => Single(scatter::scatter_nd),
        "Resize" | "Upsample" => Single(resize::resize),
        "ArgMax" | "ArgMin" => Single(order::arg_extreme),

        "QuantizeLinear" => Single(quantised::quantise),
        "DequantizeLinear" => Single(quantised::dequantise),
        "DynamicQuantizeLinear" => Several(quantised::quantise_dynamically),
        "MatMulInteger" => Single(quantised::matmul_integer),
        "ConvInteger" => Single(quantised::conv_integer),

        "CumSum" => Single(reduce::cumulative_sum),
        "Softmax" | "LogSoftmax" => Single(normalise::softmax),
        "LayerNormalization" => Several(normalise::layer),
        // ONNX Runtime files the second among the standard operators.
        "RMSNormalization" | "SimplifiedLayerNormalization" => Single(normalise::root_mean_square),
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
