//! Numbers that stay on a device between calls.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use wavefold_runtime::cuda::Memory;
use wavefold_runtime::gpu::Receipt;

use super::Device;
use super::device::Cuda;
use crate::array::element_count;
use crate::error::quoted;
use crate::{Array, Arrays, Error, Result};

/// A dense row-major array of `f32` on one device.
pub struct DeviceArray(Place);

#[derive(Clone)]
enum Place {
    Host(Array),
    Gpu {
        cuda: Arc<Cuda>,
        shape: Vec<usize>,
        memory: Memory,
        /// The calls that must succeed for the numbers to be right.
        receipts: Vec<Receipt>,
    },
}

impl DeviceArray {
    /// The dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        match &self.0 {
            Place::Host(array) => array.shape(),
            Place::Gpu { shape, .. } => shape,
        }
    }

    /// Waits for the work queued on the device, and copies the numbers to the host.
    pub fn download(&self) -> Result<Array> {
        match &self.0 {
            Place::Host(array) => Ok(array.clone()),
            Place::Gpu { cuda, shape, memory, receipts } => {
                receipts.iter().try_for_each(Receipt::wait)?;
                Array::new(shape.clone(), cuda.gpu.download(memory)?)
            }
        }
    }

    pub(super) fn upload(device: &Device, array: &Array) -> Result<Self> {
        let Some(cuda) = device.as_cuda() else { return Ok(Self(Place::Host(array.clone()))) };
        let memory = cuda.gpu.alloc(size_of_val(array.data()))?;
        cuda.gpu.upload(&memory, 0, array.data())?;
        Ok(Self::of_memory(cuda, array.shape().into(), memory))
    }

    /// The same numbers without a copy. On a GPU, whatever changes one changes the other.
    pub(crate) fn alias(&self) -> Self {
        Self(self.0.clone())
    }

    /// Some consecutive numbers, from this position on. On a GPU it is an alias of them, which depends on no call.
    pub(crate) fn part(&self, start: usize, shape: &[usize]) -> Result<Self> {
        let count = element_count(shape);
        Ok(match &self.0 {
            Place::Host(array) => Self(Place::Host(Array::new(shape, &array.data()[start..][..count])?)),
            Place::Gpu { cuda, memory, .. } => Self::of_memory(
                cuda,
                shape.into(),
                memory.part(start * size_of::<f32>(), count * size_of::<f32>())?,
            ),
        })
    }

    /// Copies an array of the same device to this position, unless it is the [`part`](Self::part) there.
    pub(crate) fn write(&mut self, start: usize, source: &Self) -> Result<()> {
        match (&mut self.0, &source.0) {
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

    /// Sets every number, without waiting for the device.
    pub(crate) fn fill(&mut self, number: f32) -> Result<()> {
        match &mut self.0 {
            Place::Host(array) => array.data_mut().fill(number),
            Place::Gpu { cuda, memory, .. } => cuda.gpu.fill_with(memory, number)?,
        }
        Ok(())
    }

    pub(super) fn of_memory(device: &Arc<Cuda>, shape: Vec<usize>, memory: Memory) -> Self {
        Self(Place::Gpu { cuda: device.clone(), shape, memory, receipts: Vec::new() })
    }

    /// Room for an output, in the memory of `old` if that is on the same device and of the right size.
    pub(super) fn output(device: &Arc<Cuda>, shape: Vec<usize>, old: Option<Self>) -> Result<Self> {
        let bytes = element_count(&shape).saturating_mul(size_of::<f32>());
        let reused = old.and_then(|old| match old.0 {
            Place::Gpu { cuda, memory, .. } if Arc::ptr_eq(&cuda, device) => Some(memory),
            _ => None,
        });
        let memory = match reused.filter(|memory| memory.bytes() == bytes) {
            Some(memory) => memory,
            None => device.gpu.alloc(bytes)?,
        };
        Ok(Self::of_memory(device, shape, memory))
    }

    /// Its numbers, if they are in main memory and no other array shares them.
    pub(super) fn into_host_memory(self) -> Option<Vec<f32>> {
        if let Place::Host(array) = self.0 { array.into_unshared() } else { None }
    }

    pub(super) fn is_on(&self, device: &Device) -> bool {
        match (&self.0, device.as_cuda()) {
            (Place::Host(_), None) => true,
            (Place::Gpu { cuda, .. }, Some(other)) => Arc::ptr_eq(cuda, other),
            _ => false,
        }
    }

    pub(super) fn receipts(&self) -> &[Receipt] {
        match &self.0 {
            Place::Host(_) => &[],
            Place::Gpu { receipts, .. } => receipts,
        }
    }

    pub(super) fn gpu_memory(&self) -> Option<&Memory> {
        match &self.0 {
            Place::Host(_) => None,
            Place::Gpu { memory, .. } => Some(memory),
        }
    }
}

impl fmt::Debug for DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceArray{:?}", self.shape())
    }
}

