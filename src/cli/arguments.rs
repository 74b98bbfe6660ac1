//! What the command line accepts.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, ValueEnum};
use wavefold::internal::{self, DeviceChoice, Imported, bad_argument};
use wavefold::models::Kind;
use wavefold::{Arrays, Error, Import, Nonlinearity, Options, Precision, Stage, Strategy};
use wavefold_ir::join;

/// Compiles recurrent networks to fused GPU kernels, and runs them.
#[derive(Parser)]
#[command(name = "wavefold", version)]
pub enum Command {
    /// Run a model on the inputs in a file, and write its outputs to another
    Run {
        #[command(flatten)]
        call: Call,
        /// The file for all outputs, or with NAME= for one: .npz, .npy, or else safetensors; may be repeated
        #[arg(long, value_name = "[NAME=]FILE", required = true)]
        output: Vec<OsString>,
    },
    /// List a model's inputs and outputs and say how it runs, or print one stage of compiling it; needs no GPU
    Inspect(Inspect),
    /// Show where the time and memory of a call go
    Profile {
        #[command(flatten)]
        call: Call,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
        /// Also write a page with the wavefront, the roofline, the CUDA, and every strategy beside cuDNN
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// List the devices and libraries found, and how to install what is missing
    Doctor,
}

/// The arrays that a model is given.
#[derive(Args)]
pub struct Inputs {
    /// A safetensors or .npz file of inputs: for a state dict, `input` and optionally `h_0`, `c_0` and `lengths`
    #[arg(long, value_name = "FILE")]
    pub inputs: Option<PathBuf>,
    /// One input, from a .npy, .npz or safetensors file; may be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = named::<PathBuf>)]
    pub input: Vec<(String, PathBuf)>,
}

/// A model, its inputs and where to run it.
#[derive(Args)]
pub struct Call {
    /// An ONNX graph, or a state dict with a torch.nn.LSTM, GRU, RNN or one of their cells
    pub model: PathBuf,
    #[command(flatten)]
    pub inputs: Inputs,
    /// Where to run: auto (the GPU if one is usable, or else the CPU), cpu, cuda, or cuda:N for the GPU numbered N
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// Time the best few plans on the GPU and use the fastest, which is remembered for the next --tune
    #[arg(long)]
    pub tune: bool,
    /// The most threads to use on the CPU; 0 is one for each core
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub threads: usize,
    #[command(flatten)]
    pub compilation: Compilation,
}

#[derive(Args)]
pub struct Inspect {
    #[arg(help = format!("An ONNX graph, a state dict, or a library cell: {}", join(Kind::ALL, ", ")))]
    pub model: PathBuf,
    /// The stage to print, in place of the inputs and outputs
    #[arg(long, value_parser = one_of(Stage::ALL))]
    pub stage: Option<Stage>,
    /// Text, or a picture: `schedule` as svg, or `nests` as dot
    #[arg(long, value_enum, default_value_t = FormatChoice::Text, requires = "stage")]
    pub format: FormatChoice,
    /// The GPU architecture to plan for
    #[arg(long, default_value = "sm_90a")]
    pub arch: String,
    /// Batch, hidden size, length and depth [default: 64,128,50,4; a file has its own H and D]
    #[arg(long, value_name = "B,H,T,D")]
    pub shape: Option<Shape>,
    /// One run-time size to plan for; may be repeated [default: that of the inputs, or 50 for `length` and 64 for others]
    #[arg(long, value_name = "NAME=N", value_parser = named::<usize>)]
    pub size: Vec<(String, usize)>,
    #[command(flatten)]
    pub inputs: Inputs,
    #[command(flatten)]
    pub compilation: Compilation,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FormatChoice {
    Text,
    Svg,
    Dot,
}

/// The flags that every command takes.
#[derive(Args)]
pub struct Compilation {
    /// How exactly the operands of products are held on a GPU
    #[arg(long, default_value_t, value_parser = one_of(Precision::ALL))]
    pub precision: Precision,
    /// How recurrences run on a GPU
    #[arg(long, default_value_t, value_parser = one_of(Strategy::ALL))]
    pub strategy: Strategy,
    /// Do without thread block clusters, as GPUs before Hopper must
    #[arg(long)]
    no_clusters: bool,
    /// The prefix of the recurrent module's keys, if a state dict also holds other tensors
    #[arg(long, value_name = "PREFIX")]
    module: Option<String>,
    /// A state dict's input and output are [batch, length, width]
    #[arg(long)]
    batch_first: bool,
    /// A state dict's input and output are [length, batch, width]
    #[arg(long, conflicts_with = "batch_first")]
    length_first: bool,
    /// The activation of a torch.nn.RNN, which its state dict does not record
    #[arg(long, value_parser = one_of(Nonlinearity::ALL))]
    nonlinearity: Option<Nonlinearity>,
}

impl Compilation {
    pub fn import(&self) -> Import {
        let batch_first = (self.batch_first || self.length_first).then_some(self.batch_first);
        let import = batch_first.into_iter().fold(Import::new(), Import::batch_first);
        let import = self.module.iter().fold(import, Import::module);
        self.nonlinearity.into_iter().fold(import, Import::nonlinearity)
    }

    /// Reads a model's file, for a call with these inputs.
    pub fn open(&self, path: &Path, inputs: &Arrays) -> wavefold::Result<Imported> {
        let imported = internal::import(&self.import().inputs_like(inputs), path)?;
        // The library lets `batch_first(false)` pass, but the flag would seem to rearrange the graph's axes.
        if self.length_first && imported.hidden_size_and_depth.is_none() {
            return Err(bad_argument(format!(
                "{}: --length-first applies only to state dicts, and this is an ONNX graph",
                path.display()
            )));
        }
        Ok(imported)
    }

    pub fn options(&self) -> Options {
        Options::new().precision(self.precision).strategy(self.strategy).clusters(!self.no_clusters)
    }
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub batch: usize,
    pub hidden: usize,
    pub length: usize,
    pub depth: usize,
}

impl Default for Shape {
    fn default() -> Self {
        Self { batch: 64, hidden: 128, length: 50, depth: 4 }
    }
}

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = |part: &str| part.trim().parse().ok().filter(|&size| size > 0);
        match text.split(',').map(size).collect::<Vec<_>>()[..] {
            [Some(batch), Some(hidden), Some(length), Some(depth)] => {
                Ok(Self { batch, hidden, length, depth })
            }
            _ => {
                Err("expected four numbers above 0 (batch, hidden size, length, depth), such as 64,128,50,4")
            }
        }
    }
}

/// Parses `NAME=VALUE`.
fn named<T: FromStr<Err: Display>>(text: &str) -> Result<(String, T), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() && !value.is_empty() => {
            Ok((name.into(), value.parse().map_err(|error: T::Err| error.to_string())?))
        }
        _ => Err("expected a name, `=` and a value; `wavefold inspect MODEL` lists the names".into()),
    }
}

/// Parses one of the library's choices, and lists them in the help.
fn one_of<T>(choices: &[T]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: Display + FromStr<Err = Error> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(choices.iter().map(T::to_string)).try_map(|name| name.parse::<T>())
}
