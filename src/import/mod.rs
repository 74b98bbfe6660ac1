//! Models from the files of other frameworks.

mod keys;
mod onnx;
mod torch;

use std::path::{Path, PathBuf};
use std::str::FromStr;

pub(crate) use self::torch::StateDict;
use crate::error::{Error, Result, choose};
use crate::files::checkpoint::{self, Part};
use crate::files::{self, Content, Tensors};
use crate::{Arrays, Model};

/// How to read a model from a file, where the file alone does not say.
///
/// Nothing is guessed: a model whose file leaves something open refuses the calls that would depend on it. An option
/// that contradicts what the file records is an error.
///
/// ```no_run
/// use wavefold::{Import, Nonlinearity};
///
/// let model = Import::new()
///     .module("encoder.rnn")
///     .batch_first(true)
///     .nonlinearity(Nonlinearity::Relu)
///     .open("model.safetensors")?;
/// # Ok::<(), wavefold::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Import {
    module: Option<String>,
    batch_first: Option<bool>,
    nonlinearity: Option<Nonlinearity>,
    ragged: bool,
    /// The name and shape of each input of an example call.
    example: Vec<(String, Vec<usize>)>,
}

/// A model, with what the command line needs to know of its file.
pub struct Imported {
    /// What [`Import::open`] returns.
    pub model: Model,
    /// The other files that an ONNX graph's weights came from.
    pub external_files: Vec<PathBuf>,
    /// Those of a state dict's module.
    pub hidden_size_and_depth: Option<(usize, usize)>,
}

impl Model {
    /// Reads an ONNX graph, or the state dict of one `torch.nn.LSTM`, `GRU`, `RNN`, cell or
    /// [`Stack`](crate::models::Stack), saved as safetensors or by `torch.save`. The content tells which,
    /// whatever the file's name.
    ///
    /// PyTorch's state dicts record neither where the batch is nor an RNN's activation. Such a model lists its inputs
    /// and weights, but a batched call needs [`Import::batch_first`], and an RNN [`Import::nonlinearity`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Import::new().open(path)
    }
}

impl Import {
    /// No options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes one recurrent module from a state dict that also holds other tensors, by the whole prefix of its keys
    /// without the last dot.
    pub fn module(self, prefix: impl Into<String>) -> Self {
        Self { module: Some(prefix.into()), ..self }
    }

    /// Says whether a state dict's `input` and `output` are `[batch, length, width]` or `[length, batch, width]`.
    /// States keep their layers first.
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self { batch_first: Some(batch_first), ..self }
    }

    /// Sets the activation of a `torch.nn.RNN`, which its state dict does not record.
    pub fn nonlinearity(self, nonlinearity: Nonlinearity) -> Self {
        Self { nonlinearity: Some(nonlinearity), ..self }
    }

    /// Gives a state dict the input `lengths` `[batch]`, as [`Stack::ragged`](crate::models::Stack::ragged) does.
    pub fn ragged(self, ragged: bool) -> Self {
        Self { ragged, ..self }
    }

    /// Settles what the file leaves open from the names and shapes of one call's inputs. A state dict becomes ragged
    /// if they include `lengths`, takes resets if they include `reset`, and has no batch dimension if `input` has none.
    pub fn inputs_like(self, inputs: &Arrays) -> Self {
        let example = inputs.iter().map(|(name, array)| (name.into(), array.shape().into())).collect();
        Self { example, ..self }
    }

    /// Reads the model. An option that does not apply to it is an error.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Model> {
        Ok(self.read(path.as_ref())?.model)
    }

    /// Reads the model from what its file holds. An ONNX graph must have its weights within it.
    ///
    /// A problem is an [`Error::File`] whose path is `<bytes>`.
    pub fn from_bytes(&self, bytes: &[u8]) -> Result<Model> {
        let imported = files::read_from(bytes, bytes.len() as u64).and_then(|file| self.decode(file, None));
        Ok(imported.map_err(|problem| Error::file(Path::new("<bytes>"), problem))?.model)
    }

    pub(crate) fn read(&self, path: &Path) -> Result<Imported> {
        let imported = files::read(path).and_then(|file| self.decode(file, Some(path)));
        imported.map_err(|problem| Error::file(path, problem))
    }

    fn decode(&self, (content, bytes): (Content, Vec<u8>), path: Option<&Path>) -> Result<Imported, String> {
        match content {
            Content::Safetensors => torch::read(&Tensors::parse(&bytes)?, self),
            Content::Checkpoint => torch::read(&checkpoint::convert(&bytes, Part::StateDict)?.tensors()?, self),
            Content::Onnx => {
                self.refuse_state_dict_options()?;
                onnx::read(bytes, path, &self.example)
            }
            Content::Npy | Content::Npz => {
                Err("this file holds NumPy arrays, but a model must be safetensors or ONNX, or a PyTorch checkpoint".into())
            }
        }
    }

    /// The shape of an input in the example call.
    fn example_shape(&self, name: &str) -> Option<&[usize]> {
        self.example.iter().find_map(|(other, shape)| (other == name).then_some(&shape[..]))
    }

    fn refuse_state_dict_options(&self) -> Result<(), String> {
        let options = [
            ("module", self.module.is_some()),
            ("batch first", self.batch_first == Some(true)),
            ("nonlinearity", self.nonlinearity.is_some()),
            ("ragged", self.ragged),
        ];
        match options.into_iter().find(|&(_, is_set)| is_set) {
            Some((option, _)) => {
                Err(format!("the option `{option}` applies only to state dicts, and this is an ONNX graph"))
            }
            None => Ok(()),
        }
    }
}

/// The activation of a `torch.nn.RNN`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Nonlinearity {
    /// The hyperbolic tangent.
    #[default]
    Tanh,
    /// The larger of its argument and 0.
    Relu,
}

impl Nonlinearity {
    /// Every nonlinearity.
    pub const ALL: &[Self] = strum::VariantArray::VARIANTS;
}

impl FromStr for Nonlinearity {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("nonlinearity", name, Self::ALL)
    }
}
