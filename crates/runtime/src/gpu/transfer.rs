//! The kernel that makes many transfers in one launch. Their list is its argument, so nothing is uploaded.

use super::compiler::Compiler;
use crate::Result;
use crate::cuda::{Function, Gpu, LaunchShape};
use crate::error::narrow;
use crate::foreign::Transfer;

const SOURCE: &str = include_str!("transfer.cu");
// These three are as in the source.
const MOST: usize = 96;
const SIDE: usize = 64;
const THREADS: u32 = 256;
/// The source of an entry that moves nothing, and is there only to be spoilt.
pub(super) const NO_SOURCE: u64 = 0;

pub(super) struct Mover(Function);

/// Makes a call's last transfers spoil all its results, if it has raised its error flag.
pub(super) struct Guard {
    pub error_flag: u64,
    /// Where a raised flag is copied for the host.
    pub report: u64,
    /// One from [`NO_SOURCE`] for each result that needs no transfer.
    pub in_place: Vec<Transfer>,
}

impl Mover {
    pub fn new(compiler: &Compiler) -> Result<Self> {
        Ok(Self(compiler.gpu.load(&compiler.compile(SOURCE)?.code)?.function("wavefold_transfer")?))
    }

    /// # Safety
    ///
    /// All that the transfers and the guard address must be allocated, and no target may overlap another end.
    pub unsafe fn run(&self, gpu: &Gpu, transfers: &[Transfer], guard: Option<&Guard>) -> Result<()> {
        let in_place = guard.iter().flat_map(|guard| &guard.in_place);
        let mut transfers = transfers.iter().chain(in_place).copied().peekable();
        while transfers.peek().is_some() {
            let (mut words, mut blocks) = ([u64::MAX; 2 + 5 * MOST], 0);
            (words[0], words[1]) = guard.map_or((0, 0), |guard| (guard.error_flag, guard.report));
            for (entry, transfer) in words[2..].as_chunks_mut().0.iter_mut().zip(&mut transfers) {
                let Transfer { source, target, via, shape: [rows, columns], transposes } = transfer;
                let how = u64::from(u32::from_le_bytes([
                    source.dtype as u8,
                    via as u8,
                    target.dtype as u8,
                    transposes.into(),
                ]));
                *entry =
                    [source.address, target.address, rows as u64, columns as u64, blocks as u64 | how << 32];
                blocks += match transposes {
                    _ if source.address == NO_SOURCE => 1,
                    true => rows.div_ceil(SIDE) * columns.div_ceil(SIDE),
                    false => (rows * columns).div_ceil(SIDE * SIDE),
                };
            }
            let shape =
                LaunchShape::new([narrow::<i32, _>("the number of blocks", blocks)? as u32, 1, 1], THREADS);
            // SAFETY: the words are laid out as the kernel's one argument, and the caller vouches for its addresses.
            unsafe { gpu.launch_with_struct(&self.0, &shape, &words) }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_transfers() {
        for arch in ["sm_80", "sm_90a"] {
            assert!(crate::cuda::compile(super::SOURCE, arch).unwrap().code.starts_with(b"\x7fELF"));
        }
    }
}
