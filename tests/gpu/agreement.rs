//! Every strategy agrees with the interpreter, on many models and at sizes that take many launches.

use wavefold::models::{Kind, Stack};
use wavefold::{Precision, Strategy};
use wavefold_codegen::Engine;

use super::harness::{Loaded, agrees, agrees_repeatedly, check_on_gpu, target};
use crate::common::suites::{self, STEPPED, stepped_and_auto};
use crate::common::trial::{ANY, Trial};
use crate::common::{fused, wide};

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_every_strategy_and_exchange() {
    check_on_gpu(suites::every_way(&target()), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_smoke_row_reductions() {
    let stepped = Trial::of_kind(Kind::LayerNormLstm, [11, 20, 3, 2]).strategy(Strategy::Stepped);
    check_on_gpu(
        suites::every_layout(&target(), Kind::LayerNormLstm, 3).into_iter().chain([stepped]),
        agrees,
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_nests_agree_with_the_interpreter() {
    check_on_gpu(suites::nests().take(32).flat_map(stepped_and_auto), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_operations_agree_with_the_interpreter() {
    check_on_gpu(suites::operations(), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_tangles_agree_with_the_interpreter() {
    check_on_gpu(suites::tangles().take(12).flat_map(stepped_and_auto), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_stacks_agree_with_the_interpreter() {
    check_on_gpu(suites::stacks().skip(200).take(16).flat_map(stepped_and_auto), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_cells_run_resident() {
    check_on_gpu(suites::resident_cells(), agrees);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_wide_random_cells_agree_in_every_way() {
    let trials = wide::random_cells(&target(), 66);
    assert_eq!(trials.len(), 66);
    check_on_gpu(trials, agrees);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_wide_stacks_agree_in_every_way() {
    let trials = [wide::stacks(&target(), 66), wide::separate_heads(&target())].concat();
    assert_eq!(trials.len(), 69);
    check_on_gpu(trials, |trial| agrees_repeatedly(trial, 20));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_split_k_reductions_of_different_sizes_repeat_their_bits() {
    // A GRU reduces the K slices of one gate of its input, and then three of its state.
    let trials = [[33, 372, 40, 1], [9, 256, 40, 2]].map(|shape| {
        let trial = Trial::of_kind(Kind::Gru, shape).precision(Precision::F16);
        trial.run_so(&target(), ANY.by(Engine::Warp).split_k(2)).unwrap()
    });
    check_on_gpu(trials, |trial| agrees_repeatedly(trial, 300));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_marked_words_are_fresh_in_every_call() {
    check_on_gpu(wide::marked(&target()), |trial| agrees_repeatedly(trial, 50));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_fused_reductions_agree_at_their_extremes() {
    check_on_gpu(fused::extremes(), |trial| agrees_repeatedly(trial, 20));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_fused_reductions_agree_in_every_shape() {
    check_on_gpu(fused::every_shape(&target()).into_iter().chain([fused::computed_keys()]), agrees);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_smoke_fused_reductions() {
    check_on_gpu(fused::programs(), agrees);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn gpu_smoke_wide_layers() {
    let target = target();
    let trial = Trial::of_kind(Kind::Lstm, [40, 260, 3, 2]).precision(Precision::Tf32);
    let trials = wide::WAYS.map(|way| trial.strategy(Strategy::Auto).run_so(&target, way).unwrap());
    check_on_gpu(trials, agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_short_calls_of_a_wide_layer_agree_with_long_ones() {
    let stack = Stack::new(Kind::Lstm, 512, 1);
    let trial = Trial::of_stack(&stack, 300, 1).strategy(Strategy::Auto).precision(Precision::F16);
    check_on_gpu([trial], |trial| {
        let mut loaded = Loaded::new(trial)?;
        [1, 9, 1]
            .into_iter()
            .try_for_each(|length| loaded.agrees(&stack.random_inputs(300, length, 3)?).map(drop))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_library_cells_run_resident() {
    check_on_gpu(suites::library_cells(), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_stacks_with_options_agree_with_the_interpreter() {
    let both_ways =
        |(turn, trial): (usize, Trial)| [trial.strategy(suites::rotate(&STEPPED, turn / 3)), trial];
    check_on_gpu(suites::stacks_with_options().enumerate().flat_map(both_ways), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_ragged_tiles_end_at_their_longest_row() {
    check_on_gpu(suites::ragged_tiles(&target()), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_wide_inputs_are_multiplied_ahead() {
    check_on_gpu(suites::wide_inputs().into_iter().chain([wide::repeated_product()]), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_the_gallery_agrees_with_the_interpreter() {
    check_on_gpu(suites::gallery().flat_map(stepped_and_auto), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rings_between_layers_wrap_around() {
    check_on_gpu(suites::every_layout(&target(), Kind::Lstm, 100), agrees);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_stack_too_deep_for_one_launch_runs_in_chunks() {
    let target = target();
    check_on_gpu(suites::deep_stacks(&target), |trial| {
        trial.takes_passes_and_chunks(&target)?;
        agrees(trial)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_batch_too_large_for_one_launch_runs_in_waves() {
    let target = target();
    let rows = 300 * target.sm_count + 1;
    let trials = [
        Trial::of_kind(Kind::RnnTanh, [rows, 7, 3, 1]),
        Trial::of_kind(Kind::Lstm, [rows / 2, 4, 3, 2]).precision(Precision::F16),
    ];
    check_on_gpu(trials, |trial| {
        agrees(trial)?;
        if trial.launches(&target)? > 1 { Ok(()) } else { Err("it took one launch".into()) }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_long_stepped_run_agrees_each_time() {
    let trial = Trial::of_kind(Kind::Lstm, [3, 12, 613, 3]);
    // The second call finds the count of steps where the first left it.
    check_on_gpu(STEPPED.map(|strategy| trial.strategy(strategy)), |trial| {
        Loaded::new(trial)?.two_calls().map(drop)
    });
}
