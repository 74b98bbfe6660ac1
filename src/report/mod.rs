//! A profile as one self-contained HTML page: measured here into plain data, which `page` renders.

mod contest;
mod cudnn;
mod highlight;
mod page;
mod peaks;
mod roofline;
#[cfg(test)]
mod tests;
mod work;

use std::path::Path;

use wavefold_codegen::Target;

use self::contest::Entrant;
use self::peaks::Peaks;
use self::work::Work;
use crate::import::StateDict;
use crate::{Arrays, Device, Error, Import, Model, Options, Profile, Result, Runner, Stage, draw, pipeline};

/// What a profile on the CPU shows the CUDA for.
const TYPICAL_ARCH: &str = "sm_90a";

/// A call to report on, and where its model came from.
#[allow(missing_docs)]
pub struct Subject<'a> {
    pub path: &'a Path,
    pub import: &'a Import,
    pub model: &'a Model,
    pub device: &'a Device,
    pub options: &'a Options,
    pub inputs: &'a Arrays,
}

/// Everything that the page shows.
struct Report {
    title: String,
    is_gpu: bool,
    /// The name and shape of each input and output.
    arrays: Vec<(String, Vec<usize>)>,
    profile: Profile,
    entrants: Vec<Entrant>,
    work: Work,
    peaks: Option<Peaks>,
    /// The iteration space, as SVG.
    wavefront: String,
    /// The plan and its CUDA, or why there are none.
    code: Result<(String, String), String>,
}

impl Subject<'_> {
    /// The page for a profile that `runner` has just made of this call. It also times the other ways to run it.
    pub fn page(&self, runner: &mut Runner, profile: &Profile) -> Result<String> {
        Ok(page::render(&self.measure(runner, profile)?))
    }

    fn measure(&self, runner: &mut Runner, profile: &Profile) -> Result<Report> {
        let Self { path, model, device, options, inputs, .. } = *self;
        let sizes = model.bind(inputs.iter().map(|(name, array)| (name, array.shape())))?;
        if let Some((empty, _)) = sizes.iter().find(|(_, size)| **size == 0) {
            let name = &model.program().sizes[empty];
            return Err(Error::input(format!("`{name}` is 0, so the call has no work to report on")));
        }
        let outputs = runner.run(inputs)?;
        let code = if device.is_gpu() {
            Ok((runner.inspect(Stage::Plan)?, runner.inspect(Stage::Cuda)?))
        } else {
            let target = Target::named(TYPICAL_ARCH).expect("it is a listed architecture");
            let plan = pipeline::plan(model, &pipeline::request(model, options, target), &sizes);
            plan.map(|plan| (plan.to_string(), plan.cuda())).map_err(|error| error.to_string())
        };
        let mut entrants = contest::hold(self, profile, &outputs);
        if let Some(gpu) = device.gpu() {
            entrants.extend(cudnn::entrants(gpu, self, StateDict::open(path, self.import), &outputs));
        }
        let arrays = || inputs.iter().chain(outputs.iter());
        let array_bytes = arrays().map(|(_, array)| size_of_val(array.words())).sum();
        Ok(Report {
            title: path.file_name().unwrap_or_default().to_string_lossy().into(),
            is_gpu: device.is_gpu(),
            arrays: arrays().map(|(name, array)| (name.into(), array.shape().into())).collect(),
            profile: profile.clone(),
            entrants,
            work: Work::of(model, &sizes, profile.precision, array_bytes),
            peaks: match device.gpu() {
                Some(gpu) => Peaks::of_gpu(gpu.properties(), profile.precision),
                None => Peaks::of_cpu(options).ok(),
            },
            wavefront: draw::space::draw(model.name(), model.schedule(), &sizes),
            code,
        })
    }
}
