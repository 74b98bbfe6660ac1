//! What the planner decides, which needs no GPU. Tiles and estimates are left free to be tuned.

mod common;

use common::failures::{Outcome, check_all};
use common::suites::{self, STEPPED, hopper};
use common::trial::{ANY, Exchange, Trial, Way};
use common::{operations, wide};
use rayon::prelude::*;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{
    Array, Arrays, IntTensor, List, Model, Precision, Scenario, Stage, Strategy, Tensor, dims, internal,
};
use wavefold_codegen::{CellLayout, Command, Engine, Format, Layout, Plan, Role, Target};
use wavefold_dsl::raw;
use wavefold_ir::{DType, Op, Reduction};

fn is_resident(trial: &Trial) -> Outcome {
    if trial.plan(&hopper())?.is_resident() { Ok(()) } else { Err("it is not resident".into()) }
}

/// How each stage of a call runs.
fn layouts(trial: &Trial) -> Vec<Layout> {
    trial.plan(&hopper()).unwrap().work().into_iter().map(|work| work.layout).collect()
}

/// What each cell of the resident kernels multiplies and exchanges.
fn cells(trial: &Trial) -> Vec<CellLayout> {
    trial.plan(&hopper()).unwrap().work().into_iter().flat_map(|work| work.cells.clone()).collect()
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
        let [cell] = &cells(&Trial::of_stack(&stack, 512, 9))[..] else { panic!("the layers are alike") };
        let formats = Vec::from_iter(cell.matmuls.iter().map(|matmul| matmul.format));
        (formats, Vec::from_iter(cell.exchanged.iter().map(|value| value.name.clone())))
    };
    let plain = Stack::new(Kind::Lstm, 128, 2);
    assert_eq!(notes(plain.clone()), (vec![Format::SplitF16; 2], vec!["h".into()]));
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
    let plan = trial.plan(&hopper()).unwrap();
    assert!(plan.preparation(&plan.sizes).is_empty(), "{plan}");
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
    let planned: Vec<_> = wide::all(&hopper()).par_iter().flat_map_iter(layouts).collect();
    for way in wide::WAYS {
        assert!(planned.iter().any(|layout| way.holds_for(layout)), "{way}");
    }
}

