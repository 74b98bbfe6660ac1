//! A model, the inputs of one call, and a way to compile it.

use std::fmt;

use wavefold::models::{Kind, Stack};
use wavefold::{Arrays, Model, Options, Precision, Strategy, internal};
use wavefold_codegen::{Command, Engine, Layout, Plan, Scope, Target};
use wavefold_ir::{ensure, join};

use super::failures::Outcome;

#[derive(Clone)]
pub struct Trial {
    pub name: String,
    pub model: Model,
    pub inputs: Arrays,
    pub precision: Precision,
    pub strategy: Strategy,
    pub clusters: bool,
    pub rank: usize,
}

/// What the warps of a resident group exchange values through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exchange {
    SharedMemory,
    Cluster,
    L2,
    BulkCopies,
}

impl Exchange {
    /// A small size that has layouts of this kind.
    pub fn hidden_size(self) -> usize {
        match self {
            Self::SharedMemory => 20,
            Self::Cluster | Self::L2 => 70,
            Self::BulkCopies => 100,
        }
    }
}

/// Some facts that a layout must have. Those that are `None` or false are left open.
#[derive(Clone, Copy)]
pub struct Way {
    pub generator: Option<&'static str>,
    pub exchange: Option<Scope>,
    pub engine: Option<Engine>,
    pub tile_rows: Option<usize>,
    pub subtiles: Option<usize>,
    pub block_units: Option<usize>,
    pub split_k: Option<usize>,
    pub has_pre_tiled_operands: bool,
    pub follows_index_maps: bool,
    pub is_rewritten: bool,
    pub rescales: Option<bool>,
    pub scatters: Option<bool>,
    pub has_heads_apart: bool,
}

pub const ANY: Way = Way {
    generator: None,
    exchange: None,
    engine: None,
    tile_rows: None,
    subtiles: None,
    block_units: None,
    split_k: None,
    has_pre_tiled_operands: false,
    follows_index_maps: false,
    is_rewritten: false,
    rescales: None,
    scatters: None,
    has_heads_apart: false,
};

impl Way {
    pub const fn through(self, exchange: Exchange) -> Self {
        let scope = match exchange {
            Exchange::SharedMemory => Scope::OneBlock,
            Exchange::Cluster => Scope::Cluster,
            Exchange::L2 => Scope::ThroughL2,
            Exchange::BulkCopies => Scope::Copied,
        };
        Self { exchange: Some(scope), ..self }
    }

    pub const fn by(self, engine: Engine) -> Self {
        Self { engine: Some(engine), ..self }
    }

    pub const fn rows(self, rows: usize) -> Self {
        Self { tile_rows: Some(rows), ..self }
    }

    pub const fn subtiles(self, count: usize) -> Self {
        Self { subtiles: Some(count), ..self }
    }

    pub const fn split_k(self, parts: usize) -> Self {
        Self { split_k: Some(parts), ..self }
    }

    pub const fn rescaled(self) -> Self {
        Self { rescales: Some(true), ..self }
    }

    pub const fn scattered(self) -> Self {
        Self { scatters: Some(true), ..self }
    }

    pub const fn gathered(self) -> Self {
        Self { scatters: Some(false), ..self }
    }

    pub fn holds_for(&self, layout: &Layout) -> bool {
        fn agrees<T: PartialEq>(wanted: Option<T>, found: Option<T>) -> bool {
            wanted.is_none() || wanted == found
        }
        agrees(self.generator, Some(layout.generator))
            && agrees(self.exchange, layout.exchange)
            && agrees(self.engine, layout.engine)
            && agrees(self.tile_rows, layout.tile_rows)
            && agrees(self.subtiles, layout.subtiles)
            && agrees(self.block_units, layout.block_units)
            && agrees(self.split_k, layout.split_k)
            && (layout.has_pre_tiled_operands || !self.has_pre_tiled_operands)
            && (layout.follows_index_maps || !self.follows_index_maps)
            && (layout.is_rewritten || !self.is_rewritten)
            && agrees(self.rescales, Some(layout.rescales))
            && agrees(self.scatters, Some(layout.scatters))
            && (layout.heads > Some(1) || !self.has_heads_apart)
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = [
            self.generator.map(str::to_owned),
            self.exchange.map(|scope| format!("{scope:?}")),
            self.engine.map(|engine| format!("by {engine:?}")),
            self.tile_rows.map(|count| format!("{count} rows")),
            self.subtiles.map(|count| format!("{count} sub-tiles")),
            self.block_units.map(|count| format!("{count} units")),
            self.split_k.map(|count| format!("split in {count}")),
            self.has_pre_tiled_operands.then(|| "pre-tiled".into()),
            self.follows_index_maps.then(|| "through index maps".into()),
            self.is_rewritten.then(|| "rewritten".into()),
            self.rescales.map(|rescales| if rescales { "rescaled" } else { "unscaled" }.into()),
            self.scatters.map(|scatters| if scatters { "scattered" } else { "gathered" }.into()),
            self.has_heads_apart.then(|| "heads apart".into()),
        ];
        f.write_str(&join(facts.into_iter().flatten(), ", "))
    }
}

impl Trial {
    /// Resident, in f32.
    pub fn new(name: impl Into<String>, (model, inputs): (Model, Arrays)) -> Self {
        let (precision, strategy) = (Precision::F32, Strategy::Resident);
        Self { name: name.into(), model, inputs, precision, strategy, clusters: true, rank: 0 }
    }

