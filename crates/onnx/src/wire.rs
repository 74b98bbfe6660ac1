//! Decodes a file, after a walk over its bytes has shown that it is whole and within the limits.

use prost::Message;
use prost::bytes::Bytes;
use wavefold_dsl::raw::Outcome;

use crate::limits::{MOST_FIELDS, MOST_FILE_BYTES, MOST_NESTING};
use crate::proto;

const CUT_SHORT: &str = "the ONNX file is truncated or corrupt: a field runs past its end";

/// The messages that [`proto`] decodes, as far as the walk tells them apart.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// One with no message inside.
    Plain,
}

impl Part {
    fn inside(self, tag: usize) -> Option<Self> {
        Some(match (self, tag) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph | Self::Attribute, 5) => Self::Tensor,
            (Self::Graph, 11 | 12) => Self::ValueInfo,
            (Self::ValueInfo, 2) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            (Self::Model, 8) | (Self::Function, 9) | (Self::Tensor, 13) | (Self::Shape, 1) => Self::Plain,
            _ => return None,
        })
    }
}

pub(crate) fn decode(bytes: Vec<u8>) -> Outcome<proto::Model> {
    if bytes.len() > MOST_FILE_BYTES {
        return Err("the ONNX file is beyond the limit of 2 GiB; save its weights as external data".into());
    }
    walk(&bytes, Part::Model, 0, &mut 0)?;
    proto::Model::decode(Bytes::from(bytes)).map_err(|error| format!("the ONNX file is corrupt: {error}"))
}

fn walk(mut bytes: &[u8], part: Part, graphs: usize, fields: &mut usize) -> Outcome<()> {
    if graphs > MOST_NESTING + 1 {
        return Err(format!("subgraphs are nested beyond the limit of {MOST_NESTING} levels"));
    }
    let varint = |bytes: &mut &[u8]| prost::decode_length_delimiter(bytes).map_err(|_| CUT_SHORT);
    while !bytes.is_empty() {
        let key = varint(&mut bytes)?;
        let (tag, is_delimited) = (key >> 3, key & 7 == 2);
        let length = match key & 7 {
            0 => varint(&mut bytes).map(|_| 0)?,
            1 => 8,
            2 => varint(&mut bytes)?,
            5 => 4,
            _ => return Err("the ONNX file is corrupt: it has a field of no known type".into()),
        };
        let field = bytes.split_off(..length).ok_or(CUT_SHORT)?;
        *fields += usize::from(is_delimited);
        if *fields > MOST_FIELDS {
            return Err(format!("the ONNX file is beyond the limit of {MOST_FIELDS} fields"));
        }
        if let Some(inner) = part.inside(tag).filter(|_| is_delimited) {
            walk(field, inner, graphs + usize::from(inner == Part::Graph), fields)?;
        }
    }
    Ok(())
}
