//! What the planner decides, which needs no GPU. Tiles and estimates are left free to be tuned.

mod common;

use std::collections::BTreeSet;

use common::failures::{Outcome, check_all};
use common::suites::{self, STEPPED, hopper};
use common::trial::{Exchange, Trial};
use common::wide;
use regex::Regex;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{
    Array, Arrays, IntTensor, List, Model, Precision, Scenario, Stage, Strategy, Tensor, dims, internal,
};
use wavefold_codegen::{Command, Target};

fn is_resident(trial: &Trial) -> Outcome {
    if trial.plan(&hopper())?.is_resident() { Ok(()) } else { Err("it is not resident".into()) }
}

#[test]
fn every_library_cell_is_resident() {
    check_all(suites::library_cells(), is_resident);
}

#[test]
fn ragged_reset_reversed_and_bidirectional_stacks_are_resident() {
    check_all(suites::stacks_with_options(), is_resident);
}

#[test]
fn resets_and_lengths_add_no_exchange_and_keep_the_formats() {
    let notes = |stack: Stack| {
        let plan = Trial::of_stack(&stack, 512, 9).plan(&hopper()).unwrap().to_string();
        let notes = Regex::new("as [A-Za-z0-9]+,|exchanges .*").unwrap();
        notes.find_iter(&plan).map(|note| note.as_str().to_owned()).collect::<Vec<_>>()
    };
    let plain = Stack::new(Kind::Lstm, 128, 2);
    assert_eq!(notes(plain.clone()), ["as SplitF16,", "as SplitF16,", "exchanges h"]);
    assert_eq!(notes(plain.clone().resets()), notes(plain.clone()));
    assert_eq!(notes(plain.clone().ragged()), notes(plain));
}

#[test]
fn both_directions_of_a_layer_share_a_launch() {
    let stack = Stack::new(Kind::Lstm, 64, 3).direction(Direction::Bidirectional);
    // The last joins the two directions of the output.
    assert_eq!(Trial::of_stack(&stack, 8, 20).launches(&hopper()).unwrap(), 3 + 1);
}

#[test]
fn a_matrix_that_the_length_chooses_is_not_packed_ahead() {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["length", 4]);
        let matrices: List<Tensor> = io.weight("matrices", &Array::from_fn([2, 4, 4], |at| at as f32));
        // The first matrix `length` times, and then the second.
        io.output("y", xs.last().matmul(xs.map(|_| matrices).interleave().slice(..2).at(1)));
    });
    let trial =
        Trial::new("chosen", (model.unwrap(), Arrays::from([("xs", Array::from_fn([1, 4], |_| 1.0))])));
    assert!(common::both::run(&trial.model, &trial.inputs).is_ok());
    assert!(!trial.plan(&hopper()).unwrap().to_string().contains("Packs"));
}

#[test]
fn a_convolution_is_one_launch() {
    let trial = Trial::new("convolution", common::gallery::convolution::example().unwrap());
    assert_eq!(trial.strategy(Strategy::Auto).launches(&hopper()).unwrap(), 1);
}

#[test]
fn random_cells_are_resident() {
    check_all(suites::resident_cells(), is_resident);
}

#[test]
fn any_model_has_a_plan_for_the_strategies_that_promise_one() {
    let trials = suites::nests().take(100).chain(suites::tangles().take(100)).chain(suites::gallery());
    check_all(trials.flat_map(suites::stepped_and_auto), |trial| {
        if trial.launches(&hopper())? > 0 { Ok(()) } else { Err("nothing is launched".into()) }
    });
}

#[test]
fn an_ordinary_stack_is_one_launch_by_default() {
    let trial =
        Trial::of_kind(Kind::Lstm, [64, 128, 50, 4]).strategy(Strategy::Auto).precision(Precision::F16);
    assert_eq!(trial.launches(&hopper()).unwrap(), 1);
}

#[test]
fn a_stack_too_deep_for_the_gpu_takes_passes_and_chunks() {
    check_all(suites::deep_stacks(&hopper()), |trial| trial.takes_passes_and_chunks(&hopper()));
}

#[test]
fn the_wide_trials_cover_every_way() {
    let names: Vec<_> = wide::all(&hopper()).into_iter().map(|trial| trial.name).collect();
    for words in wide::WAYS.map(|words| words.join(", ")) {
        assert!(names.iter().any(|name| name.ends_with(&words)), "{words}");
    }
}

