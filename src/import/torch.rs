//! The stack that a state dict describes.
//!
//! Each fact comes from the tensors, from the metadata that wavefold saves, or from the user's [`Import`]. Where two
//! of these disagree the file is refused, and what none of them says becomes one of the model's [`Doubts`].

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::keys::Module;
use super::{Import, Imported, Nonlinearity};
use crate::error::quoted_briefly;
use crate::files::checkpoint::{self, Part};
use crate::files::{self, Content, TRAINER_VERSION_KEY, Tensors};
use crate::model::{Doubts, Example, check_untransposed};
use crate::models::{Direction, Kind, Layout, Record, Stack};
use crate::{Array, Arrays};

/// Such layers cannot be rolled into one nest, and scheduling many more of them takes minutes.
const MAX_BIDIRECTIONAL_DEPTH: usize = 64;

const UNKNOWN_NONLINEARITY: &str = "the state dict does not record the RNN's activation; give `--nonlinearity tanh` \
    or `relu` (`nonlinearity` in Python, Rust and C)";
const UNKNOWN_ORDER: &str = "the state dict does not record whether the batch or the length comes first; give \
    `--batch-first` or `--length-first` (`batch_first` true or false in Python and Rust, `order` in C)";
const UNKNOWN_ROWS: &str = "the rows of a cell's two-dimensional input could be a batch or the steps of a sequence; \
    give [1, batch, width] or [length, 1, width], with `--length-first` (`batch_first` false in Python and Rust)";

/// One recurrent module, with its weights under the names that a stack gives them.
pub(crate) struct StateDict {
    pub stack: Stack,
    pub weights: Arrays,
    /// The file's key for each of those names.
    pub keys: HashMap<String, String>,
    /// The file's other tensors, in order of name.
    pub ignored_tensors: Vec<String>,
}

impl StateDict {
    /// The module of a file that has been opened as a model before, if that is a state dict which runs its layers as
    /// PyTorch would.
    pub fn open(path: &Path, import: &Import) -> Option<Self> {
        // A pipe cannot be read twice.
        let (content, bytes) = path.is_file().then(|| files::read(path))?.ok()?;
        let read = |file: Tensors| Reader::new(&file, import)?.state_dict();
        let dict = match content {
            Content::Safetensors => Tensors::parse(&bytes).and_then(read).ok()?,
            Content::Checkpoint => {
                checkpoint::convert(&bytes, Part::StateDict).ok()?.tensors().and_then(read).ok()?
            }
            _ => return None,
        };
        let has_pytorchs_direction =
            matches!(dict.stack.direction, Direction::Forward | Direction::Bidirectional);
        (has_pytorchs_direction && !dict.stack.has_resets).then_some(dict)
    }
}

pub(super) fn read(file: &Tensors, import: &Import) -> Result<Imported, String> {
    let reader = Reader::new(file, import)?;
    let dict = reader.state_dict()?;
    reader.refuse_ignored(&dict)?;
    let StateDict { stack, weights, keys, .. } = dict;

    let doubts = reader.doubts(&stack);
    let record = Record {
        cell: doubts.cell.is_none().then_some(stack.kind),
        direction: Some(stack.direction),
        batch_first: reader.batch_first,
    };
    let model = stack.model(&weights).map_err(|error| error.to_string())?;
    let model = if doubts.cell.is_some() { model.with_name("rnn") } else { model };
    let model = model.with_keys(|name| keys[name].clone(), record.to_metadata(reader.module.prefix));
    Ok(Imported {
        model: model.with_doubts(doubts),
        external_files: Vec::new(),
        hidden_size_and_depth: Some((stack.hidden, stack.depth)),
    })
}

struct Reader<'a> {
    file: &'a Tensors<'a>,
    import: &'a Import,
    module: Module<'a>,
    recorded: Record,
    /// As it is given or recorded.
    batch_first: Option<bool>,
}

