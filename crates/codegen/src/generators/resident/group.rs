//! The shapes that a group of blocks can take.

use std::fmt;

use crate::cell::pre_tiled::Form;
use crate::cuda::{Engine, Format};
use crate::hardware::Target;
use crate::plan::Scope;

pub(super) const PRODUCERS: usize = 4;
pub(super) const MOST_WARPS: usize = 8;
/// The registers per thread that producers keep, and that compute warps then get, where they can be moved.
pub(super) const MOVED_REGISTERS: [usize; 2] = [40, 232];
/// Up to here a step is all latency, which split-K, warpgroups and bulk copies only add to.
const MOST_NARROW_UNITS: usize = 96;

/// The shape of a group, which owns one layer and `rows * subtiles` rows of the batch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group {
    pub blocks: usize,
    /// The runs of 8 units in each block.
    pub octets: usize,
    /// The warps of each octet, which divide the length of every sum.
    pub k_slices: usize,
    pub scope: Scope,
    pub engine: Engine,
    /// The rows of one iteration: 1 or a multiple of 8.
    pub rows: usize,
    pub subtiles: usize,
    /// The iterations that the inbox holds.
    pub inbox: usize,
    /// Whether operands from memory are converted ahead, once for all blocks, and arrive by bulk copies.
    pub copies_inputs: bool,
    /// Whether operands without a bound get a scale for each row at each step, so that they can be held in f16.
    pub rescales: bool,
    /// Whether blocks exchange the partial sums of some matmuls, rather than their operands.
    pub scatters: bool,
}

impl Group {
    /// Every group for this many units and rows, with the deepest inbox. `head` is the units of a head, if heads need
    /// nothing of each other.
    pub fn all(target: &Target, units: usize, head: Option<usize>, batch: usize) -> Vec<Self> {
        let (is_wide, all_octets, mut groups) = (units > MOST_NARROW_UNITS, units.div_ceil(8), Vec::new());
        let is_hopper = is_wide && target.has_warpgroups();
        for octets in (1..=MOST_WARPS).rev() {
            let blocks = all_octets.div_ceil(octets);
            let is_cluster = blocks > 1 && matches!(target.resident_clusters.get(blocks), Some(1..));
            let is_apart = head
                .is_some_and(|head| (octets * 8).is_multiple_of(head) && units.is_multiple_of(octets * 8));
            let scopes = [
                (Scope::OneBlock, blocks == 1 || is_apart),
                (Scope::Cluster, is_cluster),
                (Scope::ThroughL2, blocks > 1 && (is_wide || !is_cluster)),
                (Scope::Copied, blocks > 1 && is_hopper),
            ];
            let is_even = all_octets.div_ceil(blocks) == octets;
            let tiles = [
                (Engine::Fma, &[1][..], is_even),
                (Engine::Warp, &[1], is_even && is_wide),
                (Engine::Warp, &[8, 16, 24, 32], is_even),
                (Engine::Warpgroup, &[16, 24, 32, 40, 48, 64], is_hopper && octets % 4 == 0),
            ];
            let tiles =
                tiles.into_iter().filter(|it| it.2).flat_map(|it| it.1.iter().map(move |&rows| (it.0, rows)));
            for (engine, rows) in tiles.filter(|&(_, rows)| rows < batch + 8) {
                let plain = Self {
                    blocks,
                    octets,
                    k_slices: 1,
                    scope: Scope::OneBlock,
                    engine,
                    rows,
                    subtiles: 1,
                    inbox: 4,
                    copies_inputs: false,
                    rescales: false,
                    scatters: false,
                };
                let mut variants: Vec<_> =
                    scopes.iter().filter(|it| it.1).map(|&(scope, _)| Self { scope, ..plain }).collect();
                vary(&mut variants, &[2, 3, 4, 6, 8], |group, subtiles| Self { subtiles, ..group });
                vary(&mut variants, if is_wide { &[2, 4, 8] } else { &[] }, |group, k_slices| Self {
                    k_slices,
                    ..group
                });
                vary(&mut variants, if is_hopper { &[true] } else { &[] }, |group, copies_inputs| Self {
                    copies_inputs,
                    ..group
                });
                groups.extend(variants.into_iter().filter(|group| group.is_possible(target, batch)));
            }
        }
        groups
    }

    fn is_possible(self, target: &Target, batch: usize) -> bool {
        self.blocks <= target.sm_count
            && self.warps() <= MOST_WARPS
            && self.rows * (self.subtiles - 1) < batch
            && self.rows.div_ceil(8).is_multiple_of(self.owners())
            && (self.k_slices == 1 || self.engine != Engine::Fma)
            // Each barrier must always be watched by the same all-gather warp.
            && (self.scope != Scope::Copied || self.subtiles.is_multiple_of(self.all_gather_warps()))
    }

