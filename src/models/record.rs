//! What a state dict's metadata records of a stack, since its tensors do not show it.

use std::str::FromStr;

use super::{Direction, Kind};
use crate::array::Metadata;

/// Each fact is stored under the prefix of the stack's keys, as in `rnn.cell`, and is left out if it is not known.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Record {
    pub cell: Option<Kind>,
    pub direction: Option<Direction>,
    pub batch_first: Option<bool>,
}

impl Record {
    pub fn read(metadata: &Metadata, prefix: &str) -> Result<Self, String> {
        Ok(Self {
            cell: fact(metadata, format!("{prefix}cell"))?,
            direction: fact(metadata, format!("{prefix}direction"))?,
            batch_first: fact(metadata, format!("{prefix}batch_first"))?,
        })
    }

    pub fn to_metadata(self, prefix: &str) -> Metadata {
        let facts = [
            ("cell", self.cell.map(|cell| cell.to_string())),
            ("direction", self.direction.map(|direction| direction.to_string())),
            ("batch_first", self.batch_first.map(|batch_first| batch_first.to_string())),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((format!("{prefix}{name}"), value?))).collect()
    }
}

fn fact<T: FromStr>(metadata: &Metadata, key: String) -> Result<Option<T>, String> {
    let unknown =
        |value| format!("its metadata gives `{key}` as `{value}`, which this wavefold does not know");
    metadata.get(&key).map(|value| value.parse().map_err(|_| unknown(value))).transpose()
}
