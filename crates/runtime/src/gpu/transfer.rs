//! The kernel that makes many transfers in one launch. Their list is its argument, so nothing is uploaded.

use crate::Result;
use crate::cuda::{Function, Gpu, LaunchShape, compile_cached};
use crate::error::narrow;
use crate::foreign::Transfer;

const SOURCE: &str = include_str!("transfer.cu");
// These three are as in the source.
const MOST: usize = 96;
const SIDE: usize = 64;
const THREADS: u32 = 256;

pub(super) struct Mover(Function);

impl Mover {
    pub fn new(gpu: &Gpu, arch: &str) -> Result<Self> {
        Ok(Self(gpu.load(&compile_cached(SOURCE, arch)?.cubin)?.function("wavefold_transfer")?))
    }

    /// # Safety
    ///
    /// Both ends of each transfer must be allocated on the GPU, and no target may overlap another end.
    pub unsafe fn run(&self, gpu: &Gpu, transfers: &[Transfer]) -> Result<()> {
        for transfers in transfers.chunks(MOST) {
            let (mut list, mut blocks) = ([[u64::MAX; 5]; MOST], 0);
            for (entry, &Transfer { source, target, shape: [rows, columns], transposes }) in
                list.iter_mut().zip(transfers)
            {
                let how = source.1 as u64 | (target.1 as u64) << 8 | u64::from(transposes) << 16;
                *entry = [source.0, target.0, rows as u64, columns as u64, blocks as u64 | how << 32];
                blocks += match transposes {
                    true => rows.div_ceil(SIDE) * columns.div_ceil(SIDE),
                    false => (rows * columns).div_ceil(SIDE * SIDE),
                };
            }
            let shape =
                LaunchShape::new([narrow::<i32, _>("the number of blocks", blocks)? as u32, 1, 1], THREADS);
            // SAFETY: the list is laid out as the kernel's one argument, and the caller vouches for its addresses.
            unsafe { gpu.launch_with_struct(&self.0, &shape, list.as_flattened()) }?;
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
            assert!(crate::cuda::compile(super::SOURCE, arch).unwrap().cubin.starts_with(b"\x7fELF"));
        }
    }
}
