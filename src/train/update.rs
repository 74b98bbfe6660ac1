//! One step of an optimiser, as a model. Each array that it both takes and returns is state for the next step.

use super::Optimizer;
use crate::{IntTensor, List, Model, Result, Tensor, dims};

pub(super) const WEIGHTS: &str = "value";
pub(super) const GRADIENTS: &str = "gradients";
/// The same array again, seen as one tensor.
pub(super) const ALL_GRADIENTS: &str = "all_gradients";
/// Not 0 if the call that made the gradients failed.
pub(super) const ERROR_FLAG: &str = "error_flag";
pub(super) const LEARNING_RATE: &str = "learning_rate";
pub(super) const LOSS: &str = "loss";
pub(super) const NORM: &str = "gradient_norm";
pub(super) const UPDATES: &str = "updates";
pub(super) const SKIPPED: &str = "skipped_steps";
pub(super) const SEED: &str = "seed";
pub(super) const LOSS_SCALE: &str = "loss_scale";
/// The steps since the scale changed.
pub(super) const STREAK: &str = "steps_at_this_scale";

/// These two are the defaults of PyTorch's `GradScaler`.
pub(super) const FIRST_SCALE: f32 = 65536.0;
const GROWTH_INTERVAL: i32 = 2000;
/// The scale stays within this factor of 1, so that it can always come back.
const SCALE_LIMIT: f32 = (1_u64 << 32) as f32;
/// The state that is `i64`.
pub(super) const COUNTS: [&str; 4] = [UPDATES, SKIPPED, STREAK, SEED];

/// The update of flat arrays of this shape.
pub(super) fn model(optimizer: &Optimizer, [rows, width]: [usize; 2], is_scaled: bool) -> Result<Model> {
    let model = Model::trace(|io| {
        let scalar = |name| io.input::<Tensor>(name, dims![1]);
        let flat = |name| io.input::<List<Tensor>>(name, dims![rows, width]);
        let [loss, scale] = [LOSS, LOSS_SCALE].map(scalar);
        let [updates, skipped, streak, seed] = COUNTS.map(|name| io.input::<IntTensor>(name, dims![1]));

        let unscale = 1.0 / scale;
        let all = io.input::<Tensor>(ALL_GRADIENTS, dims![rows, width]) * unscale;
        let norm = (all * all).row_sum().reshape([rows]).row_sum().sqrt();
        let is_finite = norm.at_most(f32::MAX);
        // A loss that is not finite comes from the batch, and so says nothing about the scale.
        let has_loss = loss.abs().at_most(f32::MAX);
        let is_sound = is_finite & has_loss & scalar(ERROR_FLAG).equals(0.0);

        let factor = optimizer.clipping(norm) * unscale;
        let update = optimizer.update((updates + 1).to_float(), scalar(LEARNING_RATE));
        let names = [&[WEIGHTS], optimizer.moments()].concat();
        let old = List::zip_all(names.iter().map(|name| flat(name))).zip(flat(GRADIENTS));
        let new = old.map(|(old, gradient)| is_sound.select(update(old.clone(), gradient * factor), old));
        names.iter().zip(new.unzip_all()).for_each(|(name, array)| io.output(name, array));

        let streak = is_finite.select(streak + 1, 0.into());
        let grows = streak.at_least(GROWTH_INTERVAL);
        let next_scale =
            is_finite.select(grows.select(scale * 2.0, scale), has_loss.select(scale * 0.5, scale));
        io.output(LOSS, loss);
        io.output(NORM, norm);
        io.output(
            LOSS_SCALE,
            if is_scaled { next_scale.clamp(1.0 / SCALE_LIMIT, SCALE_LIMIT) } else { scale },
        );
        io.output(UPDATES, updates + is_sound.to_int());
        io.output(SKIPPED, skipped + (!is_sound).to_int());
        io.output(STREAK, grows.select(0.into(), streak));
        io.output(SEED, seed + 1);
    });
    Ok(model?.with_name("optimizer"))
}