#[test]
fn a_large_stepped_stack_gathers_nothing_between_hyperplanes() {
    let launches = |length| {
        let trial = Trial::of_kind(Kind::Lstm, [256, 256, length, 3]).strategy(Strategy::Stepped);
        assert!(trial.plan(&hopper()).unwrap().to_string().contains("by warpgroups"));
        trial.launches(&hopper()).unwrap()
    };
    // One launch converts the input and the initial state.
    assert_eq!([launches(4), launches(5)], [1 + 6, 1 + 7]);
}

#[test]
fn a_reduce_over_products_of_data_is_one_launch_that_stores_only_its_results() {
    check_all(common::fused::programs(), |trial| {
        let (plan, sizes) = (trial.plan(&hopper())?, internal::bind(&trial.model, &trial.inputs)?);
        let commands = plan.commands(&sizes);
        let of_call =
            plan.addressed_by(&commands).into_iter().filter(|&storage| !plan.holds_weights(storage));
        let outputs = trial.model.interpret(&trial.inputs)?;
        let arrays = trial.inputs.iter().chain(outputs.iter()).map(|(_, array)| size_of_val(array.data()));
        let is_all =
            of_call.map(|storage| plan.bytes(storage, &sizes)).sum::<usize>() == arrays.sum::<usize>();
        if commands.len() == 1 && is_all { Ok(()) } else { Err(plan.to_string().into()) }
    });
}

#[test]
fn a_state_within_one_crosses_l2_without_tags() {
    let is_marked = |trial: &Trial| trial.plan(&hopper()).unwrap().cuda().contains("16, 104, true, ");
    let trials = wide::marked(&hopper());
    assert_eq!(trials.iter().filter(|trial| is_marked(trial)).count(), 5);
    // A GRU's state mixes in its initial value, which can be anything.
    let unbounded = Trial::of_kind(Kind::Gru, [19, 104, 7, 1]).precision(Precision::F16);
    assert!(!is_marked(&unbounded.run_so(&hopper(), &["through L2", "by single warps"]).unwrap()));
}

#[test]
fn a_neighbour_that_cannot_be_fused_stays_outside() {
    let plan = common::fused::computed_keys().plan(&hopper()).unwrap().to_string();
    assert!(plan.contains("fused with the maps around it"), "{plan}");
}

#[test]
fn a_product_that_is_repeated_along_rows_needs_no_image() {
    assert!(!wide::repeated_product().plan(&hopper()).unwrap().to_string().contains("warpgroups"));
}

#[test]
fn only_hopper_multiplies_by_warpgroups() {
    let trial =
        Trial::of_kind(Kind::Lstm, [512, 384, 1, 1]).strategy(Strategy::Auto).precision(Precision::F16);
    for arch in Target::ARCHITECTURES {
        let cuda = trial.plan(&Target::named(arch).unwrap()).unwrap().cuda();
        assert_eq!(cuda.contains("wgmma.mma_async"), arch == "sm_90a", "{arch}");
    }
}

#[test]
fn one_step_of_a_wide_layer_does_not_load_its_weights_on_chip() {
    let is_resident = |length| {
        let trial = Trial::of_kind(Kind::Lstm, [512, 512, length, 1]).strategy(Strategy::Auto);
        let plan = trial.precision(Precision::F16).plan(&hopper()).unwrap();
        plan.commands(&internal::bind(&trial.model, &trial.inputs).unwrap()).iter().any(|command| {
            matches!(command, Command::Launch(launch) if plan.kernels[launch.kernel].name.contains("resident"))
        })
    };
    assert_eq!([1, 40].map(is_resident), [false, true]);
}

#[test]
fn a_new_length_gives_the_same_cuda() {
    check_all(suites::every_way(&hopper()), |trial| {
        let cuda = |length| {
            trial
                .model
                .inspect(Stage::Cuda, &Scenario::new().options(&trial.options()).size("length", length))
        };
        if cuda(1)? == cuda(100_000)? { Ok(()) } else { Err("the source changed".into()) }
    });
}

#[test]
fn a_stepped_hyperplane_takes_the_same_few_launches_at_any_depth() {
    let [generated, fused, unfused] = STEPPED.map(|strategy| {
        let launches = |length, depth| {
            Trial::of_kind(Kind::Lstm, [8, 32, length, depth]).strategy(strategy).launches(&hopper()).unwrap()
        };
        let per_hyperplane = launches(11, 3) - launches(10, 3);
        assert_eq!(launches(11, 9) - launches(10, 9), per_hyperplane, "{strategy}");
        assert_eq!(launches(10, 9) - launches(10, 3), 6 * per_hyperplane, "{strategy}");
        per_hyperplane
    });
    // cuBLAS makes two products. The rest is five activations, three multiplications and three sums.
    assert_eq!([generated, fused, unfused], [1, 2 + 1, 2 + 11]);
}

