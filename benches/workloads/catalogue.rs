//! The workloads, and the sets that they belong to.

use std::fmt;

use wavefold::models::{Direction, Kind};

/// [`Workload::suits_the_cpu`] in words.
pub const CPU_LIMITS: &str = "workloads of up to 30 GFLOP and 2^24 outputs";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Set {
    Narrow,
    Streaming,
    Cost,
    Wide,
    Beyond,
}

/// One model at one shape. It prints as the name that the filter sees.
#[derive(Clone, Copy)]
pub struct Workload {
    pub set: Set,
    pub name: &'static str,
    pub network: Network,
    pub batch: usize,
    pub hidden: usize,
    /// Of each side, for a grid.
    pub length: usize,
    pub depth: usize,
    pub input_width: usize,
    pub direction: Direction,
    pub extra: Option<Extra>,
    pub pace: Pace,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Stack(Kind),
    Dilated,
    Grid,
    MinGru,
    /// minGRU with its gates as the input.
    MinGruScan,
    Decoder,
}

/// A further input of a stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extra {
    /// From a quarter of the length to all of it.
    Lengths,
    Resets,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// One call.
    Whole,
    /// One call, with no wavefront.
    LoopOrder,
    /// One call per step, with the state carried on the device.
    StepPerCall,
}

pub fn all() -> Vec<Workload> {
    use self::Set::{Beyond, Cost, Narrow, Streaming, Wide};
    let [lstm, gru, normed] = [Kind::Lstm, Kind::Gru, Kind::LayerNormLstm].map(Network::Stack);
    let new = |set, name, network, [batch, hidden, length, depth]: [usize; 4]| Workload {
        set,
        name,
        network,
        batch,
        hidden,
        length,
        depth,
        input_width: hidden,
        direction: Direction::Forward,
        extra: None,
        pace: Pace::Whole,
    };
    let vad = new(Narrow, "vad", lstm, [1, 128, 1000, 1]);
    let speaker = new(Narrow, "speaker", lstm, [32, 256, 160, 3]).input(40);
    let policy = new(Narrow, "policy", gru, [128, 256, 128, 1]).with(Extra::Resets);
    let diarize = new(Narrow, "diarize", lstm, [32, 128, 589, 4]).input(60).going(Direction::Bidirectional);
    vec![
        vad,
        speaker,
        new(Narrow, "hydrology", lstm, [256, 128, 365, 1]).input(31),
        new(Narrow, "trading", lstm, [1, 160, 96, 3]).input(192),
        new(Narrow, "amp", lstm, [1, 18, 65536, 3]).input(1),
        new(Narrow, "denoise", gru, [1, 256, 1000, 2]),
        policy,
        diarize,
        new(Narrow, "speech", lstm, [1, 256, 200, 1]).input(640).going(Direction::Bidirectional),
        Workload { set: Streaming, pace: Pace::StepPerCall, ..vad },
        Workload { set: Cost, name: "policy-resets", ..policy },
        Workload { set: Cost, name: "speaker-ragged", ..speaker.with(Extra::Lengths) },
        Workload { set: Cost, name: "diarize-ragged", ..diarize.with(Extra::Lengths) },
        new(Wide, "codec", lstm, [1, 512, 750, 2]),
        new(Wide, "wide", lstm, [16, 768, 1024, 1]),
        new(Wide, "transducer", lstm, [64, 1024, 256, 3]).input(240).with(Extra::Lengths),
        new(Wide, "basecall", lstm, [512, 384, 1000, 5]).going(Direction::Alternating),
        new(Wide, "deep-256", lstm, [256, 256, 64, 32]),
        new(Wide, "deep-512", lstm, [256, 512, 64, 32]),
        new(Wide, "deep-1024", lstm, [256, 1024, 64, 32]),
        new(Beyond, "layer-norm-128", normed, [64, 128, 50, 20]),
        new(Beyond, "layer-norm-256", normed, [64, 256, 100, 4]),
        new(Beyond, "slstm", Network::Stack(Kind::Slstm), [16, 768, 1024, 1]),
        new(Beyond, "min-gru", Network::MinGru, [8, 512, 16384, 1]),
        new(Beyond, "min-gru-scan", Network::MinGruScan, [8, 512, 16384, 1]).input(1024),
        new(Beyond, "dilated-256", Network::Dilated, [256, 256, 50, 6]),
        new(Beyond, "dilated-512", Network::Dilated, [256, 512, 50, 6]),
        new(Beyond, "grid-256", Network::Grid, [32, 256, 10, 32]),
        new(Beyond, "grid-512", Network::Grid, [32, 512, 10, 32]),
        new(Beyond, "decoder", Network::Decoder, [1, 256, 64, 1]),
    ]
}

