//! Arrays by name that stay on a device between calls.

use std::collections::HashMap;

use wavefold_runtime::gpu::Receipt;

use super::array::{DeviceArray, bytes_of};
use crate::array::Metadata;
use crate::error::quoted;
use crate::{Arrays, Error, Model, Result};

/// Arrays on a device, by name, in the order they were added. [`Device::upload`](crate::Device::upload) makes them.
#[derive(Debug, Default)]
pub struct DeviceArrays {
    arrays: Vec<(String, DeviceArray)>,
    /// Memory for the next outputs of these names.
    spare: HashMap<String, DeviceArray>,
    /// That of the arrays that were uploaded.
    pub(super) metadata: Metadata,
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
        let arrays = self.iter().map(|(name, array)| Ok((name, array.download()?)));
        Ok(arrays.collect::<Result<Arrays>>()?.with_metadata(self.metadata.clone()))
    }

    /// Aliases of these inputs in the model's dtypes, or None if they have those already.
    pub(crate) fn converted_for(&self, model: &Model) -> Result<Option<Self>> {
        let misfit = |name, array: &DeviceArray| {
            model.find_input(name).filter(|&input| model.dtype(input) != array.dtype())
        };
        if self.iter().all(|(name, array)| misfit(name, array).is_none()) {
            return Ok(None);
        }
        let mut converted = Self::new();
        for (name, array) in self.iter() {
            let array = misfit(name, array).map_or(Ok(array), |input| array.converted_for(model, input))?;
            converted.insert(name, array.alias());
        }
        Ok(Some(converted))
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
        self.arrays.iter_mut().for_each(|(_, array)| array.depend_on(calls));
    }

    pub(super) fn bytes(&self) -> usize {
        self.iter().map(|(_, array)| bytes_of(array.shape(), array.dtype())).sum()
    }
}