impl<'a> Reader<'a> {
    fn new(file: &'a Tensors<'a>, import: &'a Import) -> Result<Self, String> {
        if file.shape(TRAINER_VERSION_KEY).is_some() {
            return Err(
                "this is a trainer's file; `resume` it, and save the `state_dict` of its model".into()
            );
        }
        check_untransposed(&file.metadata).map_err(|error| error.to_string())?;
        let module = Module::find(file.names(), import.module.as_deref())?;
        module.keys.iter().try_for_each(|key| file.check_readable(key.whole))?;
        let recorded = Record::read(&file.metadata, module.prefix)?;
        let order = |batch_first| if batch_first { "batch first" } else { "length first" };
        match (import.batch_first, recorded.batch_first) {
            (Some(given), Some(recorded)) if given != recorded => {
                Err(format!("{} was asked for, but the file records {}", order(given), order(recorded)))
            }
            (given, _) => {
                Ok(Self { file, import, module, recorded, batch_first: given.or(recorded.batch_first) })
            }
        }
    }

    fn state_dict(&self) -> Result<StateDict, String> {
        let (stack, has_biases) = (self.arrange(self.describe()?), self.module.has_stem("bias"));
        let mut weights = Arrays::new();
        for (name, parameter) in stack.parameters().map_err(|error| error.to_string())? {
            // A bias follows the matrix that it belongs to, so the file has justified its size.
            let array = match name.starts_with("bias") && !has_biases {
                true => Array::zeros(parameter.shape.clone()),
                false => self.weight(&name)?,
            };
            parameter.check(&self.module.key(&name), &array).map_err(|error| error.to_string())?;
            weights.insert(name, array);
        }
        let keys: HashMap<_, _> =
            weights.iter().map(|(name, _)| (name.into(), self.module.key(name))).collect();
        let used: HashSet<_> = keys.values().map(String::as_str).collect();
        let mut ignored_tensors: Vec<String> =
            self.file.names().into_iter().filter(|name| !used.contains(name)).map(String::from).collect();
        ignored_tensors.sort_unstable();
        Ok(StateDict { stack: stack.biases(has_biases), weights, keys, ignored_tensors })
    }

    /// Naming the module excuses the tensors around it, but never one of its own.
    fn refuse_ignored(&self, dict: &StateDict) -> Result<(), String> {
        let (module, kind, ignored) = (self.module.name(), dict.stack.kind, &dict.ignored_tensors);
        let is_recorded = self.recorded.cell.is_some();
        let own: Vec<_> = ignored.iter().filter(|tensor| self.module.contains(tensor, is_recorded)).collect();
        if !own.is_empty() {
            return Err(format!(
                "module `{module}` is no plain {kind}, which would not use {}; export the model to ONNX to run it",
                quoted_briefly(own.iter())
            ));
        }
        if !ignored.is_empty() && self.import.module.is_none() {
            return Err(format!(
                "the recurrent module would not use {}; export the model to ONNX to run all of it, or run that \
                 module alone with `--module {module}` (`module` in Python and Rust)",
                quoted_briefly(ignored.iter())
            ));
        }
        Ok(())
    }

    fn doubts(&self, stack: &Stack) -> Doubts {
        let is_cell_known =
            stack.kind != Kind::RnnTanh || self.import.nonlinearity.is_some() || self.recorded.cell.is_some();
        let time_axis = match stack.layout {
            Layout::Unbatched { .. } => self.module.is_cell.then_some(UNKNOWN_ROWS),
            _ => self.batch_first.is_none().then_some(UNKNOWN_ORDER),
        };
        let example = Example {
            is_batched: !matches!(stack.layout, Layout::Unbatched { .. }),
            has_lengths: self.import.ragged || self.import.example_shape("lengths").is_some(),
            has_reset: self.import.example_shape("reset").is_some(),
        };
        Doubts { cell: (!is_cell_known).then_some(UNKNOWN_NONLINEARITY), time_axis, example: Some(example) }
    }

    /// Adds what is decided by the arguments of the module and of each call.
    fn arrange(&self, stack: Stack) -> Stack {
        let lengths = self.import.example_shape("lengths");
        let stack = if self.import.ragged || lengths.is_some() { stack.ragged() } else { stack };
        let layout = match self.import.example_shape("input") {
            Some([_, _]) => Layout::Unbatched { is_length_scalar: lengths == Some(&[]) },
            _ if self.batch_first == Some(true) => Layout::BatchFirst,
            _ => Layout::TimeFirst,
        };
        // A stack takes its resets in no other layout.
        let has_resets = layout == Layout::TimeFirst && self.import.example_shape("reset").is_some();
        if has_resets { stack.resets() } else { stack }.layout(layout)
    }

