//! Finds the recurrent modules of a state dict by the names of their tensors.

use std::collections::BTreeSet;

use crate::error::quoted_briefly;

/// The stems that mark a recurrent module.
const MATRICES: [&str; 3] = ["weight_ih", "weight_hh", "weight_hr"];
/// The other stems of PyTorch's cells, and of the library's.
const OTHER_STEMS: [&str; 15] = [
    "bias_ih",
    "bias_hh",
    "peephole_i",
    "peephole_f",
    "peephole_o",
    "weight_hn",
    "bias_hn",
    "gain_ih",
    "gain_hh",
    "gain_c",
    "bias_c",
    "weight_hi",
    "weight_hf",
    "weight_hz",
    "weight_ho",
];
/// What pruning, weight dropout, weight norm and parametrizations add to a name, to store what it is computed from.
const SOURCES: [&str; 8] = ["_orig", "_mask", "_raw", "_g", "_v", ".original", ".original0", ".original1"];

/// The name of a parameter: `{prefix}{stem}`, then `_l{layer}` unless it is a cell's, and perhaps `_reverse`.
pub(super) struct Key<'a> {
    pub whole: &'a str,
    prefix: &'a str,
    pub stem: &'a str,
    pub layer: Option<usize>,
    pub is_reverse: bool,
    /// Whether the tensor is only something that the parameter is computed from.
    is_source: bool,
}

impl<'a> Key<'a> {
    fn parse(whole: &'a str) -> Option<Self> {
        let stems = MATRICES.iter().chain(&OTHER_STEMS);
        let (start, stem) = stems.filter_map(|&stem| Some((whole.rfind(stem)?, stem))).max()?;
        let (prefix, rest) = (&whole[..start], &whole[start + stem.len()..]);
        let plain = SOURCES.iter().find_map(|suffix| rest.strip_suffix(suffix));
        let prefix = plain.and(prefix.strip_suffix("parametrizations.")).unwrap_or(prefix);
        let rest = plain.unwrap_or(rest);
        let forward = rest.strip_suffix("_reverse");
        let layer = match forward.unwrap_or(rest).strip_prefix("_l") {
            Some(digits) if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                Some(digits.parse().unwrap_or(usize::MAX))
            }
            None if rest.is_empty() => None,
            _ => return None,
        };
        Some(Self { whole, prefix, stem, layer, is_reverse: forward.is_some(), is_source: plain.is_some() })
    }
}

/// The keys of one recurrent module.
pub(super) struct Module<'a> {
    pub prefix: &'a str,
    pub keys: Vec<Key<'a>>,
    pub is_cell: bool,
}

impl<'a> Module<'a> {
    /// The module called `wanted`, or else the only one.
    pub fn find(mut names: Vec<&'a str>, wanted: Option<&str>) -> Result<Self, String> {
        names.sort_unstable();
        let mut keys: Vec<_> = names.into_iter().filter_map(Key::parse).collect();
        let prefix = choose_prefix(&keys, wanted)?;
        keys.retain(|key| key.prefix == prefix);
        let cell = keys.iter().find(|key| key.layer.is_none());
        if let (Some(cell), Some(layer)) = (cell, keys.iter().find(|key| key.layer.is_some())) {
            let (cell, layer) = (cell.whole, layer.whole);
            return Err(format!("one module has both a cell's `{cell}` and a layer's `{layer}`"));
        }
        Ok(Self { prefix, is_cell: cell.is_some(), keys })
    }

    pub fn name(&self) -> &str {
        module_name(self.prefix)
    }

    pub fn has_stem(&self, start: &str) -> bool {
        self.keys.iter().any(|key| key.stem.starts_with(start))
    }

    /// Whether a tensor of the file is a part of this module, and not of what surrounds it. `is_recorded` says that
    /// wavefold saved the module as a stack of its library.
    pub fn contains(&self, tensor: &str, is_recorded: bool) -> bool {
        // The PyTorch module that has these parameters. With no dot it is the whole model.
        let owner = &self.prefix[..self.prefix.rfind('.').map_or(0, |dot| dot + 1)];
        match Key::parse(tensor) {
            Some(key) if key.prefix == self.prefix => true,
            // Another cell of the same owner, as `back_weight_ih` is beside `forth_weight_ih`.
            Some(_) if owner != self.prefix => false,
            // The weights of a model lie beside those of a stack that it gave no name.
            _ if is_recorded && owner.is_empty() => false,
            _ => tensor.starts_with(owner),
        }
    }

    /// The file's name for a parameter of a stack, such as `weight_ih_l0`.
    pub fn key(&self, parameter: &str) -> String {
        let name = parameter.strip_suffix("_l0").filter(|_| self.is_cell).unwrap_or(parameter);
        format!("{}{name}", self.prefix)
    }

    /// The complaint about a parameter that the file lacks.
    pub fn missing(&self, parameter: &str) -> String {
        let key = self.key(parameter);
        let is_its_source = |other: &&Key| other.is_source && other.whole.contains(&key[self.prefix.len()..]);
        match self.keys.iter().find(is_its_source) {
            Some(Key { whole, .. }) => format!(
                "tensor `{key}` is missing, and `{whole}` is only what it is computed from; remove the pruning, \
                 weight norm or parametrization from the module before saving it"
            ),
            None => format!("tensor `{key}` is missing"),
        }
    }
}

/// As `--module` takes it.
fn module_name(prefix: &str) -> &str {
    if prefix.is_empty() { "\"\"" } else { prefix.strip_suffix('.').unwrap_or(prefix) }
}

fn choose_prefix<'a>(keys: &[Key<'a>], wanted: Option<&str>) -> Result<&'a str, String> {
    let weights = keys.iter().filter(|key| MATRICES.contains(&key.stem));
    let prefixes = Vec::from_iter(weights.map(|key| key.prefix).collect::<BTreeSet<_>>());
    let names = quoted_briefly(prefixes.iter().map(|prefix| module_name(prefix)));
    match (&prefixes[..], wanted) {
        ([], _) => {
            Err("found no recurrent module: no tensor has a name like `weight_ih_l0` or `weight_ih`, as \
                        those of `torch.nn.LSTM`, `GRU`, `RNN` and their cells do unless they are quantised"
                .into())
        }
        ([only], None) => Ok(only),
        (_, None) => Err(format!(
            "the file holds several recurrent modules: {names}; choose one with `--module` (`module` in Python and \
             Rust), or export the model to ONNX to run all of it"
        )),
        (_, Some(wanted)) => {
            let found = prefixes.iter().find(|&&prefix| prefix.strip_suffix('.') == Some(wanted));
            let found = found.or_else(|| prefixes.iter().find(|&&prefix| prefix == wanted)).copied();
            let held = if prefixes == [""] { "one without a prefix, so name none" } else { &names };
            found.ok_or_else(|| format!("found no recurrent module `{wanted}`; the file holds {held}"))
        }
    }
}
