//! A model's file, loaded under options that are given as text, as the bindings for other languages take them.

use std::path::Path;

use super::{DeviceChoice, SharedRunner};
use crate::{Arrays, Device, Error, Import, Model, Options, Result};

/// Where a model's file is.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum ModelFile<'a> {
    Path(&'a Path),
    Bytes(&'a [u8]),
}

/// The options of [`Import`] and [`Options`], by their names. What is None has its default.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Opening<'a> {
    pub device: Option<&'a str>,
    pub precision: Option<&'a str>,
    pub threads: usize,
    pub module: Option<&'a str>,
    pub batch_first: Option<bool>,
    pub nonlinearity: Option<&'a str>,
    pub inputs_like: Arrays,
}

/// A model on its device.
#[allow(missing_docs)]
pub struct Opened {
    pub model: Model,
    pub device: Device,
    pub runner: SharedRunner,
}

impl Opening<'_> {
    /// Reads the model and loads it.
    pub fn open(&self, file: ModelFile) -> Result<Opened> {
        let name = self.device.unwrap_or("auto");
        let choice = name.parse::<DeviceChoice>();
        let device =
            choice.map_err(|hint| Error::argument(format!("unknown device `{name}`; {hint}")))?.open()?;
        let precision = self.precision.map(str::parse).transpose()?.unwrap_or_default();
        let options = Options::new().precision(precision).threads(self.threads);

        let nonlinearity = self.nonlinearity.map(str::parse).transpose()?;
        let import = self.module.into_iter().fold(Import::new(), Import::module);
        let import = self.batch_first.into_iter().fold(import, Import::batch_first);
        let import =
            nonlinearity.into_iter().fold(import, Import::nonlinearity).inputs_like(&self.inputs_like);
        let model = match file {
            ModelFile::Path(path) => import.open(path)?,
            ModelFile::Bytes(bytes) => import.from_bytes(bytes)?,
        };
        Ok(Opened { runner: model.load(&device, &options)?.into_shared(), model, device })
    }
}
