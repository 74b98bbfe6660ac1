//! The kernel that makes many transfers in one launch. Their list is its argument, so nothing is uploaded.

use wavefold_ir::DType;

use super::compiler::Compiler;
use crate::Result;
use crate::cuda::{Function, Gpu, LaunchShape};
use crate::error::narrow;
use crate::foreign::{End, Strided, Transfer};

const SOURCE: &str = include_str!("transfer.cu");
// These five are as in the source.
const MOST: usize = 56;
const SIDE: usize = 64;
const THREADS: u32 = 256;
const HEAD_WORDS: usize = 2;
const ENTRY_WORDS: usize = 9;

pub(super) struct Mover(Function);

/// What is done to some memory. The address of each end is an offset from the address at a position.
#[derive(Clone, Copy, Debug)]
pub(super) enum Move {
    Copy {
        transfer: Transfer,
        source: usize,
        target: usize,
    },
    Zero {
        target: usize,
        start: End,
        elements: usize,
    },
    /// A result that is already in place is only spoilt, if need be.
    Guard {
        target: usize,
        dtype: DType,
        elements: usize,
    },
}

/// As in the source.
#[derive(Clone, Copy)]
enum Mode {
    Dense,
    Strided,
    Transposed,
    Zero,
    Guard,
}

/// Makes a call's last transfers spoil all its results, if it has raised its error flag.
#[derive(Clone, Copy)]
pub(super) struct Guard {
    /// The position of the flag's address.
    pub error_flag: usize,
    /// The address that a raised flag is copied to for the host.
    pub report: u64,
}

/// One launch.
pub(super) struct Transfers {
    function: Function,
    shape: LaunchShape,
    words: Box<[u64; HEAD_WORDS + ENTRY_WORDS * MOST]>,
    /// The words that an address is added to, each with the position of that.
    patches: Vec<(usize, usize)>,
}

impl Mover {
    pub fn new(compiler: &Compiler) -> Result<Self> {
        Ok(Self(compiler.gpu.load(&compiler.compile(SOURCE)?.code)?.function("wavefold_transfer")?))
    }

    /// No target may overlap another end.
    pub fn launches(&self, moves: &[Move], guard: Option<Guard>) -> Result<Vec<Transfers>> {
        moves.chunks(MOST).map(|moves| self.launch(moves, guard)).collect()
    }

    fn launch(&self, moves: &[Move], guard: Option<Guard>) -> Result<Transfers> {
        let (mut words, mut blocks) = (Box::new([u64::MAX; _]), 0);
        let mut patches = Vec::from_iter(guard.map(|guard| (0, guard.error_flag)));
        words[..HEAD_WORDS].copy_from_slice(&[0, guard.map_or(0, |guard| guard.report)]);
        for (at, &one) in (HEAD_WORDS..).step_by(ENTRY_WORDS).zip(moves) {
            let (mode, Transfer { source, target, via, layout }) = one.described();
            match one {
                Move::Copy { source, target, .. } => patches.extend([(at, source), (at + 1, target)]),
                Move::Zero { target, .. } | Move::Guard { target, .. } => patches.push((at + 1, target)),
            }
            let how = u32::from_le_bytes([source.dtype as u8, via as u8, target.dtype as u8, mode as u8]);
            let sizes = layout.shape.into_iter().chain(layout.strides).map(|size| size as u64);
            let entry = [source.address, target.address].into_iter().chain(sizes);
            let entry = entry.chain([blocks as u64 | u64::from(how) << 32]);
            words[at..].iter_mut().zip(entry).for_each(|(word, value)| *word = value);
            blocks += match mode {
                Mode::Guard => 1,
                Mode::Transposed => layout.shape[1].div_ceil(SIDE) * layout.shape[2].div_ceil(SIDE),
                _ => layout.elements().div_ceil(SIDE * SIDE).max(1),
            };
        }
        let shape =
            LaunchShape::new([narrow::<i32, _>("the number of blocks", blocks)? as u32, 1, 1], THREADS);
        Ok(Transfers { function: self.0.clone(), shape, words, patches })
    }
}

impl Move {
    fn described(self) -> (Mode, Transfer) {
        let onto = |target: End, elements| Transfer {
            source: target,
            target,
            via: target.dtype,
            layout: Strided::dense(elements),
        };
        match self {
            Self::Copy { transfer, .. } if transfer.layout.is_dense() => (Mode::Dense, transfer),
            Self::Copy { transfer, .. } if transfer.layout.is_transposed() => (Mode::Transposed, transfer),
            Self::Copy { transfer, .. } => (Mode::Strided, transfer),
            Self::Zero { start, elements, .. } => (Mode::Zero, onto(start, elements)),
            Self::Guard { dtype, elements, .. } => (Mode::Guard, onto(End { address: 0, dtype }, elements)),
        }
    }
}

impl Transfers {
    /// # Safety
    ///
    /// All that its moves make of these addresses must be allocated.
    pub unsafe fn run(&self, gpu: &Gpu, addresses: &[u64]) -> Result<()> {
        let mut words = *self.words;
        self.patches.iter().for_each(|&(word, position)| words[word] += addresses[position]);
        // SAFETY: the words are laid out as the kernel's one argument, and the caller vouches for its addresses.
        unsafe { gpu.launch_with_struct(&self.function, &self.shape, &words) }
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
