//! A GPU as plain data, so that planning needs none.

use super::resident_costs::ResidentCosts;

/// The largest cluster that any GPU offers.
pub(crate) const LARGEST_CLUSTER: usize = 16;
/// What a GPU keeps of each block's shared memory.
const RESERVED_BYTES: usize = 1024;

/// What the planner knows of a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// The architecture to compile for, such as `sm_90a`.
    pub arch: String,
    /// The number of multiprocessors.
    pub sm_count: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// How many clusters of each size are resident at one block per multiprocessor. Empty without clusters.
    pub resident_clusters: Vec<usize>,
    /// The constants of the resident generator's cost model.
    pub resident_costs: ResidentCosts,
}

impl Target {
    /// The architectures that [`named`](Self::named) knows.
    pub const ARCHITECTURES: [&str; 7] = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120"];

    /// A typical card of an architecture.
    pub fn named(arch: &str) -> Option<Self> {
        let (capability, sm_count, shared_kib) = match arch {
            "sm_80" => ((8, 0), 108, 163),
            "sm_86" => ((8, 6), 82, 99),
            "sm_89" => ((8, 9), 128, 99),
            "sm_90" | "sm_90a" => ((9, 0), 132, 227),
            "sm_100" => ((10, 0), 148, 227),
            "sm_120" => ((12, 0), 170, 99),
            _ => return None,
        };
        Some(Self { arch: arch.into(), ..Self::new(capability, sm_count, shared_kib * 1024)? })
    }

    /// A card with this compute capability, or None before 8.0. Its cluster counts are a guess for the driver
    /// to correct.
    pub fn new((major, minor): (u32, u32), sm_count: usize, shared_bytes: usize) -> Option<Self> {
        // Clusters cannot span two processing clusters, which hold 16 to 18 multiprocessors or fewer.
        const ON_132_SMS: [usize; LARGEST_CLUSTER + 1] =
            [0, 132, 66, 39, 30, 22, 17, 15, 15, 7, 7, 7, 7, 7, 7, 7, 7];
        let sizes = match major {
            ..=7 => return None,
            8 => 0,
            9 | 10 => LARGEST_CLUSTER + 1,
            _ => 9,
        };
        let resident_clusters = ON_132_SMS[..sizes].iter().map(|count| count * sm_count / 132).collect();
        let suffix = if (major, minor) == (9, 0) { "a" } else { "" };
        let arch = format!("sm_{major}{minor}{suffix}");
        Some(Self { arch, sm_count, shared_bytes, resident_clusters, resident_costs: ResidentCosts::FITTED })
    }

    /// How many blocks fit on a multiprocessor, if each has this much shared memory.
    pub(crate) fn blocks_sharing(&self, bytes: usize) -> usize {
        (self.shared_bytes + RESERVED_BYTES) / (bytes + RESERVED_BYTES)
    }

    /// The shared memory that each of this many blocks on one multiprocessor can have.
    pub(crate) fn shared_bytes_among(&self, blocks: usize) -> usize {
        (self.shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES
    }

    /// Whether a launch can get ready while the previous one runs.
    pub(crate) fn overlaps_launches(&self) -> bool {
        !self.arch.starts_with("sm_8")
    }

    /// Whether it has bulk copies and matmuls by warpgroups.
    pub(crate) fn has_warpgroups(&self) -> bool {
        self.arch == "sm_90a"
    }

    /// Whether warps can hand registers to each other.
    pub(crate) fn moves_registers(&self) -> bool {
        self.arch.ends_with('a')
    }
}