/// A layer over rows of 16 whose cell is given its state, its input and a function that multiplies by weights.
fn layer(cell: fn(Tensor, Tensor, &dyn Fn(Tensor) -> Tensor) -> Tensor, bias: f32) -> Trial {
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", 16]);
        let w: Tensor = io.weight("w", &Array::from_fn([16, 16], |index| (index as f32).sin() / 4.0));
        let b: Tensor = io.weight("b", &Array::from_fn([16], |_| bias));
        let step = |h, x| cell(h, x, &|operand| operand.matmul(w) + b);
        io.output("output", batch.map(|xs| xs.fold(Tensor::zeros([16]), step)));
    });
    Trial::new("layer", (model.unwrap(), Arrays::from([("input", Array::zeros([8, 5, 16]))])))
}

#[track_caller]
fn assert_falls_back(trial: &Trial, reason: &str) {
    let plan = trial.strategy(Strategy::Auto).plan(&hopper()).unwrap();
    let text = plan.to_string();
    assert!(!plan.is_resident());
    assert!(
        text.lines().any(|line| line.contains("not resident, because") && line.contains(reason)),
        "{text}"
    );
    let refusal = trial.plan(&hopper()).unwrap_err().to_string();
    assert!(refusal.contains(reason), "{refusal}");
}

#[test]
fn the_plan_says_why_it_is_not_resident() {
    assert_falls_back(&Trial::of_kind(Kind::Lstm, [8, 1100, 1, 1]), "is wider than 1024");

    let model = Model::trace(|io| {
        let matrices: List<Tensor> = io.input("transitions", dims!["length", 4, 4]);
        io.output("state", matrices.fold(Tensor::full([4], 1.0), |state, matrix| state.matmul(matrix)));
    });
    let inputs = Arrays::from([("transitions", Array::zeros([5, 4, 4]))]);
    assert_falls_back(&Trial::new("chain", (model.unwrap(), inputs)), "`transitions` is not a weight");
}

/// The formats of the operands when the products are on tensor cores.
fn formats(trial: &Trial, precision: Precision) -> Vec<String> {
    let trial = trial.precision(precision).laid_out(&hopper(), Exchange::SharedMemory, true);
    let (plan, format) =
        (trial.plan(&hopper()).unwrap().to_string(), Regex::new(r"gates? as (\w+)").unwrap());
    Vec::from_iter(format.captures_iter(&plan).map(|found| found[1].to_owned()).collect::<BTreeSet<_>>())
}

#[track_caller]
fn assert_operands_are_f16(trial: &Trial, expected: bool) {
    let [single, tf32] = if expected { ["SplitF16", "ScaledF16"] } else { ["SplitTf32", "PlainTf32"] };
    assert_eq!(formats(trial, Precision::F32), [single], "{trial}");
    assert_eq!(formats(trial, Precision::Tf32), [tf32], "{trial}");
}

#[test]
fn bounded_operands_are_held_in_f16() {
    assert_operands_are_f16(&Trial::of_kind(Kind::Lstm, [8, 16, 5, 2]), true);
    assert_operands_are_f16(&layer(|h, x, affine| (affine(h) + x).tanh(), 0.1), true);
}

#[test]
fn a_convex_combination_of_bounded_values_is_bounded() {
    let blend = |h: Tensor, x: Tensor, affine: &dyn Fn(Tensor) -> Tensor| {
        let keep = x.sigmoid();
        (1.0 - keep) * affine(h).tanh() + keep * h
    };
    assert_operands_are_f16(&layer(blend, 0.1), true);
    assert_operands_are_f16(
        &layer(|h, x, affine| (-x).tanh() * affine(h).tanh() + x.sigmoid() * h, 0.1),
        false,
    );
}

#[test]
fn operands_that_may_be_huge_or_tiny_are_not_held_in_f16() {
    assert_operands_are_f16(&layer(|h, x, affine| (affine(h) + x).relu(), 0.1), false);
    // With no bias beside it, the error of a tiny operand would show.
    assert_operands_are_f16(&layer(|h, x, affine| (affine(h) + x).tanh(), 0.0), false);

    // A GRU keeps part of its initial state, which can be anything. Its input has a scale per row.
    let gru = Trial::of_kind(Kind::Gru, [8, 16, 5, 1]);
    assert_eq!(formats(&gru, Precision::F32), ["SplitF16", "SplitTf32"]);
}

