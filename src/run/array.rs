//! Numbers that stay on a device between calls.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use wavefold_ir::program::InputId;
use wavefold_runtime::cuda::Memory;
use wavefold_runtime::gpu::Receipt;

use super::Device;
use super::device::Cuda;
use crate::array::{element_count, number};
use crate::model::OutputSpec;
use crate::{Array, DType, Model, Result};

/// An output of up to this size may lie in the host's memory, where even a kernel that takes it as input loses little.
const MOST_BYTES_ON_HOST: usize = 4096;
/// Moving an output there or back allocates, which takes as long as about this many downloads.
const CALLS_BEFORE_MOVING: u32 = 64;

/// A dense row-major array on one device.
///
/// The first call that takes it in another dtype converts it on the host, which waits for the device. The array keeps
/// that copy for later calls.
pub struct DeviceArray {
    place: Place,
    /// Its copy in another dtype. A copy in a third hangs on that one, and so on.
    copy: OnceLock<Arc<DeviceArray>>,
    was_downloaded: AtomicBool,
    /// Of an output: for how many calls in a row it would have been better off in the other kind of memory.
    misplaced_calls: u32,
}

#[derive(Clone)]
enum Place {
    Host(Array),
    Gpu {
        cuda: Arc<Cuda>,
        shape: Vec<usize>,
        dtype: DType,
        memory: Memory,
        /// The calls that must succeed for the numbers to be right.
        receipts: Vec<Receipt>,
    },
}

/// The memory that a device needs for such an array.
pub(super) fn bytes_of(shape: &[usize], dtype: DType) -> usize {
    element_count(shape).saturating_mul(dtype.held_as().bytes())
}

