//! The checkpoints of `torch.save`. Only their tensors and plain containers are read, and nothing in them is run.

mod pickle;
mod storage;

use std::collections::{BTreeMap, BTreeSet};

use safetensors::View;

use self::pickle::{Id, Object};
use self::storage::Checkpoint;
use super::{MAX_ARRAYS, MAX_BYTES, Tensors, most_unpacked};

const MAX_DEPTH: usize = 32;
/// Each entry of a container costs the length of its dotted name, and 1. A shared container costs that each time.
const MAX_NAME_BYTES: usize = 1 << 26;

/// Which of a checkpoint's tensors to read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    All,
    /// Those of the model, without what training keeps beside it.
    StateDict,
}

/// The tensors of a checkpoint. Each is named by the keys that lead to it, joined by dots.
pub(crate) struct Converted {
    safetensors: Vec<u8>,
    /// Those of other kinds, which are an error only to one who needs them.
    unreadable: BTreeSet<String>,
}

impl Converted {
    pub fn tensors(&self) -> Result<Tensors<'_>, String> {
        Ok(Tensors::parse(&self.safetensors)?.with_unreadable(self.unreadable.clone()))
    }
}

pub(crate) fn convert(bytes: &[u8], part: Part) -> Result<Converted, String> {
    let file = Checkpoint::parse(bytes)?;
    let root = file.pickle.root;
    if let Some((module, name, _)) = file.call(root).filter(|_| !file.is_tensor(root)) {
        return Err(format!(
            "the checkpoint holds a whole `{module}.{name}`, which only Python can rebuild; save its `state_dict()` \
             instead, or export it to ONNX"
        ));
    }
    let mut search = Search { file: &file, part, room: MAX_NAME_BYTES, tensors: 0 };
    let (mut tensors, mut unreadable) = (BTreeMap::new(), BTreeSet::new());
    for Found { name, id } in search.tensors_in(root, "", 0)? {
        if tensors.contains_key(&name) || unreadable.contains(&name) {
            return Err(format!("the checkpoint has two tensors named `{name}`"));
        }
        match file.tensor(id) {
            Some(tensor) => drop(tensors.insert(name, tensor)),
            None => drop(unreadable.insert(name)),
        }
    }
    let size = tensors.values().map(|tensor| tensor.data_len() as u64).fold(0, u64::saturating_add);
    let limit = most_unpacked(bytes).min(MAX_BYTES);
    if size > limit {
        return Err(format!("its tensors would take {size} bytes, beyond this file's limit of {limit}"));
    }
    let safetensors = safetensors::serialize(tensors, None).map_err(|error| error.to_string())?;
    Ok(Converted { safetensors, unreadable })
}

struct Found {
    name: String,
    id: Id,
}

struct Search<'a> {
    file: &'a Checkpoint<'a>,
    part: Part,
    room: usize,
    /// How many it has met.
    tensors: usize,
}

impl Search<'_> {
    /// The tensors in an object, whose names start with `prefix`.
    fn tensors_in(&mut self, id: Id, prefix: &str, depth: usize) -> Result<Vec<Found>, String> {
        if self.file.is_tensor(id) {
            self.tensors += 1;
            if self.tensors > MAX_ARRAYS {
                return Err(format!("its tensors are beyond the limit of {MAX_ARRAYS}"));
            }
            return Ok(vec![Found { name: prefix.strip_suffix('.').unwrap_or("tensor").into(), id }]);
        }
        if depth > MAX_DEPTH {
            return Err(format!("its containers are nested beyond the limit of {MAX_DEPTH} levels"));
        }
        let mut entries = self.entries(id, prefix)?;
        let has = |wanted: &str| entries.iter().any(|entry| entry.name.strip_prefix(prefix) == Some(wanted));
        if self.part == Part::StateDict {
            if has("param_groups.") && has("state.") {
                return Ok(Vec::new());
            }
            if depth == 0 && has("pytorch-lightning_version.") {
                entries.retain(|entry| entry.name == "state_dict.");
            }
        }
        let (mut found, mut nested) = (Vec::new(), Vec::new());
        let mut has_loose_weights = false;
        let is_weight =
            |tensor: &Found| tensor.name.rsplit('.').next().is_some_and(|it| it.contains("weight"));
        for Found { name, id } in entries {
            let inner = self.tensors_in(id, &name, depth + 1)?;
            match self.file.pickle.get(id) {
                Object::Dict(_) if inner.iter().any(is_weight) => {
                    nested.push((name.len(), found.len()..found.len() + inner.len()))
                }
                _ => has_loose_weights |= inner.iter().any(is_weight),
            }
            found.extend(inner);
        }
        // The only dict of weights is the state dict. Beside it lie metrics, a loss, or a generator's state.
        if let ([(skipped, range)], Part::StateDict, 0, false) =
            (&nested[..], self.part, depth, has_loose_weights)
        {
            let shortened = |Found { name, id }| Found { name: name[*skipped..].into(), id };
            return Ok(found.drain(range.clone()).map(shortened).collect());
        }
        Ok(found)
    }

    /// What a container holds, each under its key or position and a dot.
    fn entries(&mut self, id: Id, prefix: &str) -> Result<Vec<Found>, String> {
        let pickle = &self.file.pickle;
        let mut entry = |key: &dyn std::fmt::Display, id| {
            let name = format!("{prefix}{key}.");
            let too_many = || format!("the names in it are beyond the limit of {} MiB", MAX_NAME_BYTES >> 20);
            self.room = self.room.checked_sub(name.len()).ok_or_else(too_many)?;
            Ok(Found { name, id })
        };
        match pickle.get(id) {
            Object::List(items) => {
                items.iter().enumerate().map(|(position, &id)| entry(&position, id)).collect()
            }
            Object::Dict(items) => {
                let entries =
                    items.as_chunks().0.iter().enumerate().map(|(position, &[key, id])| {
                        match pickle.get(key) {
                            Object::Text(key) => entry(key, id),
                            Object::Integer(key) => entry(key, id),
                            _ => entry(&format!("?{position}"), id),
                        }
                    });
                entries.collect()
            }
            _ => Ok(Vec::new()),
        }
    }
}
