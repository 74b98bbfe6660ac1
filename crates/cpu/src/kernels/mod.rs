//! The inner loops, compiled once for each set of vector instructions and chosen at run time.

mod bytes;
mod copy;
pub(crate) mod element;
mod elementwise;
mod functions;
mod lanes;
mod loops;
mod math;
mod matmul;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod reductions;
mod rows;
pub(crate) mod scalar;
mod taps;
mod typed;
#[cfg(target_arch = "x86_64")]
mod x86;

use wavefold_ir::{Binary, DType, Op};

use self::bytes::ByteKernels;
use self::copy::{Copier, CopyKernel, TabledKernel, TabledTransposer};
pub(super) use self::copy::{Run, StridedCopy};
pub(super) use self::elementwise::{Formula, Gate};
use self::lanes::Level;
pub(super) use self::matmul::{
    Format, LEAST_ROWS, LONGEST_SUM, MOST_ROWS, MOST_TERMS, MatMul, MatMulKernel, Packing, Term,
};
pub(super) use self::reductions::{Direction, Reducing};
pub(super) use self::rows::{Listed, RowKernel, RowWork, Rows};
pub(super) use self::taps::{Tap, TapKernel, TapWork};
use crate::memory::LINE;
use crate::{Error, Result};

/// Names the widest vector instructions that may be used.
const LIMIT_VARIABLE: &str = "WAVEFOLD_CPU_VECTORS";
/// Narrowest first.
const NAMES: [&str; 4] = ["portable", "neon", "avx2", "avx512"];

/// The kernels for a set of vector instructions that this processor has.
#[derive(Clone, Copy)]
pub struct Vectors {
    name: &'static str,
    /// The numbers in a vector.
    pub(super) lanes: usize,
    /// The most columns in a panel of a matrix.
    pub(super) panel: usize,
    pub(super) multiply: MatMulKernel,
    bytes: Option<ByteKernels>,
    /// Asks for numbers that will soon be read, so that they wait in the second cache.
    pub(super) fetch: fn(&[f32]),
    pub(super) row_kernel: fn(Formula) -> Option<RowKernel>,
    pub(super) reduction_kernel: fn(Reducing) -> RowKernel,
    pub(super) tap_kernel: fn(Binary, bool) -> TapKernel,
    copy_kernel: CopyKernel,
    tabled_kernel: TabledKernel,
    pub(super) typed_kernel: fn(&Op, DType) -> Option<RowKernel>,
}

impl Vectors {
    /// The widest that the processor has and `WAVEFOLD_CPU_VECTORS` allows.
    pub fn chosen() -> Result<Self> {
        let Some(limit) = std::env::var_os(LIMIT_VARIABLE).filter(|limit| !limit.is_empty()) else {
            return Ok(Self::best());
        };
        let last = NAMES.iter().position(|name| limit.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let (limit, names) = (limit.display(), NAMES.join(", "));
            Error::InvalidArgument(format!("{LIMIT_VARIABLE} is `{limit}`, but must be one of {names}"))
        })?;
        let allowed = Self::all().into_iter().rfind(|vectors| NAMES[..=last].contains(&vectors.name));
        Ok(allowed.expect("portable code is always allowed"))
    }

    /// The widest.
    pub fn best() -> Self {
        Self::all().pop().expect("portable code runs anywhere")
    }

    /// Each of them, from portable code up to the widest.
    pub fn all() -> Vec<Self> {
        let levels = [
            Self::of::<portable::Portable>(),
            #[cfg(target_arch = "aarch64")]
            Self::of::<neon::Neon>(),
            #[cfg(target_arch = "x86_64")]
            Self::of::<x86::Avx2>(),
            #[cfg(target_arch = "x86_64")]
            Self::of::<x86::Avx512>(),
        ];
        levels.into_iter().flatten().collect()
    }

    /// The kernel for matrices in a format, if there is one.
    pub(super) fn matmul_kernel(&self, format: Format) -> Option<MatMulKernel> {
        match format {
            Format::Floats => Some(self.multiply),
            Format::Integers => Some(self.bytes?.integers),
            Format::Scaled => Some(self.bytes?.scaled),
        }
    }

    /// The only way to reach a level's code, which is why its operations can be safe functions.
    fn of<V: Level>() -> Option<Self> {
        V::is_present().then_some(Self {
            name: V::NAME,
            lanes: V::LEN,
            panel: V::PANEL * V::LEN,
            multiply: matmul::multiply::<V>,
            bytes: V::byte_kernels(),
            fetch: |numbers| numbers.chunks(LINE).for_each(|line| V::fetch_far(line.as_ptr())),
            row_kernel: elementwise::kernel::<V>,
            reduction_kernel: reductions::kernel::<V>,
            tap_kernel: taps::kernel::<V>,
            copy_kernel: V::run::<Copier>,
            tabled_kernel: V::run::<TabledTransposer>,
            typed_kernel: typed::kernel::<V>,
        })
    }
}

impl std::fmt::Debug for Vectors {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}
