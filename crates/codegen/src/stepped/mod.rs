//! The stepped generator, which runs any wavefront: a few launches per hyperplane.

mod cost;
mod cuts;
mod kernel;
mod library;
mod multiply;
mod operands;
mod tasks;
mod tiling;
mod writer;

use std::fmt;
use std::ops::Range;

use wavefold_ir::nests::Nests;
use wavefold_ir::schedule::{Member, Wavefront};
use wavefold_ir::{Arena, Sizes};

pub(crate) use self::cost::{variants, weights};
use self::cuts::Cuts;
use self::library::Call;
use self::operands::Operands;
use self::tasks::{Task, Threads};
use self::tiling::Tiling;
use crate::images::{self, Converter};
use crate::kernel::{Blocks, Builder, Expr, Kernel, Role};
use crate::plan::{Command, Draft, KernelId, Launch, Scratch, ScratchId};

/// Of a block without warpgroups, which may have to convert images too.
const THREADS: usize = images::THREADS;
/// Longer wavefronts repeat one set of launches, so that they are no harder to record as a graph.
const MOST_UNROLLED_STEPS: i64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Variant {
    /// Each warp multiplies a small tile by weights that it loads itself.
    Warps,
    /// Warpgroups multiply large tiles, and both sides arrive by bulk copies.
    Warpgroups(Tiling),
    LibraryFused,
    LibraryUnfused,
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Warps => write!(f, "small tiles by single warps"),
            Self::Warpgroups(tiling) => write!(
                f,
                "tiles of {} rows and {} units by warpgroups, copied {} steps at a time",
                tiling.rows,
                tiling.units(),
                tiling.steps
            ),
            Self::LibraryFused | Self::LibraryUnfused => write!(f, "products by cuBLAS"),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Stepped {
    wavefront: Wavefront,
    variant: Variant,
    /// What runs before the first hyperplane.
    converter: Option<Converter>,
    parts: Vec<Part>,
    /// The kernel that moves the device's count of steps on, if there can be many.
    advance: Option<KernelId>,
}

/// One launch of each hyperplane.
#[derive(Clone, Debug)]
enum Part {
    Kernel(KernelId, Vec<Task>),
    Library(Call),
}

pub(crate) fn generate(draft: &mut Draft, wavefront: &Wavefront, variant: Variant) -> Stepped {
    let is_recurrent = wavefront.members.iter().any(|member| member.sweep.is_some());
    let clock = is_recurrent
        .then(|| draft.scratch.push(Scratch::workspace("steps done", "wf::Index*", 8, Vec::new())));
    let operands = match variant {
        Variant::Warpgroups(tiling) => Operands::new(draft, wavefront, tiling),
        _ => Operands::default(),
    };
    let converter = Converter::new(draft, operands.conversions.clone());
    let (cuts, tasks) = divide(draft, wavefront, variant, &operands);
    let (halos, tasks): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| task.ahead > 0);

    let last_level = tasks.iter().map(|task| task.level).max().unwrap_or(0);
    let mut parts = Vec::new();
    for level in 0..=last_level {
        let calls = cuts
            .iter()
            .flat_map(|cuts| cuts.calls.iter().filter(move |call| cuts.level[call.product] == level));
        parts.extend(calls.cloned().map(Part::Library));
        // Warpgroups need blocks of another shape.
        let (large, tasks): (Vec<_>, Vec<_>) = (tasks.iter().filter(|task| task.level == level).cloned())
            .partition(|task| matches!(task.threads, Threads::Warpgroups(_)));
        let together = if variant == Variant::LibraryUnfused { 1 } else { tasks.len().max(1) };
        let mut launches: Vec<_> = tasks.chunks(together).map(<[_]>::to_vec).collect();
        if let Some(last) = launches.last_mut().filter(|_| level == last_level) {
            last.extend(halos.iter().cloned());
        }
        launches.extend(Some(large).filter(|tasks| !tasks.is_empty()));
        for tasks in launches {
            parts.push(Part::Kernel(kernel::write(draft, &cuts, &operands, &tasks, clock), tasks));
        }
    }
    let advance = clock.map(|clock| advance(draft, clock));
    Stepped { wavefront: wavefront.clone(), variant, converter, parts, advance }
}

