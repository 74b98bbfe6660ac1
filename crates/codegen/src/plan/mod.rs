//! The fourth level: kernels, memory and launches for one target.

mod choice;
mod commands;
mod print;

use std::collections::BTreeSet;
use std::sync::Arc;

pub(crate) use choice::Ways;
pub use commands::{Command, Launch, LibraryProduct};
use wavefold_ir::nests::{BufferId, LinearScan, NestId};
use wavefold_ir::schedule::{Schedule, Stage, Wavefront};
use wavefold_ir::{Arena, Extent, Precision, Sizes, Verify, id};

use self::choice::{Decisions, Way, is_recurrent};
use crate::fused::{self, Fused, Fusion};
use crate::homes::Homes;
use crate::linear::{self, Linear};
use crate::resident::{self, Resident};
use crate::stepped::{self, Stepped};
use crate::totals::{self, Totals};
use crate::warpgroups::Instruction;
use crate::{Kernel, Ranges, Target};

id!(
    /// A kernel of a plan.
    KernelId, "k"
);
id!(
    /// Memory that a plan adds to the schedule's buffers.
    ScratchId, "s"
);

/// The length that plans are tuned for. They never see the real one, so that it cannot cause a recompilation.
const TYPICAL_LENGTH: usize = 64;

/// How recurrences are run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// Whichever the cost model prefers: one of the next two or, for linear carries, a scan parallel over time.
    Auto,
    /// One launch whose weights stay on chip.
    Resident,
    /// One generated launch per hyperplane.
    Stepped,
    /// cuBLAS and one elementwise kernel per hyperplane.
    LibraryFused,
    /// cuBLAS and one kernel per elementwise operation.
    LibraryUnfused,
}

/// The choices that a plan is made under.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Request {
    /// The user's name for the model.
    pub name: String,
    pub target: Target,
    pub precision: Precision,
    pub strategy: Strategy,
    /// Runs each recurrence in the way that the cost model ranks here; 0 is its favourite.
    pub rank: usize,
}

/// One way to run a recurrence.
#[derive(Clone, Debug)]
pub struct Alternative {
    /// Its shape, in one line.
    pub about: String,
    /// What the cost model expects at the plan's typical sizes.
    pub estimate_us: f64,
}

/// Memory that kernels address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Storage {
    Buffer(BufferId),
    Scratch(ScratchId),
}

/// Memory of the plan's own. It starts as zeros.
#[derive(Clone, Debug)]
pub struct Scratch {
    pub(crate) name: String,
    pub(crate) pointer: &'static str,
    bytes: usize,
    /// There are `bytes` for each point of these.
    repeats: Vec<Extent>,
    /// And for each tile of this height among the points of these.
    tiles: (usize, Vec<Extent>),
    most_tiles: usize,
    holds_weights: bool,
}

/// Everything needed to run a schedule on one kind of GPU, at any sizes.
#[derive(Clone, Debug)]
pub struct Plan {
    schedule: Arc<Schedule>,
    request: Request,
    /// The sizes that it was tuned for.
    sizes: Sizes,
    /// Its kernels.
    pub kernels: Arena<KernelId, Kernel>,
    scratch: Arena<ScratchId, Scratch>,
    instructions: BTreeSet<Instruction>,
    prepare: Vec<Work>,
    packing: Vec<Launch>,
    run: Vec<Work>,
    constant: Arena<BufferId, bool>,
    homes: Homes,
}

/// How one stage of the schedule runs.
#[derive(Clone, Debug)]
enum Work {
    /// With the reason why a recurrence is not resident.
    Stepped(Stepped, Option<String>),
    /// With what runs instead in calls of up to so many steps.
    Resident(Box<Resident>, Option<(Stepped, usize)>),
    Linear(Linear),
    Totals(Totals),
    Fused(Fused),
    /// A fused kernel does this stage's work too.
    Enclosed,
    Loop(Extent, Vec<Work>),
}

/// A plan in the making, which the generators add to.
pub(crate) struct Draft<'a> {
    pub schedule: &'a Schedule,
    pub ranges: &'a Ranges,
    pub request: &'a Request,
    pub sizes: Sizes,
    pub constant: Arena<BufferId, bool>,
    pub homes: Homes,
    /// The recurrences that run parallel over time.
    scans: Vec<LinearScan>,
    decisions: Decisions,
    /// False while planning the work that computes weights, which comes before they are packed.
    pub weights_are_ready: bool,
    pub kernels: Arena<KernelId, Kernel>,
    pub scratch: Arena<ScratchId, Scratch>,
    pub packing: Vec<Launch>,
    pub instructions: BTreeSet<Instruction>,
}

