//! Where the time and memory of a call go, as a table and as JSON.

use std::fmt;

use serde_json::json;

use crate::Precision;

/// What [`Runner::profile`](crate::Runner::profile) measured. `Display` gives it as a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// The name of the device that ran the call.
    pub device: String,
    /// The precision that it computed in.
    pub precision: Precision,
    /// The time of a whole warm call.
    pub median_ms: f64,
    /// The kernels and cuBLAS products in one call; 0 on the CPU.
    pub launches: usize,
    /// The time taken to schedule the model and to compile its kernels, or to find them in the cache.
    pub compile_ms: f64,
    /// The memory that holds the weights, in every layout.
    pub weight_bytes: usize,
    /// The memory that holds the inputs, outputs and workspace.
    pub activation_bytes: usize,
    /// The parts of one call. On a GPU each launch is timed alone, so they add up to more than `median_ms`.
    pub kernels: Vec<KernelProfile>,
}

/// All the launches of one kernel in one call. On the CPU, the products of one stage, or the rest of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct KernelProfile {
    /// Its name in the generated source. On the CPU, the nodes or lines of the model that it computes.
    pub name: String,
    /// The kind of work that it does.
    pub role: Role,
    /// How often it was launched.
    pub calls: usize,
    /// The time of those launches together.
    pub total_ms: f64,
    /// The time of the fastest.
    pub min_ms: f64,
    /// The time of the slowest.
    pub max_ms: f64,
    /// Known only for generated kernels.
    pub resources: Option<KernelResources>,
}

/// What a kernel takes of a multiprocessor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct KernelResources {
    /// Registers per thread.
    pub registers: u32,
    /// Bytes per thread that did not fit in registers.
    pub spilled_bytes: usize,
    /// Shared memory per block.
    pub shared_bytes: usize,
    /// The fraction of a multiprocessor's threads that it can fill, from 0 to 1.
    pub occupancy: f64,
}

/// The kind of work that a kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Copies the operands of products into place.
    Gather,
    /// Multiplies matrices.
    Product,
    /// Everything but products.
    Elementwise,
    /// Products together with the rest of the cell.
    Fused,
}

impl Profile {
    /// The most memory held at once.
    pub fn peak_bytes(&self) -> usize {
        self.weight_bytes + self.activation_bytes
    }

    /// The fraction of the kernels' time, from 0 to 1, that those with this role take.
    pub fn share(&self, role: Role) -> f64 {
        let with_role = self.kernels.iter().filter(|kernel| kernel.role == role);
        with_role.fold(0.0, |sum, kernel| sum + self.share_of(kernel))
    }

    /// The profile as a JSON object whose keys are the fields' names, and `peak_bytes`. Each kernel also has
    /// `share` and `mean_ms`, and the fields of its resources in place of those.
    pub fn to_json(&self) -> String {
        let kernels = self.kernels.iter().map(|kernel| {
            json!({
                "name": kernel.name,
                "role": kernel.role.to_string(),
                "share": self.share_of(kernel),
                "calls": kernel.calls,
                "total_ms": kernel.total_ms,
                "mean_ms": kernel.mean_ms(),
                "min_ms": kernel.min_ms,
                "max_ms": kernel.max_ms,
                "registers": kernel.resources.as_ref().map(|used| used.registers),
                "spilled_bytes": kernel.resources.as_ref().map(|used| used.spilled_bytes),
                "shared_bytes": kernel.resources.as_ref().map(|used| used.shared_bytes),
                "occupancy": kernel.resources.as_ref().map(|used| used.occupancy),
            })
        });
        let profile = json!({
            "device": self.device,
            "precision": self.precision.to_string(),
            "median_ms": self.median_ms,
            "launches": self.launches,
            "compile_ms": self.compile_ms,
            "weight_bytes": self.weight_bytes,
            "activation_bytes": self.activation_bytes,
            "peak_bytes": self.peak_bytes(),
            "kernels": kernels.collect::<Vec<_>>(),
        });
        format!("{profile:#}")
    }

    fn share_of(&self, kernel: &KernelProfile) -> f64 {
        let total: f64 = self.kernels.iter().map(|kernel| kernel.total_ms).sum();
        if total > 0.0 { kernel.total_ms / total } else { 0.0 }
    }

    fn row(&self, kernel: &KernelProfile) -> Vec<String> {
        let mut row = vec![kernel.name.clone(), percent(self.share_of(kernel))];
        row.extend([format!("{:.4}", kernel.total_ms), kernel.calls.to_string()]);
        row.extend([kernel.mean_ms(), kernel.min_ms, kernel.max_ms].map(|ms| format!("{ms:.4}")));
        row.extend(match &kernel.resources {
            Some(used) => [
                used.registers.to_string(),
                bytes(used.spilled_bytes),
                bytes(used.shared_bytes),
                percent(used.occupancy),
            ],
            None => ["-"; 4].map(String::from),
        });
        row
    }

    /// The table of kernels, with its header first.
    pub(crate) fn rows(&self) -> Vec<Vec<String>> {
        let times = ["kernel", "share", "total ms", "calls", "mean ms", "min ms", "max ms"];
        let header = times.into_iter().chain(["registers", "spills", "shared", "occupancy"]);
        let mut rows = vec![header.map(String::from).collect::<Vec<_>>()];
        rows.extend(self.kernels.iter().map(|kernel| self.row(kernel)));
        rows
    }

    fn write_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.rows();
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        for row in &rows {
            write!(f, "{:1$}", row[0], width(0))?;
            (1..row.len()).try_for_each(|column| write!(f, "  {:>1$}", row[column], width(column)))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl KernelProfile {
    pub(super) fn new(
        name: String,
        role: Role,
        times_ms: &[f64],
        resources: Option<KernelResources>,
    ) -> Self {
        let extreme = |pick: fn(f64, f64) -> f64| times_ms.iter().copied().reduce(pick).unwrap_or(0.0);
        let (calls, total_ms) = (times_ms.len(), times_ms.iter().sum());
        Self { name, role, calls, total_ms, min_ms: extreme(f64::min), max_ms: extreme(f64::max), resources }
    }

    /// The mean time of a launch.
    pub fn mean_ms(&self) -> f64 {
        self.total_ms / self.calls.max(1) as f64
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, precision, median_ms, launches, compile_ms, .. } = self;
        writeln!(f, "{device}, {precision}: {median_ms:.4} ms per call (median)")?;
        writeln!(f, "launches: {launches}; compiled in {compile_ms:.1} ms\n")?;
        self.write_table(f)?;
        let [products, fused] = [Role::Product, Role::Fused].map(|role| percent(self.share(role)));
        let other = percent(self.share(Role::Gather) + self.share(Role::Elementwise));
        writeln!(
            f,
            "\ntime: products {products}, products fused with their cells {fused}, everything else {other}"
        )?;
        let [weights, activations, peak] =
            [self.weight_bytes, self.activation_bytes, self.peak_bytes()].map(bytes);
        writeln!(f, "memory: weights {weights}, activations {activations}, peak {peak}")
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gather => "gather",
            Self::Product => "product",
            Self::Elementwise => "elementwise",
            Self::Fused => "fused",
        })
    }
}

pub(crate) fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

pub(crate) fn bytes(count: usize) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    match units.into_iter().find(|&(size, _)| count >= size) {
        Some((size, unit)) => format!("{:.1} {unit}", count as f64 / size as f64),
        None => format!("{count} B"),
    }
}
