//! The levels of compiling a foreign call, as text.

use wavefold_codegen::{Ranges, Target};
use wavefold_ir::DType;
use wavefold_runtime::foreign::Pass;
use wavefold_runtime::gpu::planned_for;

use super::{Described, Interface};
use crate::{Device, Error, Options, Result, Stage, pipeline};

impl Interface {
    /// Every stage for a call with such inputs, on this device if it is a GPU, and else on a typical one. It compiles
    /// nothing.
    ///
    /// `inputs` are those of the forward pass, and `dtype` is as for [`Hosted::prepare`](super::Hosted::prepare).
    pub fn inspect(
        &self,
        inputs: &[Option<Described>],
        dtype: DType,
        device: &Device,
        options: &Options,
    ) -> Result<Vec<(Stage, String)>> {
        let model = &self.model;
        let (signature, _) = self.signature(Pass::Forward { room: usize::MAX }, inputs, dtype)?;
        if signature.sizes.values().any(|&size| size == 0) {
            return Err(Error::input("a call without rows or steps runs nothing".into()));
        }
        let target = device.target().cloned().or_else(|| Target::named(crate::inspect::DEFAULT_ARCH));
        let request = pipeline::request(model, options, target.expect("the default has a typical card"));
        let schedule = model.schedule_for(&request);
        let (request, sizes) = planned_for(schedule, &request, &signature);
        let mut ranges = Ranges::new(&schedule.nests, &|input| model.weight_data(input));
        ranges.forget_weights();
        let plan = wavefold_codegen::plan(schedule, &ranges, &request, &sizes).map_err(Error::argument)?;
        let show =
            |&stage: &Stage| Ok((stage, stage.show(model, || Ok((plan.clone(), signature.sizes.clone())))?));
        Stage::ALL.iter().map(show).collect()
    }
}
