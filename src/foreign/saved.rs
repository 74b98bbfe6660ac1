//! How much a forward pass saves, for a caller that must find room before the sizes are known.

use wavefold_codegen::{Plan, Ranges, Storage, Target, least_saved};
use wavefold_ir::{DType, Extent, SizeId, Sizes};

use super::Interface;
use crate::model::extents;
use crate::{Options, Precision, pipeline};

/// The batch that a GPU's plan is made for, to see what it keeps of large states.
const TYPICAL_SIZE: usize = 16;
/// A size at which rounding it up to whole chunks hardly shows.
const LARGE_SIZE: usize = 1 << 10;
/// For another batch or GPU, a plan may keep so many times as many checkpoints.
const CHECKPOINT_MARGIN: usize = 2;

/// One term of the bytes that a forward pass saves.
pub struct SavedArray {
    /// It takes these bytes times the product of the sizes.
    pub bytes: usize,
    /// Their names.
    pub sizes: Vec<String>,
}

impl Interface {
    /// What is nearly always enough. It depends on no device, so that a traced call and a real one agree.
    pub fn saved_arrays(&self, options: &Options, is_on_gpu: bool) -> Vec<SavedArray> {
        let total = |arrays: &[SavedArray]| -> f64 {
            arrays.iter().map(|it| it.bytes as f64 * (LARGE_SIZE as f64).powi(it.sizes.len() as i32)).sum()
        };
        let every_step = self.saved_in_every_step(options.precision);
        let sparse = is_on_gpu.then(|| self.saved_as_planned(options)).flatten();
        sparse.filter(|sparse| total(sparse) < total(&every_step)).unwrap_or(every_step)
    }

    fn saved_in_every_step(&self, precision: Precision) -> Vec<SavedArray> {
        let schedule = self.model.schedule();
        let (names, formulas) = (&schedule.nests.sizes, &schedule.nests.formulas);
        let saved = least_saved(schedule, precision.to_ir()).into_iter().map(|(buffer, is_narrow)| {
            let ty = &schedule.nests.buffers[buffer].ty;
            let bytes = if is_narrow { DType::F16 } else { ty.dtype.held_as() }.bytes();
            let mut array = SavedArray { bytes, sizes: Vec::new() };
            for extent in extents(ty) {
                match extent {
                    Extent::Fixed(length) => array.bytes = array.bytes.saturating_mul(length),
                    Extent::Named(size) => {
                        array.sizes.extend(formulas.origins(size).into_iter().map(|it| names[it].clone()))
                    }
                }
            }
            array
        });
        saved.collect()
    }

    /// By the plan for a typical call and GPU. None unless matrices are saved, since only those are computed again.
    fn saved_as_planned(&self, options: &Options) -> Option<Vec<SavedArray>> {
        let (model, schedule) = (&self.model, self.model.schedule());
        schedule.saved_buffers().iter().find(|&&it| schedule.nests.buffers[it].ty.shape.rows() > 1)?;
        let target = Target::named(crate::inspect::DEFAULT_ARCH)?;
        let request = pipeline::request(model, options, target);
        let schedule = model.schedule_for(&request);
        let mut ranges = Ranges::new(&schedule.nests, &|input| model.weight_data(input));
        ranges.forget_weights();
        let sizes = self.sizes_by(|_| TYPICAL_SIZE);
        let plan = wavefold_codegen::plan(schedule, &ranges, &request, &sizes).ok()?;
        let saved = plan.saved(&plan.passes(&sizes)?);
        Some(saved.into_iter().flat_map(|storage| self.terms(&plan, storage)).collect())
    }

    /// Memory is proportional to some sizes. Where one of those is rounded up, a term without it covers that.
    fn terms(&self, plan: &Plan, storage: Storage) -> Vec<SavedArray> {
        let program = self.model.program();
        let margin = if let Storage::Scratch(_) = storage { CHECKPOINT_MARGIN } else { 1 };
        let bytes = |unit: Option<SizeId>| {
            plan.bytes(storage, &self.sizes_by(|size| if Some(size) == unit { 1 } else { LARGE_SIZE }))
        };
        let given = program.sizes.ids().filter(|&size| !program.formulas.derives(size));
        let factors = Vec::from_iter(given.filter(|&size| bytes(Some(size)) < bytes(None)));
        let rounded = factors.iter().filter(|&&it| bytes(Some(it)).saturating_mul(LARGE_SIZE) > bytes(None));
        let each = [None].into_iter().chain(rounded.copied().map(Some)).map(|unit| {
            let sizes = factors.iter().filter(|&&size| Some(size) != unit);
            let each = sizes.clone().fold(bytes(unit), |bytes, _| bytes.div_ceil(LARGE_SIZE));
            SavedArray {
                bytes: each.saturating_mul(margin),
                sizes: sizes.map(|&it| program.sizes[it].clone()).collect(),
            }
        });
        each.collect()
    }

    fn sizes_by(&self, length: impl Fn(SizeId) -> usize) -> Sizes {
        let program = self.model.program();
        let mut sizes = program.sizes.ids().map(length).collect();
        program.formulas.apply(&mut sizes);
        sizes
    }
}