#[test]
fn a_state_held_beyond_its_row_is_not_f16_in_the_layer_above() {
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("xs", dims!["batch", "length", 16]);
        let lengths: List<IntTensor> = io.input("lengths", dims!["batch"]);
        let starts: List<Tensor> = io.input("h_0", dims!["batch", 16]);
        let [w, u]: [Tensor; 2] = ["w", "u"].map(|name| io.weight(name, &Array::from_fn([16, 16], |_| 0.1)));
        let bias: Tensor = io.weight("b", &Array::from_fn([16], |_| 0.1));
        let cell = |h: Tensor, x: Tensor| (x.matmul(w) + h.matmul(u) + bias).tanh();
        let outputs = batch.zip(lengths.zip(starts)).map(|(xs, (length, start))| {
            let (_, held) = xs.enumerate().scan(start, |h, (t, x)| {
                let h = t.less(length).select(cell(h, x), h);
                (h, h)
            });
            held.fold(Tensor::zeros([16]), cell)
        });
        io.output("output", outputs);
    });
    let inputs = [("xs", vec![1024, 3, 16]), ("lengths", vec![1024]), ("h_0", vec![1024, 16])];
    let inputs = inputs.map(|(name, shape)| (name, Array::zeros(shape))).into();
    let plan = Trial::new("held", (model.unwrap(), inputs)).plan(&hopper()).unwrap().to_string();
    let (_, above) = plan.split_once("layers 1 to 1:").expect(&plan);
    let input = above.lines().find(|line| line.contains("the input")).unwrap();
    assert!(!input.contains("F16"), "{plan}");
}

#[test]
fn the_half_precisions_need_no_bounds() {
    let relu = Trial::of_kind(Kind::RnnRelu, [8, 16, 5, 2]);
    assert_eq!(formats(&relu, Precision::F16), ["PlainF16"]);
    assert_eq!(formats(&relu, Precision::Bf16), ["PlainBf16"]);
}

#[test]
fn the_cuda_uses_the_models_names() {
    let trial = suites::named("Speech Encoder", ["mel frames", "memory matrix", "Leak-Gate", "hidden trace"]);
    check_all(Strategy::ALL.iter().map(|&strategy| trial.strategy(strategy)), |trial| {
        let cuda = trial.plan(&hopper())?.cuda();
        let names = ["speech_encoder", "mel_frames", "memory_matrix", "leak_gate", "hidden_trace"];
        names
            .iter()
            .find(|name| !cuda.contains(*name))
            .map_or(Ok(()), |name| Err(format!("no {name}").into()))
    });
}

#[test]
fn awkward_names_never_become_code() {
    check_all(suites::awkwardly_named(), |trial| {
        let cuda = trial.plan(&hopper())?.cuda();
        // Every awkward name that could be code holds this word in capitals, beside its punctuation.
        if cuda.is_ascii() && !cuda.contains("STRAY") && !cuda.contains('\0') {
            Ok(())
        } else {
            Err("a name was copied as it stands".into())
        }
    });
}

#[test]
fn ragged_stacks_skip_the_steps_that_a_tile_has_finished() {
    check_all(suites::ragged_tiles(&hopper()), |trial| {
        let plan = trial.plan(&hopper())?.to_string();
        if plan.contains("skips the steps") { Ok(()) } else { Err(plan.into()) }
    });
}

#[test]
fn a_decoder_looks_its_symbols_up_inside_one_launch() {
    let trial = Trial::new("decoder", common::gallery::decoder::example().unwrap());
    assert_eq!(trial.launches(&hopper()).unwrap(), 1);
    // The embeddings are multiplied ahead, which leaves the state's product and the scores'.
    assert_eq!(trial.plan(&hopper()).unwrap().to_string().matches(" gates as ").count(), 2);
}

#[test]
fn a_wide_input_is_multiplied_before_a_resident_recurrence() {
    check_all(suites::wide_inputs(), |trial| {
        let plan = trial.plan(&hopper())?.to_string();
        let (_, call) = plan.split_once("each call:").ok_or("no call")?;
        let (before, _) = call.split_once("resident:").ok_or("not resident")?;
        trial.compare(&trial.model.load(&wavefold::Device::cpu(), &trial.options())?.run(&trial.inputs)?)?;
        if before.contains("Multiplies") { Ok(()) } else { Err(plan.into()) }
    });
}