/// Plans a schedule for calls like one with these sizes, or says why the strategy asked for is impossible.
pub fn plan(
    schedule: &Arc<Schedule>,
    ranges: &Ranges,
    request: &Request,
    sizes: &Sizes,
) -> Result<Plan, String> {
    let given = Draft::new(schedule, ranges, request, sizes);
    let separated = (request.strategy == Strategy::Auto).then(|| linear::separate(&given)).flatten();
    let derive = |derived: Schedule| (given.ranges.of(&derived.nests), Arc::new(derived));
    let ((ranges, schedule), scans) = separated.map_or_else(
        || ((ranges.clone(), schedule.clone()), Vec::new()),
        |(schedule, scans)| (derive(schedule), scans),
    );
    let (apart, Decisions { ranks, mut ways }) =
        choice::separate(&Draft { ranges: &ranges, ..given.of(&schedule) });
    let (ranges, schedule) = apart.map_or((ranges, schedule), derive);
    let (empty, mut fused) = (Draft { ranges: &ranges, ..given.of(&schedule) }, Vec::new());
    if schedule.nests.is_gradient {
        // They were laid out before it was known which buffers are narrow.
        ways.clear();
        for (position, fusion) in choice::fusions(&empty, &schedule.run) {
            fused.extend(fusion.neighbours.into_iter().chain([schedule.run[position].members()[0].nest]));
        }
    }
    let mut generate = |careless: &[NestId]| {
        let homes = Homes::new(&schedule, request.precision, &fused, careless);
        let decisions = Decisions { ranks: ranks.clone(), ways: std::mem::take(&mut ways) };
        Draft { scans: scans.clone(), decisions, homes, ..empty.of(&schedule) }.finish(schedule.clone())
    };
    // Whether a nest may store its results where it reads shows only once it is planned.
    let (mut careless, mut plan) = (Vec::new(), generate(&[])?);
    while let found @ [_, ..] = &plan.careless_overwriters()[..] {
        careless.extend(found);
        plan = generate(&careless)?;
    }
    Ok(plan.verified_after("plan"))
}

/// For each recurrence of a schedule, the ways that [`Request::rank`] chooses among, in order.
pub fn alternatives(
    schedule: &Schedule,
    ranges: &Ranges,
    request: &Request,
    sizes: &Sizes,
) -> Vec<Vec<Alternative>> {
    choice::alternatives(&Draft::new(schedule, ranges, request, sizes))
}

/// The product of some extents; saturates instead of overflowing.
pub(crate) fn points<'e>(extents: impl IntoIterator<Item = &'e Extent>, sizes: &Sizes) -> usize {
    extents.into_iter().map(|extent| extent.get(sizes)).fold(1, usize::saturating_mul)
}

/// The sizes that a plan depends on: these, but with every length of a recurrence a typical one.
pub fn typical_sizes(schedule: &Schedule, sizes: &Sizes) -> Sizes {
    with_lengths(schedule, sizes, TYPICAL_LENGTH)
}

/// The sizes, with this length for every recurrence. A batch that is only summed over, as for a loss, keeps its size.
pub(crate) fn with_lengths(schedule: &Schedule, sizes: &Sizes, length: usize) -> Sizes {
    let (mut typical, formulas) = (sizes.clone(), &schedule.nests.formulas);
    // Each size of each nest, with whether that steps through it, and whether it is a recurrence with products.
    let mut uses = BTreeSet::new();
    for member in schedule.run.iter().flat_map(Stage::members) {
        let nest = &schedule.nests.nests[member.nest];
        let is_heavy = member.sweep.is_some() && nest.products().next().is_some();
        for (axis, about) in nest.axes.iter().enumerate() {
            let Extent::Named(size) = about.extent else { continue };
            let is_stepped = member.normal[axis] != 0 || member.bound.contains(&axis);
            uses.extend(formulas.origins(size).into_iter().map(|origin| (origin, is_stepped, is_heavy)));
        }
    }
    for &(size, is_stepped, is_heavy) in &uses {
        if is_stepped && (is_heavy || !uses.contains(&(size, false, true))) {
            typical[size] = length;
        }
    }
    formulas.apply(&mut typical);
    typical.map(|&size| size.max(1))
}

impl<'a> Draft<'a> {
    fn new(schedule: &'a Schedule, ranges: &'a Ranges, request: &'a Request, sizes: &Sizes) -> Self {
        Self {
            schedule,
            ranges,
            request,
            sizes: typical_sizes(schedule, sizes),
            constant: schedule.nests.constant_buffers(),
            homes: Homes::default(),
            scans: Vec::new(),
            decisions: Decisions::default(),
            weights_are_ready: true,
            kernels: Arena::default(),
            scratch: Arena::default(),
            packing: Vec::new(),
            instructions: BTreeSet::new(),
        }
    }