    /// The stack that the first layer's tensors and the last layer's number imply.
    fn describe(&self) -> Result<Stack, String> {
        let depth = self.module.keys.iter().filter_map(|key| key.layer).max().unwrap_or(0).saturating_add(1);
        let [_, input_width] = self.dimensions("weight_ih_l0")?;
        let mut stack = self.cells(depth)?.input_width(input_width).direction(self.direction(depth)?);
        stack.kind = self.settle(stack.kind)?;
        Ok(stack)
    }

    /// Layers of the cell that the tensors show. That of a plain RNN stands for either activation.
    fn cells(&self, depth: usize) -> Result<Stack, String> {
        let has = |stem| self.module.has_stem(stem);
        if has("weight_hi") && !has("weight_hh") {
            let [heads, width, _] = self.dimensions("weight_hi_l0")?;
            return Ok(Stack::new(Kind::Slstm, heads * width, depth).heads(heads));
        }
        let [gates, state] = self.dimensions("weight_hh_l0")?;
        if has("weight_hr") {
            let [projection, hidden] = self.dimensions("weight_hr_l0")?;
            return Ok(Stack::new(Kind::LstmProjected, hidden, depth).projection(projection));
        }
        let kind = match (gates / state, gates % state) {
            (4, 0) if has("gain") => Kind::LayerNormLstm,
            (4, 0) if has("peephole") => Kind::LstmPeepholes,
            (4, 0) => Kind::Lstm,
            (3, 0) => Kind::Gru,
            (2, 0) if has("weight_hn") => Kind::GruResetFirst,
            (1, 0) => Kind::RnnTanh,
            _ => return Err(self.unknown_cell(gates, state)),
        };
        Ok(Stack::new(kind, state, depth))
    }

    /// The cell that the tensors show, with the activation that is given or recorded.
    fn settle(&self, shown: Kind) -> Result<Kind, String> {
        let is_rnn = |kind| matches!(kind, Kind::RnnTanh | Kind::RnnRelu);
        let given = self.import.nonlinearity.map(|nonlinearity| match nonlinearity {
            Nonlinearity::Tanh => Kind::RnnTanh,
            Nonlinearity::Relu => Kind::RnnRelu,
        });
        match (given, self.recorded.cell) {
            (_, Some(recorded)) if recorded != shown && !(is_rnn(recorded) && is_rnn(shown)) => {
                Err(format!("the file records the cell {recorded}, but its tensors are those of {shown}"))
            }
            (Some(_), _) if !is_rnn(shown) => {
                Err(format!("a nonlinearity applies only to a plain RNN, and this cell is {shown}"))
            }
            (Some(given), Some(recorded)) if given != recorded => {
                Err(format!("{given} was asked for, but the file records {recorded}"))
            }
            (given, recorded) => Ok(given.or(recorded).unwrap_or(shown)),
        }
    }

    fn direction(&self, depth: usize) -> Result<Direction, String> {
        let is_bidirectional = self.module.keys.iter().any(|key| key.is_reverse);
        if is_bidirectional && depth > MAX_BIDIRECTIONAL_DEPTH {
            return Err(format!(
                "its {depth} bidirectional layers are beyond the limit of {MAX_BIDIRECTIONAL_DEPTH}"
            ));
        }
        match self.recorded.direction {
            Some(recorded) if (recorded == Direction::Bidirectional) != is_bidirectional => {
                let has = if is_bidirectional { "has" } else { "has no" };
                Err(format!("the file records the direction {recorded}, but {has} `_reverse` tensors"))
            }
            Some(recorded) => Ok(recorded),
            None if is_bidirectional => Ok(Direction::Bidirectional),
            None => Ok(Direction::Forward),
        }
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

    /// The shape of a matrix, or of a block-diagonal one.
    fn dimensions<const RANK: usize>(&self, parameter: &str) -> Result<[usize; RANK], String> {
        let key = self.module.key(parameter);
        let shape = self.file.shape(&key).ok_or_else(|| self.module.missing(parameter))?;
        let wanted = if RANK == 2 { "a matrix" } else { "a matrix for each head" };
        let dimensions = shape[..].try_into().ok().filter(|_| !shape.contains(&0));
        dimensions.ok_or_else(|| format!("tensor `{key}` has shape {shape:?}, but must be {wanted}"))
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