impl Set {
    pub fn is_small(self) -> bool {
        !matches!(self, Self::Wide | Self::Beyond)
    }

    /// The workloads of the other sets have different peers, so a mean of their speed-ups would say nothing.
    pub fn has_mean(self) -> bool {
        matches!(self, Self::Narrow | Self::Wide)
    }

    /// Its name in files and filters.
    pub fn name(self) -> &'static str {
        match self {
            Self::Narrow => "narrow",
            Self::Streaming => "streaming",
            Self::Cost => "cost",
            Self::Wide => "wide",
            Self::Beyond => "beyond",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Narrow => "Narrow networks, against cuDNN",
            Self::Streaming => "One step per call, against cuDNN; times are of all the calls",
            Self::Cost => "Resets and ragged lengths, against the same shape without them",
            Self::Wide => "Wide networks, against cuDNN",
            Self::Beyond => "Networks that cuDNN does not have",
        }
    }
}

impl Workload {
    pub const SLSTM_HEADS: usize = 12;

    fn input(self, input_width: usize) -> Self {
        Self { input_width, ..self }
    }

    fn going(self, direction: Direction) -> Self {
        Self { direction, ..self }
    }

    fn with(self, extra: Extra) -> Self {
        Self { extra: Some(extra), ..self }
    }

    /// The peer, where that is another of our own models, and its label.
    pub fn rival(self) -> Option<(Self, &'static str)> {
        match self.network {
            _ if self.set == Set::Cost => Some((Self { extra: None, ..self }, "without them")),
            Network::Grid => Some((Self { pace: Pace::LoopOrder, ..self }, "loop order")),
            Network::Decoder => Some((Self { pace: Pace::StepPerCall, ..self }, "call per step")),
            _ => None,
        }
    }

    pub fn faces_cudnn(self) -> bool {
        self.set != Set::Cost && matches!(self.network, Network::Stack(_) | Network::Dilated)
    }

    pub fn faces_a_copy(self) -> bool {
        matches!(self.network, Network::MinGru | Network::MinGruScan)
    }

    /// Whether cuDNN computes the same function, so that every row can be compared with it.
    pub fn cudnn_is_equivalent(self) -> bool {
        self.faces_cudnn()
            && matches!(self.network, Network::Stack(Kind::Lstm | Kind::Gru) | Network::Dilated)
            && self.direction != Direction::Alternating
            && self.extra != Some(Extra::Resets)
            && self.pace == Pace::Whole
    }

    /// The length of each row: evenly spread if they differ, and unsorted.
    pub fn lengths(self) -> impl Iterator<Item = usize> {
        /// A prime that divides no batch size, so that its multiples visit every row.
        const STRIDE: usize = 37;
        let spread = if self.extra == Some(Extra::Lengths) { self.length * 3 / 4 } else { 0 };
        (0..self.batch)
            .map(move |row| self.length - spread * (row * STRIDE % self.batch) / (self.batch - 1).max(1))
    }

    /// The arithmetic of the layers' products, padding aside.
    pub fn flops(self) -> f64 {
        let Self { hidden, depth, input_width, .. } = self;
        let directions = if self.direction == Direction::Bidirectional { 2 } else { 1 };
        let stack = |gates: usize, state: usize| {
            directions * gates * hidden * (input_width + (depth - 1) * directions * hidden + depth * state)
        };
        let weights_per_step = match self.network {
            Network::Stack(Kind::Gru) | Network::Decoder => stack(3, hidden),
            Network::Stack(Kind::Slstm) => stack(4, hidden / Self::SLSTM_HEADS),
            Network::Stack(_) | Network::Dilated => stack(4, hidden),
            Network::Grid => self.length * stack(2, 2 * hidden),
            Network::MinGru => stack(2, 0),
            Network::MinGruScan => 0,
        };
        2.0 * weights_per_step as f64 * self.lengths().sum::<usize>() as f64
    }

    /// Whether it is among those that two cores can time in a few minutes.
    pub fn suits_the_cpu(&self) -> bool {
        let rival = self.rival().map_or(0.0, |(rival, _)| rival.flops());
        self.flops() + rival <= 30e9 && self.batch * self.hidden * self.length <= 1 << 24
    }

    pub fn shape(self) -> String {
        format!("{}x{}x{}x{}", self.batch, self.hidden, self.length, self.depth)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.set.name(), self.name)
    }
}