    pub fn can_scatter(self) -> bool {
        matches!(self.scope, Scope::Cluster | Scope::ThroughL2)
            && self.rows > 1
            && self.k_slices <= self.blocks
    }

    pub fn warps(self) -> usize {
        self.octets * self.k_slices
    }

    /// The units of all blocks, padding included.
    pub fn units(self) -> usize {
        self.blocks * self.octets * 8
    }

    /// The units of one block, if it needs no others to multiply.
    pub fn window(self) -> Option<usize> {
        (self.scope == Scope::OneBlock && self.blocks > 1).then_some(self.octets * 8)
    }

    /// The tiles of an operand, padded so that each K slice has as many steps.
    pub fn form(self, format: Format, width: usize) -> Form {
        Form { format, rows: self.rows, width, padded: format.padded(width, self.k_slices) }
    }

    /// The K slices that go on with the totals, each for some of the rows.
    pub fn owners(self) -> usize {
        self.k_slices.min(self.rows.div_ceil(8))
    }

    /// The rows of an iteration that one thread owns.
    pub fn lanes(self) -> usize {
        (self.rows / self.owners()).div_ceil(4)
    }

    /// The producers that fill the inbox. The others can be all-gather warps.
    pub fn inbox_producers(self) -> usize {
        if self.scope == Scope::Copied { PRODUCERS / 2 } else { PRODUCERS }
    }

    /// The producers that take turns to forward exchanges.
    pub fn all_gather_warps(self) -> usize {
        (PRODUCERS - self.inbox_producers()).min(self.subtiles)
    }

    /// How many producers share an iteration. The smaller the iterations, the sooner they pass and the more must be
    /// under way.
    /// Each producer set keeps to its own slots of the inbox.
    pub fn producer_set(self, iteration_bytes: usize) -> usize {
        let suits = |&producer_set: &usize| {
            iteration_bytes < 1536 * producer_set
                && self.inbox.is_multiple_of(self.inbox_producers() / producer_set)
        };
        [1, 2].into_iter().find(suits).unwrap_or(self.inbox_producers())
    }

    pub fn moves_registers(self, target: &Target) -> bool {
        self.warps() > PRODUCERS && target.moves_registers()
    }

    /// Registers move between sets of four warps, so those are then completed with idle ones.
    pub fn threads(self, target: &Target) -> usize {
        32 * (PRODUCERS + if self.moves_registers(target) { MOST_WARPS } else { self.warps() })
    }

    pub fn registers(self, target: &Target) -> usize {
        match self.warps() {
            ..=PRODUCERS => 255,
            _ if target.moves_registers() => MOVED_REGISTERS[1],
            _ => 168,
        }
    }

    /// How many such groups the GPU holds at once.
    pub fn resident(self, target: &Target) -> usize {
        if self.scope == Scope::Cluster {
            target.resident_clusters[self.blocks]
        } else {
            target.sm_count / self.blocks
        }
    }

    /// How many rounds of an exchange are alive at once in shared memory.
    pub fn slots(self, is_carried: bool) -> usize {
        match (self.scope, is_carried) {
            (Scope::Copied, _) => self.subtiles,
            (_, true) => self.subtiles + 1,
            (_, false) => 2,
        }
    }

    pub fn barriers_per_slot(self) -> usize {
        match self.scope {
            Scope::OneBlock | Scope::ThroughL2 => 0,
            Scope::Cluster => 1,
            Scope::Copied => 2,
        }
    }
}

/// Adds each group again with each of some other settings.
fn vary<T: Copy>(groups: &mut Vec<Group>, settings: &[T], set: impl Fn(Group, T) -> Group) {
    let varied = groups.iter().flat_map(|&group| settings.iter().map(move |&setting| (group, setting)));
    groups.extend(varied.map(|(group, setting)| set(group, setting)).collect::<Vec<_>>());
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { blocks, octets, k_slices, subtiles, rows, inbox, .. } = self;
        let means = match self.scope {
            Scope::OneBlock => "shared memory",
            Scope::Cluster => "a cluster",
            Scope::ThroughL2 => "L2",
            Scope::Copied => "bulk copies",
        };
        let engine = match self.engine {
            Engine::Fma => "FMA",
            Engine::Warp => "single warps",
            Engine::Warpgroup => "warpgroups",
        };
        let inputs = if self.copies_inputs { ", copied from pre-tiled inputs" } else { "" };
        let sums = if self.scatters { "partial sums " } else { "" };
        writeln!(
            f,
            "a group is {blocks} blocks of {} compute warps, exchanging {sums}through {means}",
            self.warps()
        )?;
        let scales = if self.rescales { ", after rescaling" } else { "" };
        writeln!(
            f,
            "a block has {} units, multiplied by {engine} with a split-K of {k_slices}{scales}",
            8 * octets
        )?;
        write!(f, "a batch tile is {subtiles} sub-tiles of {rows} rows, with an inbox of {inbox}{inputs}")
    }
}