    /// An empty draft for a schedule that was derived from this one's. Its new buffers are filled by each call.
    pub fn of<'s>(&'s self, schedule: &'s Schedule) -> Draft<'s> {
        Draft {
            schedule,
            sizes: self.sizes.clone(),
            constant: schedule.nests.buffers.ids().map(|id| self.constant.get(id) == Some(&true)).collect(),
            homes: Homes::default(),
            scans: Vec::new(),
            decisions: Decisions::default(),
            kernels: Arena::default(),
            scratch: Arena::default(),
            packing: Vec::new(),
            instructions: BTreeSet::new(),
            ..*self
        }
    }

    /// Generates all the work of its schedule.
    fn finish(self, schedule: Arc<Schedule>) -> Result<Plan, String> {
        let request = self.request;
        // Weights are computed once, so they may as well be exact.
        let exact =
            Request { precision: Precision::F32, strategy: Strategy::Stepped, rank: 0, ..request.clone() };
        let mut draft = Draft { request: &exact, weights_are_ready: false, ..self };
        let prepare = draft.stages(&schedule.prepare)?;
        (draft.request, draft.weights_are_ready) = (request, true);
        let run = draft
            .stages(&schedule.run)
            .map_err(|obstacle| format!("the model cannot run resident: {obstacle}"))?;
        let Draft { sizes, constant, homes, kernels, scratch, packing, instructions, .. } = draft;
        Ok(Plan {
            schedule,
            request: request.clone(),
            sizes,
            kernels,
            scratch,
            instructions,
            prepare,
            packing,
            run,
            constant,
            homes,
        })
    }

    fn stages(&mut self, stages: &[Stage]) -> Result<Vec<Work>, String> {
        let mut fusions = choice::fusions(self, stages);
        let enclosed: Vec<_> = fusions.values().flat_map(|fusion| fusion.neighbours.clone()).collect();
        let work = stages.iter().enumerate().map(|(position, stage)| match stage {
            _ if stage.members().iter().any(|member| enclosed.contains(&member.nest)) => Ok(Work::Enclosed),
            _ if let Some(fusion) = fusions.remove(&position) => Ok(self.fused(&fusion)),
            Stage::Wavefront(totals) if totals.sums(&self.schedule.nests) => {
                Ok(Work::Totals(totals::generate(self, totals)))
            }
            Stage::Wavefront(wavefront) => self.wavefront(wavefront),
            Stage::Loop { .. }
                if self.request.strategy == Strategy::Resident
                    && stage.chunk(&self.schedule.nests).is_none()
                    && !stage.members().iter().any(|it| self.decisions.ranks.contains_key(&it.nest)) =>
            {
                Err("no hyperplane orders its loops, so they run one iteration at a time".into())
            }
            Stage::Loop { extent, body } => Ok(Work::Loop(*extent, self.stages(body)?)),
        });
        work.collect()
    }

    fn fused(&mut self, fusion: &Fusion) -> Work {
        let shapes = fusion.shapes(self);
        Work::Fused(fused::generate(self, fusion, shapes[self.request.rank.min(shapes.len() - 1)].0))
    }

    fn wavefront(&mut self, wavefront: &Wavefront) -> Result<Work, String> {
        let first = &wavefront.members[0];
        if let Some(scan) = self.scans.iter().find(|scan| scan.nest == first.nest).cloned() {
            return Ok(Work::Linear(linear::generate(self, first, &scan)));
        }
        let is_ranked = is_recurrent(wavefront) || self.request.strategy == Strategy::Stepped;
        let rank = self.decisions.ranks.get(&first.nest).copied().unwrap_or(if is_ranked {
            self.request.rank
        } else {
            0
        });
        let ways = self.decisions.ways.remove(&first.nest).unwrap_or_else(|| Ways::of(self, wavefront));
        match ways.at(rank) {
            None => Err(ways.obstacle.unwrap_or_default()),
            Some((Way::Resident(recurrence, layout), _)) => {
                let may_step = self.request.strategy == Strategy::Auto
                    && matches!(recurrence.length(), Extent::Named(_))
                    && self.homes.overwriters().all(|nest| wavefront.member(nest).is_none());
                let short = may_step.then(|| choice::for_short_calls(self, wavefront, layout)).flatten();
                let resident = resident::generate(self, (**recurrence).clone(), layout.clone());
                let short =
                    short.map(|(variant, longest)| (stepped::generate(self, wavefront, variant), longest));
                Ok(Work::Resident(resident.into(), short))
            }
            Some(&(Way::Stepped(variant), us)) => {
                let resident = ways.ranked.iter().find(|(way, _)| matches!(way, Way::Resident(..)));
                let slower =
                    resident.map(|(_, own)| format!("it would take about {own:.0} µs against {us:.0}"));
                Ok(Work::Stepped(
                    stepped::generate(self, wavefront, variant),
                    ways.obstacle.clone().or(slower),
                ))
            }
        }
    }
}