    pub fn of_stack(stack: &Stack, batch: usize, length: usize) -> Self {
        let model = stack.model(&stack.random_weights(1).unwrap()).unwrap();
        Self::new(model.name().to_owned(), (model, stack.random_inputs(batch, length, 2).unwrap()))
    }

    /// The shape is batch, hidden size, length and depth.
    pub fn of_kind(kind: Kind, [batch, hidden, length, depth]: [usize; 4]) -> Self {
        Self::of_stack(&Stack::new(kind, hidden, depth), batch, length)
    }

    pub fn precision(&self, precision: Precision) -> Self {
        Self { precision, ..self.clone() }
    }

    pub fn strategy(&self, strategy: Strategy) -> Self {
        Self { strategy, ..self.clone() }
    }

    /// With the best layout of this kind, whatever the cost model thinks of it.
    pub fn laid_out(&self, target: &Target, exchange: Exchange, tensor_cores: bool) -> Self {
        self.laid_out_so(target, exchange, ANY.by(if tensor_cores { Engine::Warp } else { Engine::Fma }))
    }

    /// With the best layout that has this exchange, and the facts of a way.
    pub fn laid_out_so(&self, target: &Target, exchange: Exchange, way: Way) -> Self {
        let (trial, way) =
            (Self { clusters: exchange != Exchange::L2, ..self.clone() }, way.through(exchange));
        trial.run_so(target, way).unwrap_or_else(|| panic!("no layout runs {self} {way}"))
    }

    /// With the best rank at which its last recurrence runs in this way, if there is one.
    pub fn run_so(&self, target: &Target, way: Way) -> Option<Self> {
        self.run_in_first_of(target, [way])
    }

    /// The same for the first of some ways that has one.
    pub fn run_in_first_of(&self, target: &Target, ways: impl IntoIterator<Item = Way>) -> Option<Self> {
        let ranking =
            internal::rankings(&self.model, &self.options(), target, &self.inputs).unwrap().pop()?;
        let rank_of =
            |way: Way| Some((way, ranking.iter().position(|ranked| way.holds_for(&ranked.layout()))?));
        let (way, rank) = ways.into_iter().find_map(rank_of)?;
        Some(Self { name: format!("{} {way}", self.name), rank, ..self.clone() })
    }

    /// The name of the generator that runs each recurrence.
    pub fn recurrences(&self, target: &Target) -> wavefold::Result<Vec<&'static str>> {
        let plan = self.plan(target)?;
        Ok(plan
            .work()
            .into_iter()
            .filter(|work| work.is_recurrent)
            .map(|work| work.layout.generator)
            .collect())
    }

    pub fn options(&self) -> Options {
        let options = Options::new().precision(self.precision).strategy(self.strategy);
        internal::with_rank(options.clusters(self.clusters), self.rank)
    }

    pub fn plan(&self, target: &Target) -> wavefold::Result<Plan> {
        internal::plan(&self.model, &self.options(), target, &self.inputs)
    }

    /// The kernels and library calls of the call.
    pub fn launches(&self, target: &Target) -> Outcome<usize> {
        let commands = self.plan(target)?.commands(&internal::bind(&self.model, &self.inputs)?);
        Ok(commands.iter().map(|command| command.launches()).sum())
    }

    /// Fails unless there are more layers than run at once, and more steps than one launch takes.
    pub fn takes_passes_and_chunks(&self, target: &Target) -> Outcome {
        let plan = self.plan(target)?;
        if plan.protocols().iter().all(|protocol| protocol.layers.len() <= protocol.groups) {
            return Err("all layers run at once".into());
        }
        // A resident launch gets its count of tiles, its first tile, its first step and its steps.
        let starts_late = |command: &Command| match command {
            Command::Launch(launch) => matches!(launch.integers[..], [_, _, step, _] if step > 0),
            _ => false,
        };
        let commands = plan.commands(&internal::bind(&self.model, &self.inputs)?);
        if commands.iter().any(starts_late) { Ok(()) } else { Err("all steps are one chunk".into()) }
    }

    /// Fails unless these outputs keep the precision's promise, or are as close as the model's rounding allows.
    pub fn compare(&self, outputs: &Arrays) -> Result<(), String> {
        let exact = self.model.interpret(&self.inputs).unwrap();
        let (error, promise) = (outputs.relative_error(&exact), self.precision.tolerance());
        // The interpreter is slow, so it runs again only if it matters.
        if error <= promise {
            return Ok(());
        }
        let rounded = self.model.interpret_rounded(&self.inputs, self.precision).unwrap();
        let allowed = promise.max(3.0 * rounded.relative_error(&exact));
        let errors = exact.iter().map(|(name, want)| {
            format!("{name} {:.1e}", outputs.get(name).map_or(f64::INFINITY, |got| got.relative_error(want)))
        });
        ensure!(
            error.is_finite() && error <= allowed,
            "off by {}; {allowed:.1e} is allowed",
            join(errors, ", ")
        );
        Ok(())
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shapes = self.inputs.iter().take(2).map(|(name, array)| format!("{name}{:?}", array.shape()));
        write!(f, "{} ({}) {} {}", self.name, join(shapes, " "), self.precision, self.strategy)?;
        if self.strategy == Strategy::Resident || self.rank > 0 {
            write!(f, " rank {}{}", self.rank, if self.clusters { "" } else { " no-clusters" })?;
        }
        Ok(())
    }
}
