//! A linear scan as the three kernels and the cost model see it.

use std::collections::{BTreeMap, BTreeSet};

use wavefold_ir::nests::{Nests, Node};
use wavefold_ir::schedule::Member;
use wavefold_ir::{Binary, DType, Op};

use super::scalars::{Kind, ScalarId, Unrolled};
use crate::context::Context;
use crate::tile::{Step, Tile};

/// Of the numbers of a state that affect each other. Linking takes the square of their count.
pub(super) const MOST_COUPLED: usize = 32;
/// The most steps whose loads are in flight together.
pub(super) const MOST_AHEAD: usize = 8;
/// Registers for the loads that are in flight.
const MOST_LOADS: usize = 32;
/// Chunks are added until there are this many threads.
const THREADS_PER_SM: usize = 2048;

pub(super) struct Scan {
    pub tile: Tile,
    pub unrolled: Unrolled,
    /// The thread's states, in sets that affect each other.
    pub coupled: Vec<Vec<usize>>,
    /// Its other states, which only add something up. Each chunk sums its own terms.
    pub totals: Vec<usize>,
}

impl Scan {
    /// Summaries are of f32, and a state that is not yet known cannot be checked.
    pub fn new(nests: &Nests, member: &Member) -> Option<Self> {
        let step = Step::new(nests, member).ok()?;
        let is_f32 = step.states.iter().all(|state| step.cell[state.read].dtype == DType::F32);
        (is_f32 && !step.cell.values().any(Node::can_fail)).then_some(())?;
        let tile = Tile::new(step).ok()?;
        let unrolled = Unrolled::new(&tile)?;
        let (totals, others): (Vec<_>, Vec<_>) =
            (0..unrolled.states.len()).partition(|&it| is_total(&tile, &unrolled, it));
        let scan = Self { coupled: coupled(&unrolled, &others), totals, tile, unrolled };
        (scan.columns() <= MOST_COUPLED).then_some(scan)
    }

    pub fn time(&self) -> usize {
        self.tile.step.member.sweep.expect("it is a recurrence")
    }

    /// The threads that summarise one element's chunk, each for the slopes by one state of every set.
    pub fn columns(&self) -> usize {
        self.coupled.iter().map(Vec::len).max().unwrap_or(1)
    }

    /// In one element's summary.
    pub fn slopes(&self) -> usize {
        self.coupled.iter().map(|set| set.len() * set.len()).sum()
    }

    /// The workspace has room for this many elements times chunks.
    pub fn slots(&self, context: &Context) -> usize {
        let columns = self.columns();
        context.request.target.sm_count * THREADS_PER_SM / columns.max(columns * columns / 4)
    }

    /// The next values of the coupled states.
    pub fn coupled_nexts(&self) -> Vec<ScalarId> {
        self.coupled.iter().flatten().map(|&state| self.unrolled.states[state].next).collect()
    }

    /// Whether a scalar is loaded anew in each step.
    pub fn is_input(&self, id: ScalarId) -> bool {
        matches!(&self.unrolled.scalars[id].kind, Kind::Load(source, _) if self.tile.step.varies_in_time(source))
    }

    /// For a walk that computes some scalars.
    pub fn steps_ahead(&self, roots: Vec<ScalarId>) -> usize {
        in_flight(self.unrolled.needed(roots).into_iter().filter(|&id| self.is_input(id)).count())
    }

    pub fn links_ahead(&self) -> usize {
        in_flight(self.slopes() + self.unrolled.states.len() - self.totals.len())
    }
}

/// Whether something is only ever added to a state, and nothing needs it before the end.
fn is_total(tile: &Tile, unrolled: &Unrolled, state: usize) -> bool {
    let (own, mut sums) = (&unrolled.states[state], BTreeSet::from([unrolled.states[state].read]));
    for (id, scalar) in unrolled.scalars.iter() {
        match (&scalar.kind, scalar.args().iter().filter(|arg| sums.contains(arg)).count()) {
            (_, 0) => {}
            (Kind::Map(Op::Binary(Binary::Add), _), 1) => _ = sums.insert(id),
            _ => return false,
        }
    }
    let mut stores = unrolled.stores.iter().filter(|store| sums.contains(&store.value));
    stores.all(|it| tile.step.stores[it.store].is_final && it.value == own.read)
        && unrolled.states.iter().all(|other| sums.contains(&other.next) == (other.read == own.read))
}

/// Some states, in the sets that affect each other.
fn coupled(unrolled: &Unrolled, states: &[usize]) -> Vec<Vec<usize>> {
    let mut leaders = Vec::from_iter(0..unrolled.states.len());
    for &state in states {
        for id in unrolled.needed([unrolled.states[state].next]) {
            if let Kind::State(other) = unrolled.scalars[id].kind {
                let (kept, gone) = (leaders[state], leaders[other]);
                leaders.iter_mut().filter(|leader| **leader == gone).for_each(|leader| *leader = kept);
            }
        }
    }
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    states.iter().for_each(|&state| sets.entry(leaders[state]).or_default().push(state));
    sets.into_values().collect()
}

/// How many turns with this many loads fit.
fn in_flight(loads: usize) -> usize {
    1 << (MOST_LOADS / loads.max(1)).clamp(1, MOST_AHEAD).ilog2()
}