impl Plan {
    /// All the memory that its kernels address.
    pub fn storage(&self) -> Vec<Storage> {
        let addressed = self.kernels.values().flat_map(Kernel::storage);
        let mut storage: Vec<_> = addressed.chain(self.scratch.ids().map(Storage::Scratch)).collect();
        storage.sort();
        storage.dedup();
        storage
    }

    /// The size of some memory in a call; saturates instead of overflowing.
    pub fn bytes(&self, storage: Storage, sizes: &Sizes) -> usize {
        match storage {
            Storage::Buffer(buffer) => {
                self.schedule.elements(buffer, sizes).saturating_mul(self.homes.element_bytes(buffer))
            }
            Storage::Scratch(id) => {
                let Scratch { bytes, repeats, tiles: (height, rows), most_tiles, .. } = &self.scratch[id];
                bytes
                    .saturating_mul(points(repeats, sizes))
                    .saturating_mul(points(rows, sizes).div_ceil(*height).min(*most_tiles))
            }
        }
    }

    /// Whether some memory is filled once, by [`preparation`](Self::preparation), rather than by each call.
    pub fn holds_weights(&self, storage: Storage) -> bool {
        match storage {
            Storage::Buffer(buffer) => self.constant[buffer],
            Storage::Scratch(id) => self.scratch[id].holds_weights,
        }
    }

    /// Whether it calls cuBLAS.
    pub fn uses_library(&self) -> bool {
        self.work().any(|work| matches!(work, Work::Stepped(stepped, _) if stepped.uses_library()))
    }

    /// The work of a call, with what is inside its loops.
    fn work(&self) -> impl Iterator<Item = &Work> {
        fn flattened(stages: &[Work]) -> Vec<&Work> {
            let each = stages
                .iter()
                .map(|work| if let Work::Loop(_, body) = work { flattened(body) } else { vec![work] });
            each.flatten().collect()
        }
        flattened(&self.run).into_iter()
    }

    /// The recurrences that run resident.
    pub(crate) fn resident(&self) -> impl Iterator<Item = &Resident> {
        self.work()
            .filter_map(|work| if let Work::Resident(resident, _) = work { Some(&**resident) } else { None })
    }

    /// The nests that store results where they read, and are not sure to read first.
    fn careless_overwriters(&self) -> Vec<NestId> {
        self.homes.overwriters().filter(|nest| self.resident().all(|it| !it.careful.contains(nest))).collect()
    }

    /// Whether it has a recurrence, and every one runs resident.
    pub fn is_resident(&self) -> bool {
        let recurrences = self.schedule.run.iter().filter(|stage| {
            stage.members().iter().any(|member| member.sweep.is_some() || !member.bound.is_empty())
        });
        (1..=self.resident().count()).contains(&recurrences.count())
            && !self.work().any(|work| matches!(work, Work::Stepped(_, Some(_))))
    }
}

impl Scratch {
    pub(crate) fn weights(name: String, pointer: &'static str, bytes: usize) -> Self {
        Self { holds_weights: true, ..Self::workspace(name, pointer, bytes, Vec::new()) }
    }

    pub(crate) fn workspace(
        name: impl Into<String>,
        pointer: &'static str,
        bytes: usize,
        repeats: Vec<Extent>,
    ) -> Self {
        Self {
            name: name.into(),
            pointer,
            bytes,
            repeats,
            tiles: (1, Vec::new()),
            most_tiles: usize::MAX,
            holds_weights: false,
        }
    }

    pub(crate) fn for_at_most(self, most_tiles: usize) -> Self {
        Self { most_tiles, ..self }
    }

    pub(crate) fn for_each_tile(self, rows: Vec<Extent>, height: usize) -> Self {
        Self { tiles: (height, rows), ..self }
    }
}

impl From<BufferId> for Storage {
    fn from(buffer: BufferId) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<ScratchId> for Storage {
    fn from(scratch: ScratchId) -> Self {
        Self::Scratch(scratch)
    }
}