#[test]
fn a_large_stepped_stack_gathers_nothing_between_hyperplanes() {
    let launches = |length| {
        let trial = Trial::of_kind(Kind::Lstm, [256, 256, length, 3]).strategy(Strategy::Stepped);
        assert_eq!(layouts(&trial)[0].engine, Some(Engine::Warpgroup));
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
fn a_large_reduce_over_matmuls_of_data_is_one_launch() {
    for trial in common::fused::large_programs() {
        assert_eq!(trial.launches(&hopper()).unwrap(), 1, "{}", trial.plan(&hopper()).unwrap());
    }
}

#[test]
fn a_state_within_one_crosses_l2_without_tags() {
    let is_marked = |trial: &Trial| cells(trial)[0].exchanged[0].is_marked;
    let trials = wide::marked(&hopper());
    assert_eq!(trials.iter().filter(|trial| is_marked(trial)).count(), 5);
    // A GRU's state mixes in its initial value, which can be anything.
    let unbounded = Trial::of_kind(Kind::Gru, [19, 104, 7, 1]).precision(Precision::F16);
    assert!(!is_marked(&unbounded.run_so(&hopper(), ANY.through(Exchange::L2).by(Engine::Warp)).unwrap()));
}

#[test]
fn a_neighbour_that_cannot_be_fused_stays_outside() {
    let generators = Vec::from_iter(layouts(&common::fused::computed_keys()).iter().map(|it| it.generator));
    assert!(matches!(generators[..], ["stepped", .., "fused"]), "{generators:?}");
}

#[test]
fn a_matmul_that_is_repeated_along_rows_needs_no_pre_tiled_operands() {
    let [layout] = layouts(&wide::repeated_product())[..] else { panic!("it is one stage") };
    assert_eq!((layout.engine, layout.has_pre_tiled_operands), (Some(Engine::Warp), false));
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
        let resident = plan.work().into_iter().find(|work| work.layout.is_resident).unwrap().kernels();
        let commands = plan.commands(&internal::bind(&trial.model, &trial.inputs).unwrap());
        commands.iter().any(|command| matches!(command, Command::Launch(it) if resident.contains(&it.kernel)))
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

/// Why the last recurrence does not run in some way. The plan's report must say so too.
#[track_caller]
fn rejection(plan: &Plan, way: &str) -> String {
    let work = plan.work().into_iter().rfind(|work| work.is_recurrent).unwrap();
    let reason = &work.rejections.iter().find(|it| it.way == way).unwrap_or_else(|| panic!("{plan}")).reason;
    assert!(plan.to_string().contains(&format!("not {way}, because {reason}")), "{plan}");
    reason.clone()
}

#[track_caller]
fn assert_falls_back(trial: &Trial, reason: &str) {
    let plan = trial.strategy(Strategy::Auto).plan(&hopper()).unwrap();
    assert!(!plan.is_resident());
    assert!(rejection(&plan, "resident").contains(reason), "{plan}");
    let refusal = trial.plan(&hopper()).unwrap_err().to_string();
    assert!(refusal.contains(reason), "{refusal}");
}

#[test]
fn the_plan_says_why_it_is_not_resident() {
    assert_falls_back(&Trial::of_kind(Kind::Lstm, [8, 2100, 1, 1]), "is wider than 1024");

    let model = Model::trace(|io| {
        let matrices: List<Tensor> = io.input("transitions", dims!["length", 4, 4]);
        io.output(
            "state",
            matrices.fold(Tensor::full([4], 1.0), |state, matrix| state.matmul(matrix).tanh()),
        );
    });
    let inputs = Arrays::from([("transitions", Array::zeros([5, 4, 4]))]);
    let chain = Trial::new("chain", (model.unwrap(), inputs));
    assert_falls_back(&chain, "the matrix `transitions` (at tests/planning.rs:");
    assert_falls_back(&chain, "is not a weight");
}

#[test]
fn the_plan_says_why_it_is_not_fused() {
    let attention = &common::fused::programs()[1];
    let exact = attention.precision(Precision::F32).plan(&hopper()).unwrap();
    assert!(rejection(&exact, "fused").contains("f16 or bf16"));
}

/// The formats of the operands when the products are on tensor cores, and no scales are found at each step.
fn formats(trial: &Trial, precision: Precision) -> Vec<Format> {
    let way = Way { rescales: Some(false), ..ANY.by(Engine::Warp) };
    let trial = trial.precision(precision).laid_out_so(&hopper(), Exchange::SharedMemory, way);
    let mut formats =
        Vec::from_iter(cells(&trial).into_iter().flat_map(|cell| cell.matmuls).map(|it| it.format));
    formats.sort_by_key(|&format| format as usize);
    formats.dedup();
    formats
}

#[track_caller]
fn assert_operands_are_f16(trial: &Trial, expected: bool) {
    let [single, tf32] =
        if expected { [Format::SplitF16, Format::ScaledF16] } else { [Format::SplitTf32, Format::PlainTf32] };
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
    assert_eq!(formats(&gru, Precision::F32), [Format::SplitF16, Format::SplitTf32]);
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
    let cells = cells(&Trial::new("held", (model.unwrap(), inputs)));
    let above = cells.iter().find(|cell| cell.layers == (1..2)).unwrap();
    let input = above.matmuls.iter().find(|matmul| matmul.is_input).unwrap();
    assert!(matches!(input.format, Format::SplitTf32 | Format::Fma), "{input:?}");
}

#[test]
fn the_half_precisions_need_no_bounds() {
    let relu = Trial::of_kind(Kind::RnnRelu, [8, 16, 5, 2]);
    assert_eq!(formats(&relu, Precision::F16), [Format::PlainF16]);
    assert_eq!(formats(&relu, Precision::Bf16), [Format::PlainBf16]);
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
        let layouts = layouts(trial);
        if layouts.iter().any(|it| it.skips_idle_steps) { Ok(()) } else { Err(format!("{layouts:?}").into()) }
    });
}

#[test]
fn a_decoder_looks_its_symbols_up_inside_one_launch() {
    let trial = Trial::new("decoder", common::gallery::decoder::example().unwrap());
    assert_eq!(trial.launches(&hopper()).unwrap(), 1);
    // The embeddings are multiplied ahead, which leaves the state's product and the scores'.
    assert_eq!(cells(&trial).iter().map(|cell| cell.matmuls.len()).sum::<usize>(), 2);
}

#[test]
fn a_wide_input_is_multiplied_before_a_resident_recurrence() {
    check_all(suites::wide_inputs(), |trial| {
        let plan = trial.plan(&hopper())?;
        let first = plan.work().iter().position(|work| work.layout.is_resident).ok_or("not resident")?;
        let mut before = plan.work().into_iter().take(first).flat_map(|work| work.kernels());
        let multiplies =
            before.any(|kernel| matches!(plan.kernels[kernel].role, Role::Product | Role::Fused));
        trial.compare(&trial.model.load(&wavefold::Device::cpu(), &trial.options())?.run(&trial.inputs)?)?;
        if multiplies { Ok(()) } else { Err(plan.to_string().into()) }
    });
}

#[test]
fn layers_run_one_at_a_time_only_if_that_repays_its_memory() {
    let trial = Trial::of_kind(Kind::Lstm, [16, 768, 2, 1]).strategy(Strategy::Auto);
    let is_rewritten = |trial: &Trial| layouts(trial).iter().any(|layout| layout.is_rewritten);
    assert!(is_rewritten(&trial));
    // The same gain is too small beside what is saved for a backward pass. In f16 there is next to none.
    assert!(!is_rewritten(&trial.gradient()));
    assert!(!is_rewritten(&trial.precision(Precision::F16)));
}

#[test]
fn a_later_stage_reads_an_output_rather_than_a_copy_of_it() {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["length", 8]);
        let w: Tensor = io.weight("w", &Array::from_fn([8, 8], |at| (at as f32).sin()));
        let ys = xs.scan(Tensor::zeros([8]), |h, x| ((h.matmul(w) + x).tanh(), h + x)).1;
        io.output("ys", ys);
        io.output("z", ys.map(|y| y * ys.last()));
    });
    let trial = Trial::new("read back", (model.unwrap(), Arrays::from([("xs", Array::zeros([3, 8]))])));
    let plan = trial.plan(&hopper()).unwrap();
    let sizes = internal::bind(&trial.model, &trial.inputs).unwrap();
    let grows = |&storage: &_| plan.bytes(storage, &plan.sizes) > plan.bytes(storage, &sizes);
    let names = Vec::from_iter(plan.storage().into_iter().filter(grows).map(|storage| plan.name(storage)));
    assert_eq!(names, ["xs", "ys", "z"], "{plan}");
}

