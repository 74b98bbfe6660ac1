//! Resident cells of any shape agree with the interpreter.

use wavefold::Array;
use wavefold_codegen::Engine;

use super::harness::{Loaded, agrees, agrees_repeatedly, check_on_gpu, target};
use crate::common::shapes;
use crate::common::trial::{ANY, Exchange};

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_uneven_cells_and_heads_agree_in_every_way() {
    check_on_gpu(shapes::in_every_way(&target()), |trial| agrees_repeatedly(trial, 10));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_narrow_uneven_cells_and_heads_agree_with_the_interpreter() {
    check_on_gpu(shapes::narrow(6), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rescaled_rows_keep_their_precision_at_any_magnitude() {
    let scale = |row: usize, step: usize| {
        if row == 4 { 0.0 } else { 10f32.powi(((7 * row + 5 * step) % 13) as i32 * 4 - 24) }
    };
    let trials =
        [(40, ANY), (100, ANY.rows(1).through(Exchange::L2)), (100, ANY.scattered()), (1030, ANY.gathered())];
    let trials = trials.map(|(units, way)| {
        let way = way.by(Engine::Warp).rescaled();
        shapes::unbounded(units, scale).run_so(&target(), way).expect("it can be rescaled")
    });
    check_on_gpu(trials, |trial| {
        let (got, exact) = (Loaded::new(trial)?.run(&trial.inputs)?, trial.model.interpret(&trial.inputs)?);
        let units = exact["output"].shape()[2];
        let [got, exact] = [&got, &exact].map(|outputs| outputs["output"].data().chunks(units));
        let row = |numbers: &[f32]| Array::from_fn([units], |at| numbers[at]);
        let errors = got.zip(exact).map(|(got, exact)| row(got).relative_error(&row(exact)));
        let mut wrong =
            errors.enumerate().filter(|(_, error)| error.is_nan() || *error > trial.precision.tolerance());
        wrong.next().map_or(Ok(()), |(at, error)| Err(format!("row {at} is off by {error:.1e}").into()))
    });
}
