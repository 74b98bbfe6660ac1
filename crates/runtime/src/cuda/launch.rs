//! Queuing a kernel.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{
    self, CUlaunchAttribute, CUlaunchAttributeID as Id, CUlaunchAttributeValue, CUresult,
};

use super::driver::Check;
use super::{Function, Gpu};
use crate::{Error, Result};

/// Launches with up to this many arguments allocate nothing.
const INLINE_ARGUMENTS: usize = 64;

/// How a kernel's threads are laid out and scheduled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaunchShape {
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads per block, along x.
    pub threads: u32,
    /// Dynamic shared memory per block.
    pub shared_bytes: u32,
    /// Blocks per cluster along x, which must divide `grid[0]`; 1 for no clusters.
    pub cluster: u32,
    /// Whether all blocks must be resident together. The launch fails if they do not fit.
    pub cooperative: bool,
    /// Whether the kernel may start before the previous one ends (programmatic dependent launch).
    /// It must then run `griddepcontrol.wait` before it touches what that one uses.
    pub overlap_previous: bool,
}

impl LaunchShape {
    /// An ordinary launch with no dynamic shared memory.
    pub fn new(grid: [u32; 3], threads: u32) -> Self {
        Self { grid, threads, shared_bytes: 0, cluster: 1, cooperative: false, overlap_previous: false }
    }

    /// The driver's form of this shape, which points into `attributes`.
    pub(super) fn config(
        &self,
        stream: sys::CUstream,
        attributes: &mut [CUlaunchAttribute],
    ) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: self.grid[2],
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        }
    }

    /// The attributes in use, first in the array, and their number. Older GPUs reject even idle ones.
    fn attributes(&self) -> ([CUlaunchAttribute; 3], usize) {
        let cooperative = attribute(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, |value| value.cooperative = 1);
        let overlap = attribute(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, |value| {
            value.programmaticStreamSerializationAllowed = 1;
        });
        let choices = [
            (self.cluster > 1, cluster_attribute(self.cluster)),
            (self.cooperative, cooperative),
            (self.overlap_previous, overlap),
        ];
        let (mut attributes, mut count) = ([cooperative; 3], 0);
        for (_, attribute) in choices.into_iter().filter(|(wanted, _)| *wanted) {
            attributes[count] = attribute;
            count += 1;
        }
        (attributes, count)
    }
}

pub(super) fn cluster_attribute(blocks: u32) -> CUlaunchAttribute {
    attribute(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, |value| {
        value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: blocks, y: 1, z: 1 };
    })
}

fn attribute(id: Id, set: impl FnOnce(&mut CUlaunchAttributeValue)) -> CUlaunchAttribute {
    let mut value = CUlaunchAttributeValue { pad: [0; 64] };
    set(&mut value);
    CUlaunchAttribute { id, pad: [0; 4], value }
}

impl Gpu {
    /// Queues a kernel.
    ///
    /// # Safety
    ///
    /// The kernel must take exactly `args`, 8 bytes each, and with this shape touch only memory that is
    /// allocated now. If the launch is captured, that memory and `function` must outlive the graph's replays.
    pub unsafe fn launch<'a>(
        &self,
        function: &Function,
        shape: &LaunchShape,
        args: impl IntoIterator<Item = &'a u64, IntoIter: ExactSizeIterator>,
    ) -> Result<()> {
        let args = args.into_iter();
        let mut inline = [ptr::null_mut::<c_void>(); INLINE_ARGUMENTS];
        let mut spilled = Vec::new();
        let pointers = if args.len() <= INLINE_ARGUMENTS {
            &mut inline[..]
        } else {
            spilled.resize(args.len(), ptr::null_mut());
            &mut spilled[..]
        };
        for (pointer, argument) in pointers.iter_mut().zip(args) {
            *pointer = ptr::from_ref(argument).cast_mut().cast();
        }
        // SAFETY: there is a pointer to each argument.
        unsafe { self.launch_pointing(function, shape, pointers) }
    }

    /// Queues a kernel whose one argument is a struct of these words.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub(crate) unsafe fn launch_with_struct(
        &self,
        function: &Function,
        shape: &LaunchShape,
        words: &[u64],
    ) -> Result<()> {
        // SAFETY: the one pointer is to the whole struct.
        unsafe { self.launch_pointing(function, shape, &mut [words.as_ptr().cast_mut().cast()]) }
    }

    unsafe fn launch_pointing(
        &self,
        function: &Function,
        shape: &LaunchShape,
        pointers: &mut [*mut c_void],
    ) -> Result<()> {
        let (mut attributes, count) = shape.attributes();
        self.on_stream(|stream| {
            let config = shape.config(stream, &mut attributes[..count]);
            // SAFETY: the driver only copies the arguments and attributes; the caller vouches for the kernel.
            let status = unsafe {
                sys::cuLaunchKernelEx(&config, function.raw.get(), pointers.as_mut_ptr(), ptr::null_mut())
            };
            match status {
                CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
                | CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE => Err(Error::LaunchRefused),
                CUresult::CUDA_ERROR_NOT_SUPPORTED if shape.cooperative => Err(Error::LaunchRefused),
                status => status.check("launch a kernel"),
            }
        })
    }
}