#[test]
fn other_dtypes_and_checks_leave_a_cell_resident() {
    check_all(operations::recurrences().filter(|trial| trial.strategy == Strategy::Resident), is_resident);
}

/// A recurrence whose cell ends in `last`.
fn ending_in(last: fn(Tensor) -> Tensor) -> Trial {
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("x", dims!["batch", "length", 16]);
        let u: Tensor = io.weight("u", &Array::from_fn([16, 16], |at| (at as f32).sin()));
        io.output("h", batch.map(|xs| xs.fold(Tensor::zeros([16]), |h, x| last((x + h.matmul(u)).tanh()))));
    });
    Trial::new("a cell", (model.unwrap(), Arrays::from([("x", Array::zeros([4, 3, 16]))])))
}

#[test]
fn a_resident_cell_reduces_only_what_f32_holds() {
    fn summed(x: Tensor, dtype: DType) -> Tensor {
        raw::cast(raw::apply(Op::Reduce(Reduction::Sum), &[raw::cast(x, dtype)]), DType::F32)
    }
    is_resident(&ending_in(|h| h * summed(h * 100.0, DType::I64))).unwrap();
    let refused: [fn(Tensor) -> Tensor; 2] =
        [|h| h * summed(h * 1e7, DType::I64), |h| h * summed(h, DType::F64)];
    for trial in refused.map(ending_in) {
        let reason = trial.plan(&hopper()).unwrap_err().to_string();
        assert!(reason.contains("a reduction that f32 cannot hold"), "{reason}");
        assert_eq!(trial.strategy(Strategy::Auto).recurrences(&hopper()).unwrap(), ["tile"]);
    }
}

#[test]
fn an_unrolled_loop_has_code_in_proportion_and_kernels_within_the_limit_on_parameters() {
    let plans = [(40, true), (120, true), (600, false)]
        .map(|(steps, reduces)| operations::unrolled(steps, reduces).plan(&hopper()).unwrap());
    let [short, long] = [0, 1].map(|at| plans[at].cuda().len());
    assert!(long < 4 * short, "{short} and {long} bytes");
    let gradient = operations::unrolled(200, false).gradient().plan(&hopper()).unwrap();
    for kernel in plans.iter().chain([&gradient]).flat_map(|plan| plan.kernels.values()) {
        assert!(kernel.parameters().count() * 8 <= 4096, "{}", kernel.name);
    }
}