/// Cuts each member's cell, and groups the pieces into tasks.
fn divide<'a>(
    draft: &mut Draft<'a>,
    wavefront: &Wavefront,
    variant: Variant,
    operands: &Operands,
) -> (Vec<Cuts<'a>>, Vec<Task>) {
    let members = wavefront.members.iter();
    let cuts: Vec<_> = members.map(|member| Cuts::new(draft, wavefront, member, variant, operands)).collect();
    let tasks = cuts.iter().flat_map(|cuts| tasks::of(draft, cuts)).collect();
    (cuts, tasks)
}

fn advance(draft: &mut Draft, clock: ScratchId) -> KernelId {
    let mut code = Builder::new(draft);
    let (steps, done) = (code.integer("steps"), code.storage(clock).at(0));
    code.assign(&done, steps.equals(0).select(Expr::Int(0), &done + &steps));
    code.finish(
        "advance",
        "Counts the steps of a long wavefront, or resets the count.".into(),
        Role::Elementwise,
        Blocks::of(1),
    )
}

/// The cells of a member that may have a point on a hyperplane; all that can, if the step is not known.
fn active_cells(nests: &Nests, member: &Member, step: Option<i64>, sizes: &Sizes) -> Range<usize> {
    let extent = |axis: usize| nests.nests[member.nest].axes[axis].extent.get(sizes);
    let (_, cells) = member.rows_and_cells(nests);
    match (step, member.sweep, &cells[..]) {
        (Some(step), ..) if step < member.offset || step > member.last_step(nests).at(&[], sizes) => 0..0,
        (Some(step), Some(sweep), &[axis]) if member.normal[axis] > 0 => {
            let (reach, slope) = ((step - member.offset) as usize, member.normal[axis] as usize);
            (reach + 1).saturating_sub(extent(sweep)).div_ceil(slope)..extent(axis).min(reach / slope + 1)
        }
        _ => 0..cells.into_iter().map(extent).product(),
    }
}

impl Stepped {
    /// The launches of the whole wavefront, inside loops that stand at these indices.
    pub fn commands(&self, nests: &Nests, sizes: &Sizes, loops: &[i64]) -> Vec<Command> {
        let converting = self.converter.iter().map(|it| Command::Launch(it.launch(nests, sizes, loops)));
        converting.chain(self.hyperplanes(nests, sizes, loops)).collect()
    }

    fn hyperplanes(&self, nests: &Nests, sizes: &Sizes, loops: &[i64]) -> Vec<Command> {
        let looks_ahead =
            |part: &Part| matches!(part, Part::Kernel(_, tasks) if tasks.iter().any(|task| task.ahead > 0));
        let first = -i64::from(self.parts.iter().any(looks_ahead));
        let count = self.wavefront.steps(nests, sizes) - first;
        let steps = |count: i64, is_repeated: bool| {
            let parts =
                (first..first + count).flat_map(|step| self.parts.iter().map(move |part| (step, part)));
            parts.filter_map(move |(step, part)| match part {
                Part::Library(call) => call.command(nests, (!is_repeated).then_some(step), sizes),
                Part::Kernel(kernel, tasks) => {
                    kernel::launch(*kernel, tasks, nests, sizes, loops, step, is_repeated)
                        .map(Command::Launch)
                }
            })
        };
        let Some(kernel) = self.advance.filter(|_| count > MOST_UNROLLED_STEPS) else {
            return steps(count, false).collect();
        };
        let advance = |steps| Command::Launch(Launch { kernel, blocks: 1, integers: vec![steps] });
        let times = (count as usize).div_ceil(MOST_UNROLLED_STEPS as usize);
        let each = (count as usize).div_ceil(times) as i64;
        vec![advance(0), Command::Repeat { times, body: steps(each, true).chain([advance(each)]).collect() }]
    }

    pub fn uses_library(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Library(_)))
    }

    pub fn describe(&self, kernels: &Arena<KernelId, Kernel>) -> Vec<String> {
        let heading = if self.advance.is_some() { "stepped; on each hyperplane:" } else { "in parallel:" };
        let parts = self.parts.iter().map(|part| match part {
            Part::Kernel(kernel, _) => format!("  {}", kernels[*kernel].summary()),
            Part::Library(call) => format!("  cuBLAS: {call}"),
        });
        let tiles = matches!(self.variant, Variant::Warpgroups(_)).then(|| format!("  in {}", self.variant));
        let converting = self.converter.iter().map(|converter| kernels[converter.kernel].summary());
        converting.chain([heading.into()]).chain(parts).chain(tiles).collect()
    }
}