impl DeviceArray {
    /// The dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        match &self.place {
            Place::Host(array) => array.shape(),
            Place::Gpu { shape, .. } => shape,
        }
    }

    /// The kind of its numbers.
    pub fn dtype(&self) -> DType {
        match &self.place {
            Place::Host(array) => array.dtype(),
            Place::Gpu { dtype, .. } => *dtype,
        }
    }

    /// Waits for the work queued on the device, and copies the numbers to the host.
    pub fn download(&self) -> Result<Array> {
        self.was_downloaded.store(true, Ordering::Relaxed);
        self.peek()
    }

    /// A download that is no reason to keep an output on the host.
    pub(crate) fn peek(&self) -> Result<Array> {
        match &self.place {
            Place::Host(array) => Ok(array.clone()),
            Place::Gpu { cuda, shape, dtype, memory, receipts } => {
                let words = Receipt::check_after(receipts, &|| cuda.gpu.download(memory))?;
                Array::from_words(shape.clone(), *dtype, words)
            }
        }
    }

    pub(crate) fn upload(device: &Device, array: &Array) -> Result<Self> {
        Self::upload_to(device.as_cuda(), array)
    }

    fn upload_to(cuda: Option<&Arc<Cuda>>, array: &Array) -> Result<Self> {
        let Some(cuda) = cuda else { return Ok(Self::at(Place::Host(array.clone()))) };
        let memory = cuda.gpu.alloc(size_of_val(array.words()))?;
        cuda.gpu.upload(&memory, 0, array.words())?;
        Ok(Self::of_memory(cuda, array.shape().into(), array.dtype(), memory))
    }

    fn at(place: Place) -> Self {
        Self { place, copy: OnceLock::new(), was_downloaded: false.into(), misplaced_calls: 0 }
    }

    /// The same numbers without a copy. On a GPU, whatever changes one changes the other.
    pub(crate) fn alias(&self) -> Self {
        Self::at(self.place.clone())
    }

    /// An `f32` array as one of `dtype`, if that has 16 bits, without rounding it. A model may compute with such numbers.
    pub(crate) fn unrounded_as(&self, dtype: DType) -> Result<Self> {
        let mut place = self.place.clone();
        if matches!(dtype, DType::F16 | DType::Bf16) {
            match &mut place {
                Place::Host(array) => {
                    *array = Array::from_words(array.shape().into(), dtype, array.words().into())?
                }
                Place::Gpu { dtype: own, .. } => *own = dtype,
            }
        }
        Ok(Self::at(place))
    }

    /// An array whose memory has these numbers in the dtype of a model's input or weight.
    pub(super) fn converted_for(&self, model: &Model, input: InputId) -> Result<&Self> {
        let dtype = model.dtype(input);
        if number::is_held_alike(self.dtype(), dtype) {
            return Ok(self);
        }
        let mut last = self;
        while last.dtype() != dtype {
            last = match last.copy.get() {
                Some(copy) => copy,
                None => {
                    let copy = Self::upload_to(self.cuda(), &model.convert(input, &self.peek()?)?)?;
                    last.copy.get_or_init(|| Arc::new(copy))
                }
            };
        }
        Ok(last)
    }

    /// Some consecutive numbers, from this position on. On a GPU it is an alias of them, which depends on no call.
    pub(crate) fn part(&self, start: usize, shape: &[usize]) -> Result<Self> {
        Ok(match &self.place {
            Place::Host(array) => {
                let words = &array.words()[start * array.dtype().words()..];
                let words = &words[..element_count(shape) * array.dtype().words()];
                Self::at(Place::Host(Array::from_words(shape.into(), array.dtype(), words.into())?))
            }
            Place::Gpu { cuda, dtype, memory, .. } => {
                let part = memory.part(bytes_of(&[start], *dtype), bytes_of(shape, *dtype))?;
                Self::of_memory(cuda, shape.into(), *dtype, part)
            }
        })
    }

    /// Copies an array of the same device to this position, unless it is the [`part`](Self::part) there. Both are
    /// held as `f32`.
    pub(crate) fn write(&mut self, start: usize, source: &Self) -> Result<()> {
        self.copy.take();
        match (&mut self.place, &source.place) {
            (Place::Host(array), Place::Host(source)) => {
                array.data_mut()[start..][..source.data().len()].copy_from_slice(source.data());
            }
            (Place::Gpu { cuda, memory, .. }, Place::Gpu { memory: source, .. }) => {
                let target = memory.part(start * size_of::<f32>(), source.bytes())?;
                if target.address() != source.address() {
                    cuda.gpu.copy(&target, source)?;
                }
            }
            _ => unreachable!("the arrays are on one device"),
        }
        Ok(())
    }

    /// Takes the numbers of a small array of the same shape and dtype, without waiting for the device.
    pub(crate) fn set(&mut self, numbers: Array) -> Result<()> {
        self.copy.take();
        match &mut self.place {
            Place::Host(array) => *array = numbers,
            Place::Gpu { cuda, memory, .. } => {
                for (index, &word) in numbers.words().iter().enumerate() {
                    cuda.gpu.fill_with(&memory.part(index * size_of::<f32>(), size_of::<f32>())?, word)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn of_memory(device: &Arc<Cuda>, shape: Vec<usize>, dtype: DType, memory: Memory) -> Self {
        Self::at(Place::Gpu { cuda: device.clone(), shape, dtype, memory, receipts: Vec::new() })
    }

    /// Room for an output, in the memory of `old` if that is on the same device and of the right size.
    ///
    /// Downloading takes longer than a call that `is_brief`. So while a small output is downloaded after every such
    /// call, it is written straight to the host. A longer call might read it there at every step.
    pub(super) fn output(
        device: &Arc<Cuda>,
        output: &OutputSpec,
        old: Option<Self>,
        is_brief: impl Fn() -> bool,
    ) -> Result<Self> {
        let bytes = bytes_of(&output.shape, output.dtype);
        let new = |memory| Self::of_memory(device, output.shape.clone(), output.dtype, memory);
        let reused = old.as_ref().filter(|old| old.cuda().is_some_and(|cuda| Arc::ptr_eq(cuda, device)));
        let Some((old, memory)) =
            reused.zip(reused.and_then(Self::gpu_memory).filter(|it| it.bytes() == bytes))
        else {
            // The old memory may be needed for the new.
            drop(old);
            return Ok(new(device.gpu.alloc(bytes)?));
        };
        let (is_on_host, was_downloaded) = (memory.is_on_host(), old.was_downloaded.load(Ordering::Relaxed));
        let may_be_on_host =
            (is_on_host || was_downloaded) && (1..=MOST_BYTES_ON_HOST).contains(&bytes) && is_brief();
        let suits_host = may_be_on_host && was_downloaded;
        let misplaced_calls = if suits_host == is_on_host { 0 } else { old.misplaced_calls + 1 };
        Ok(if misplaced_calls < CALLS_BEFORE_MOVING && (may_be_on_host || !is_on_host) {
            Self { misplaced_calls, ..new(memory.clone()) }
        } else if suits_host {
            new(device.gpu.alloc_on_host(bytes / size_of::<f32>())?)
        } else {
            new(device.gpu.alloc(bytes)?)
        })
    }

    /// Its memory, if that is `f32` in main memory and no other array shares it.
    pub(super) fn into_host_memory(self) -> Option<Vec<f32>> {
        if let Place::Host(array) = self.place { array.into_unshared() } else { None }
    }

    fn cuda(&self) -> Option<&Arc<Cuda>> {
        if let Place::Gpu { cuda, .. } = &self.place { Some(cuda) } else { None }
    }

    pub(super) fn is_on(&self, device: &Device) -> bool {
        self.cuda().map(Arc::as_ptr) == device.as_cuda().map(Arc::as_ptr)
    }

    pub(super) fn receipts(&self) -> &[Receipt] {
        match &self.place {
            Place::Host(_) => &[],
            Place::Gpu { receipts, .. } => receipts,
        }
    }

    pub(super) fn depend_on(&mut self, calls: &[Receipt]) {
        if let Place::Gpu { receipts, .. } = &mut self.place {
            calls.clone_into(receipts);
        }
    }

    pub(super) fn gpu_memory(&self) -> Option<&Memory> {
        if let Place::Gpu { memory, .. } = &self.place { Some(memory) } else { None }
    }
}

impl fmt::Debug for DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceArray{:?}", self.shape())?;
        if self.dtype() == DType::F32 { Ok(()) } else { write!(f, " {}", self.dtype()) }
    }
}
