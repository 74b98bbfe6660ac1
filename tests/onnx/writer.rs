//! Writes ONNX files field by field, independently of the importer's own messages.

use std::path::Path;

use wavefold::{Array, DType, Model};

pub type Bytes = Vec<u8>;

fn varint(mut value: u64) -> Bytes {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

pub fn number(tag: u64, value: i64) -> Bytes {
    [varint(tag << 3), varint(value as u64)].concat()
}

pub fn field(tag: u64, content: impl AsRef<[u8]>) -> Bytes {
    [&varint(tag << 3 | 2), &varint(content.as_ref().len() as u64), content.as_ref()].concat()
}

/// An initializer of an element type, whose numbers are in `rest`.
pub fn tensor(name: &str, element: i64, shape: &[i64], rest: Bytes) -> Bytes {
    let dims = shape.iter().flat_map(|&length| number(1, length)).collect();
    field(5, [dims, number(2, element), field(8, name), rest].concat())
}

/// The number of an element type.
pub fn element(dtype: DType) -> i64 {
    use DType::*;
    let types = [(F32, 1), (U8, 2), (I8, 3), (U16, 4), (I16, 5), (I32, 6), (I64, 7), (Bool, 9)];
    let later = [(F16, 10), (F64, 11), (U32, 12), (U64, 13), (Bf16, 16)];
    types.into_iter().chain(later).find(|&(other, _)| other == dtype).unwrap().1
}

/// An initializer of the array's own element type.
pub fn constant(name: &str, array: &Array) -> Bytes {
    let (shape, dtype) = (Vec::from_iter(array.shape().iter().map(|&length| length as i64)), array.dtype());
    let floats = array.data().iter();
    let bits: Vec<u64> = match dtype {
        DType::F16 => floats.map(|&x| half::f16::from_f32(x).to_bits().into()).collect(),
        DType::Bf16 => floats.map(|&x| half::bf16::from_f32(x).to_bits().into()).collect(),
        DType::F32 => floats.map(|x| x.to_bits().into()).collect(),
        DType::F64 => array.to_vec().unwrap().into_iter().map(f64::to_bits).collect(),
        _ => array.cast(DType::U64).to_vec().unwrap(),
    };
    let bytes = bits.iter().flat_map(|word| word.to_le_bytes().into_iter().take(dtype.bytes()));
    tensor(name, element(dtype), &shape, field(9, Vec::from_iter(bytes)))
}

pub fn integers(name: &str, values: &[i64]) -> Bytes {
    tensor(name, 7, &[values.len() as i64], values.iter().flat_map(|&value| number(7, value)).collect())
}

/// An input of an element type. A dimension is a number or a name.
pub fn typed_input(name: &str, element: i64, dims: &str) -> Bytes {
    let dim = |dim: &str| field(1, dim.parse().map_or_else(|_| field(2, dim), |length| number(1, length)));
    let shape = field(2, Vec::from_iter(dims.split_whitespace().flat_map(dim)));
    field(11, [field(1, name), field(2, field(1, [number(1, element), shape].concat()))].concat())
}

pub fn input(name: &str, dims: &str) -> Bytes {
    typed_input(name, 1, dims)
}

pub fn output(name: &str) -> Bytes {
    field(12, field(1, name))
}

pub fn int(name: &str, value: i64) -> Bytes {
    field(5, [field(1, name), number(3, value), number(20, 2)].concat())
}

pub fn ints(name: &str, values: &[i64]) -> Bytes {
    field(
        5,
        [field(1, name), values.iter().flat_map(|&value| number(8, value)).collect(), number(20, 7)].concat(),
    )
}

pub fn text(name: &str, value: &str) -> Bytes {
    field(5, [field(1, name), field(4, value), number(20, 3)].concat())
}

pub fn subgraph(name: &str, parts: &[Bytes]) -> Bytes {
    field(5, [field(1, name), field(6, parts.concat()), number(20, 5)].concat())
}

/// A node from a line such as `y h = GRU x w r _ lengths`, in which `_` is a name left empty.
pub fn node(line: &str, attributes: &[Bytes]) -> Bytes {
    let (outputs, call) = line.split_once(" = ").unwrap();
    let (operator, inputs) = call.split_once(' ').unwrap_or((call, ""));
    let names = |tag, names: &str| -> Bytes {
        names.split_whitespace().flat_map(|name| field(tag, name.trim_start_matches('_'))).collect()
    };
    field(1, [names(1, inputs), names(2, outputs), field(4, operator), attributes.concat()].concat())
}

pub fn file(opset: i64, graph: &[Bytes]) -> Bytes {
    [number(1, 8), field(7, graph.concat()), field(8, number(2, opset))].concat()
}

/// Opens a file in this folder. An error loses the path that it starts with.
pub fn open_in(folder: &Path, bytes: &[u8]) -> Result<Model, String> {
    let path = folder.join("model.onnx");
    std::fs::write(&path, bytes).unwrap();
    Model::open(&path).map_err(|error| error.to_string().replacen(&format!("{}: ", path.display()), "", 1))
}

pub fn open(graph: &[Bytes]) -> Result<Model, String> {
    open_in(tempfile::tempdir().unwrap().path(), &file(18, graph))
}
