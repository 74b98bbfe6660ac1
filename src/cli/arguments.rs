//! What the command line accepts.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, ValueEnum};
use wavefold::models::Kind;
use wavefold::{Error, Import, Nonlinearity, Options, Precision, Stage, Strategy};
use wavefold_ir::join;

/// Compiles recurrent networks to fused GPU kernels, and runs them.
#[derive(Parser)]
#[command(name = "wavefold", version)]
pub enum Command {
    /// Run a model on the inputs in a file, and write its outputs to another
    Run {
        #[command(flatten)]
        call: Call,
        /// The safetensors file to write, with `output`, `h_n` and `c_n`
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Print one stage of compiling a model; needs no GPU
    Inspect(Inspect),
    /// Show where the time and memory of a call go
    Profile {
        #[command(flatten)]
        call: Call,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },
}

/// A model, its inputs and where to run it.
#[derive(Args)]
pub struct Call {
    /// A safetensors state dict of a one-direction torch.nn.LSTM
    pub model: PathBuf,
    /// A safetensors file with `input` [length, batch, width], and optionally `h_0` and `c_0`
    #[arg(long, value_name = "FILE")]
    pub inputs: PathBuf,
    /// Where to run
    #[arg(long, value_enum, default_value_t = DeviceChoice::Auto)]
    pub device: DeviceChoice,
    /// The most threads to use on the CPU; 0 is one for each core
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub threads: usize,
    #[command(flatten)]
    pub compilation: Compilation,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceChoice {
    /// The GPU if one is usable, and otherwise the CPU
    Auto,
    /// The CPU, in f32
    Cpu,
    /// An NVIDIA GPU
    Cuda,
}

#[derive(Args)]
pub struct Inspect {
    #[arg(help = format!("A safetensors state dict, or a library cell: {}", join(Kind::ALL, ", ")))]
    pub model: PathBuf,
    /// The stage to print
    #[arg(long, value_parser = one_of(Stage::ALL))]
    pub stage: Stage,
    /// Text, or a picture: `schedule` as svg, or `nests` as dot
    #[arg(long, value_enum, default_value_t = FormatChoice::Text)]
    pub format: FormatChoice,
    /// The GPU architecture to plan for
    #[arg(long, default_value = "sm_90a")]
    pub arch: String,
    /// Batch, hidden size, length and depth [default: 64,128,50,4; a file has its own H and D]
    #[arg(long, value_name = "B,H,T,D")]
    pub shape: Option<Shape>,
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
    /// The prefix of the module's keys, if a state dict holds several recurrent modules
    #[arg(long, value_name = "PREFIX")]
    module: Option<String>,
    /// A state dict's input and output are [batch, length, width]
    #[arg(long)]
    batch_first: bool,
    /// The activation of a torch.nn.RNN, which its state dict does not record [default: tanh]
    #[arg(long, value_parser = one_of(Nonlinearity::ALL))]
    nonlinearity: Option<Nonlinearity>,
}

impl Compilation {
    pub fn import(&self) -> Import {
        let import = Import::new().batch_first(self.batch_first);
        let import = self.module.iter().fold(import, Import::module);
        self.nonlinearity.into_iter().fold(import, Import::nonlinearity)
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

/// Parses one of the library's choices, and lists them in the help.
fn one_of<T>(choices: &[T]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: Display + FromStr<Err = Error> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(choices.iter().map(T::to_string)).try_map(|name| name.parse::<T>())
}