/// Arrays on a device, by name, in the order they were added. [`Device::upload`] makes them.
#[derive(Debug, Default)]
pub struct DeviceArrays {
    arrays: Vec<(String, DeviceArray)>,
    /// Memory for the next outputs of these names.
    spare: HashMap<String, DeviceArray>,
}

impl DeviceArrays {
    /// No arrays: what the first call of [`Runner::run_on_device`](crate::Runner::run_on_device) fills.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an array, or replaces and returns the one of that name.
    pub fn insert(&mut self, name: impl Into<String>, array: DeviceArray) -> Option<DeviceArray> {
        let name = name.into();
        if let Some((_, old)) = self.arrays.iter_mut().find(|(other, _)| *other == name) {
            return Some(std::mem::replace(old, array));
        }
        self.arrays.push((name, array));
        None
    }

    /// Takes out the array of this name.
    pub fn remove(&mut self, name: &str) -> Option<DeviceArray> {
        let position = self.iter().position(|(other, _)| other == name)?;
        Some(self.arrays.remove(position).1)
    }

    /// The array of this name.
    pub fn get(&self, name: &str) -> Option<&DeviceArray> {
        self.iter().find_map(|(other, array)| (other == name).then_some(array))
    }

    /// Each name with its array.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &DeviceArray)> {
        self.arrays.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// Moves the array `output` of `outputs` here as `input`, without a copy, as when carrying state from one
    /// call to the next. The next call that fills `outputs` reuses the memory of the array that it replaces.
    pub fn feed(&mut self, input: &str, outputs: &mut Self, output: &str) -> Result<()> {
        let Some(array) = outputs.remove(output) else {
            let names = quoted(outputs.iter().map(|(name, _)| name));
            return Err(Error::argument(format!("there is no array `{output}` among [{names}]")));
        };
        if let Some(replaced) = self.insert(input, array) {
            outputs.spare.insert(output.into(), replaced);
        }
        Ok(())
    }

    /// Waits for the work queued on the device, and copies every array to the host.
    pub fn download(&self) -> Result<Arrays> {
        self.iter().map(|(name, array)| Ok((name, array.download()?))).collect()
    }

    pub(crate) fn get_mut(&mut self, name: &str) -> Option<&mut DeviceArray> {
        self.arrays.iter_mut().find_map(|(other, array)| (other == name).then_some(array))
    }

    /// Memory that the output of this name may overwrite.
    pub(super) fn recycle(&mut self, name: &str) -> Option<DeviceArray> {
        self.remove(name).or_else(|| self.spare.remove(name))
    }

    pub(super) fn receipts(&self) -> impl Iterator<Item = &Receipt> {
        self.iter().flat_map(|(_, array)| array.receipts())
    }

    pub(super) fn depend_on(&mut self, calls: &[Receipt]) {
        for (_, array) in &mut self.arrays {
            if let Place::Gpu { receipts, .. } = &mut array.0 {
                calls.clone_into(receipts);
            }
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.iter().map(|(_, array)| element_count(array.shape()) * size_of::<f32>()).sum()
    }
}
