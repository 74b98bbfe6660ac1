//! The stack that a PyTorch state dict describes.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::keys::Module;
use super::{Import, Imported, Nonlinearity};
use crate::files::{self, Content, Tensors};
use crate::models::{Direction, Kind, Layout, Stack};
use crate::{Array, Arrays};

/// Such layers cannot be rolled into one nest, and scheduling many more of them takes minutes.
const MAX_BIDIRECTIONAL_DEPTH: usize = 64;

/// One recurrent module, with its weights under the names that a stack gives them.
pub(crate) struct StateDict {
    pub stack: Stack,
    pub weights: Arrays,
    /// The file's key for each of those names.
    pub keys: HashMap<String, String>,
    pub ignored_tensors: Vec<String>,
}

impl StateDict {
    /// The module of a file that has been opened as a model before, if that is a state dict.
    pub fn open(path: &Path, import: &Import) -> Option<Self> {
        // A pipe cannot be read twice.
        let (content, bytes) = path.is_file().then(|| files::read(path))?.ok()?;
        (content == Content::Safetensors).then(|| read(&bytes, import))?.ok()
    }

    pub(super) fn into_imported(self) -> Result<Imported, String> {
        let model = self.stack.model(&self.weights).map_err(|error| error.to_string())?;
        Ok(Imported {
            model: model.with_keys(|name| self.keys[name].clone()),
            external_files: Vec::new(),
            ignored_tensors: self.ignored_tensors,
            hidden_size_and_depth: Some((self.stack.hidden, self.stack.depth)),
        })
    }
}

pub(super) fn read(bytes: &[u8], import: &Import) -> Result<StateDict, String> {
    let file = Tensors::parse(bytes)?;
    let module = Module::find(file.names(), import.module.as_deref())?;
    let reader = Reader { file: &file, module };
    let stack = arrange(reader.describe(import.nonlinearity)?, import);
    let has_biases = reader.module.keys.iter().any(|key| key.stem.starts_with("bias"));
    let mut weights = Arrays::new();
    for (name, parameter) in stack.parameters().map_err(|error| error.to_string())? {
        // A bias follows the matrix that it belongs to, so the file has justified its size.
        let array = match name.starts_with("bias") && !has_biases {
            true => Array::zeros(parameter.shape.clone()),
            false => reader.weight(&name)?,
        };
        parameter.check(&reader.module.key(&name), &array).map_err(|error| error.to_string())?;
        weights.insert(name, array);
    }
    let own: HashSet<_> = reader.module.keys.iter().map(|key| key.whole).collect();
    let mut ignored_tensors: Vec<String> =
        file.names().into_iter().filter(|name| !own.contains(name)).map(String::from).collect();
    ignored_tensors.sort_unstable();
    let keys = weights.iter().map(|(name, _)| (name.into(), reader.module.key(name))).collect();
    Ok(StateDict { stack: stack.biases(has_biases), weights, keys, ignored_tensors })
}

/// Adds what PyTorch decides from the arguments of the module and of each call.
fn arrange(stack: Stack, import: &Import) -> Stack {
    let lengths = import.example_shape("lengths");
    let stack = if import.ragged || lengths.is_some() { stack.ragged() } else { stack };
    stack.layout(match import.example_shape("input") {
        Some([_, _]) => Layout::Unbatched { is_length_scalar: lengths == Some(&[]) },
        _ if import.batch_first => Layout::BatchFirst,
        _ => Layout::TimeFirst,
    })
}

struct Reader<'a> {
    file: &'a Tensors<'a>,
    module: Module<'a>,
}

impl Reader<'_> {
    /// The stack that the first layer's shapes and the last layer's number imply.
    fn describe(&self, nonlinearity: Option<Nonlinearity>) -> Result<Stack, String> {
        let keys = &self.module.keys;
        let depth = keys.iter().filter_map(|key| key.layer).max().unwrap_or(0).saturating_add(1);
        let ([_, input_width], [gates, state]) = (self.matrix("weight_ih_l0")?, self.matrix("weight_hh_l0")?);
        let (stack, class) = match (gates / state, gates % state) {
            _ if keys.iter().any(|key| key.stem == "weight_hr") => {
                let [projection, hidden] = self.matrix("weight_hr_l0")?;
                (Stack::new(Kind::LstmProjected, hidden, depth).projection(projection), "an LSTM")
            }
            (4, 0) => (Stack::new(Kind::Lstm, state, depth), "an LSTM"),
            (3, 0) => (Stack::new(Kind::Gru, state, depth), "a GRU"),
            (1, 0) if nonlinearity == Some(Nonlinearity::Relu) => {
                (Stack::new(Kind::RnnRelu, state, depth), "an RNN")
            }
            (1, 0) => (Stack::new(Kind::RnnTanh, state, depth), "an RNN"),
            _ => return Err(self.unknown_cell(gates, state)),
        };
        if nonlinearity.is_some() && class != "an RNN" {
            return Err(format!("a nonlinearity applies only to a `torch.nn.RNN`, and this is {class}"));
        }
        let is_bidirectional = keys.iter().any(|key| key.is_reverse);
        if is_bidirectional && depth > MAX_BIDIRECTIONAL_DEPTH {
            return Err(format!(
                "its {depth} bidirectional layers are beyond the limit of {MAX_BIDIRECTIONAL_DEPTH}"
            ));
        }
        let direction = if is_bidirectional { Direction::Bidirectional } else { Direction::Forward };
        Ok(stack.input_width(input_width).direction(direction))
    }

    fn unknown_cell(&self, gates: usize, state: usize) -> String {
        let shape = format!("tensor `{}` has shape [{gates}, {state}]", self.module.key("weight_hh_l0"));
        // PyTorch projects only to fewer units, so this is never the shape of another cell.
        if gates.is_multiple_of(4) && gates / 4 > state {
            return format!(
                "{shape}, that of an LSTM with a projection, but {}",
                self.module.missing("weight_hr_l0")
            );
        }
        format!(
            "{shape}, but must be [4 * hidden, hidden] for an LSTM, [3 * hidden, hidden] for a GRU or square for an RNN"
        )
    }

    fn matrix(&self, parameter: &str) -> Result<[usize; 2], String> {
        let key = self.module.key(parameter);
        match self.file.shape(&key).ok_or_else(|| self.module.missing(parameter))?[..] {
            [rows, columns] if rows > 0 && columns > 0 => Ok([rows, columns]),
            ref shape => Err(format!("tensor `{key}` has shape {shape:?}, but must be a matrix")),
        }
    }

    fn weight(&self, parameter: &str) -> Result<Array, String> {
        let key = self.module.key(parameter);
        self.file.shape(&key).ok_or_else(|| self.module.missing(parameter))?;
        let array = self.file.floats(&key)?;
        if array.data().iter().any(|number| number.is_nan()) {
            return Err(format!("tensor `{key}` holds NaN: the file is damaged, or training diverged"));
        }
        Ok(array)
    }
}
