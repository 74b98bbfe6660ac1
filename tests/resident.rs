//! Which cells are resident, and how, whatever their shapes. It needs no GPU.

mod common;
mod levels;

use common::failures::{Outcome, check_all};
use common::gallery::noise;
use common::shapes;
use common::suites::hopper;
use common::trial::{ANY, Trial, Way};
use levels::Case;
use rayon::prelude::*;
use wavefold::models::{Kind, Stack};
use wavefold::{List, Model, Precision, Strategy, Tensor, dims, internal};
use wavefold_codegen::{CellLayout, Format, Layout, Plan};

/// At the best rank that is resident, whatever the cost model thinks of the other generators.
fn best_resident(trial: &Trial) -> Trial {
    let rankings = internal::rankings(&trial.model, &trial.options(), &hopper(), &trial.inputs).unwrap();
    let rank = rankings.iter().find_map(|ways| ways.iter().position(|way| way.layout().is_resident));
    Trial { rank: rank.expect("no way is resident"), ..trial.clone() }
}

/// Those of the recurrences.
fn layouts(trial: &Trial) -> Vec<Layout> {
    let plan = trial.plan(&hopper()).unwrap();
    plan.work().into_iter().filter(|work| work.is_recurrent).map(|work| work.layout).collect()
}

fn last_cell(plan: &Plan) -> CellLayout {
    plan.work()
        .into_iter()
        .flat_map(|work| work.cells.clone())
        .next_back()
        .unwrap_or_else(|| panic!("{plan}"))
}

fn is_resident(trial: &Trial) -> Outcome {
    if trial.plan(&hopper())?.is_resident() { Ok(()) } else { Err("it is not resident".into()) }
}

/// A layer of 128 units over 8 rows. Its step gets the state, the input and matrices of these shapes.
fn layer<const N: usize>(
    input: usize,
    shapes: [[usize; 2]; N],
    step: impl Fn(Tensor, Tensor, [Tensor; N]) -> (Tensor, Tensor),
) -> Trial {
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", input]);
        let weights =
            std::array::from_fn(|at| io.weight(&format!("w{at}"), &noise(&format!("w{at}"), &shapes[at])));
        io.output("output", batch.map(|xs| xs.scan(Tensor::zeros([128]), |h, x| step(h, x, weights)).1));
    });
    Trial::new("layer", (model.unwrap(), [("input", noise("input", &[8, 3, input]))].into()))
        .strategy(Strategy::Auto)
}

#[test]
fn uneven_cells_and_heads_are_resident_both_ways() {
    check_all(shapes::narrow(12), is_resident);
}

#[test]
fn the_trials_of_shapes_cover_every_way() {
    let planned: Vec<_> = shapes::in_every_way(&hopper()).par_iter().flat_map_iter(layouts).collect();
    for way in shapes::WAYS {
        assert!(planned.iter().any(|layout| way.holds_for(layout)), "{way}");
    }
}

#[test]
fn heads_too_large_for_a_block_run_apart() {
    for seed in 0..3 {
        let trial = Trial::new("heads", common::random::random_heads(seed, 192)).strategy(Strategy::Auto);
        let layouts = layouts(&trial.gradient());
        assert!(
            layouts.iter().all(|layout| layout.is_resident && layout.heads > Some(1)),
            "{seed}: {layouts:?}"
        );
    }
}

#[test]
fn heads_stay_together_if_padding_moves_one_onto_another() {
    let has_heads_apart = |before: usize| {
        let model = Model::trace(|io| {
            let batch: List<List<Tensor>> = io.input("input", dims!["batch", "length", 256]);
            let u: Tensor = io.weight("u", &noise("u", &[4, 64, 64]));
            let step = |h: Tensor, x: Tensor| {
                let parts = [Tensor::zeros([before]), h.matmul(u) + x, Tensor::zeros([512 - before])];
                let [a, b, c] = Tensor::concat(parts).sigmoid().split();
                a * b + c
            };
            io.output("output", batch.map(|xs| xs.fold(Tensor::zeros([256]), step)));
        });
        let trial = Trial::new("padded", (model.unwrap(), [("input", noise("input", &[8, 3, 256]))].into()));
        trial.run_so(&hopper(), Way { has_heads_apart: true, ..ANY }).is_some()
    };
    assert_eq!([256, 64].map(has_heads_apart), [true, false]);
}

#[test]
fn a_long_unbounded_operand_is_rescaled_to_two_f16_parts() {
    let trial = Trial::of_kind(Kind::RnnRelu, [512, 384, 3, 1]);
    assert!(layouts(&trial)[0].rescales);
    let formats = last_cell(&trial.plan(&hopper()).unwrap()).matmuls;
    assert!(formats.iter().all(|matmul| matmul.format == Format::SplitF16), "{formats:?}");
    assert!(!layouts(&trial.precision(Precision::Bf16))[0].rescales);
}

#[test]
fn the_gradient_of_many_gates_exchanges_partial_sums() {
    let stack = Stack::new(Kind::Lstm, 256, 1).input_width(8);
    let scatters =
        layouts(&Trial::of_stack(&stack, 256, 3).gradient()).into_iter().map(|layout| layout.scatters);
    assert_eq!(Vec::from_iter(scatters), [false, true]);
}

#[test]
fn what_no_carry_needs_and_what_needs_no_carry_leave_the_recurrence() {
    let wide_input = layer(512, [[512, 128], [128, 128]], |h, x, [w, u]| {
        let h = (x.matmul(w) + h.matmul(u)).tanh();
        (h, h)
    });
    let sorted_ends = layer(128, [[128, 128]], |h, x, [u]| {
        let h = (x.cumsum(-1) * 0.1 + h.matmul(u)).tanh();
        (h, h.sort(-1))
    });
    for trial in [wide_input, sorted_ends] {
        let cell = last_cell(&best_resident(&trial).plan(&hopper()).unwrap());
        assert!(cell.matmuls.iter().all(|matmul| !matmul.is_input) && cell.exchanged.len() == 1, "{cell:?}");
    }
}

#[test]
fn a_recurrence_that_is_taken_apart_computes_the_same() {
    check_all(shapes::narrow(6), |trial| {
        let mut case = Case::new((trial.model.clone(), trial.inputs.clone()));
        let mut count = 0;
        for stage in (0..case.schedule.run.len()).rev() {
            if let Some(apart) = case.schedule.layer_by_layer(stage) {
                (case.schedule, count) = (apart.schedule.into(), count + 1);
            }
        }
        if count > 0 { Ok(trial.compare(&case.execute().0)?) } else { Err("nothing is taken apart".into()) }
    });
}

#[test]
fn a_state_may_be_wider_than_a_warp_can_hold() {
    is_resident(&best_resident(&shapes::unbounded(1500, |_, _| 1.0).strategy(Strategy::Auto))).unwrap();
}

#[test]
fn a_matrix_that_is_also_used_element_by_element_is_refused() {
    let trial = layer(128, [[128, 128]], |h, x, [u]| ((x + h.matmul(u) + (u * h).tanh().sum(0)).tanh(), h));
    let refusal = trial.strategy(Strategy::Resident).plan(&hopper()).unwrap_err().to_string();
    assert!(refusal.contains("is also used element by element"), "{refusal}");
}

#[test]
fn a_refusal_names_the_value_and_its_line() {
    let shifted = layer(128, [[128, 128]], |h, x, [u]| {
        (Tensor::concat([(x + h.matmul(u)).slice(0..1), h.slice(0..127)]).named("delayed"), h)
    });
    let mixed =
        layer(128, [[128, 128]], |h, x, [u]| ((x + h.matmul(u)).cumsum(-1).named("running").tanh(), h));
    for (trial, reason) in
        [(shifted, "shifts its columns at each step"), (mixed, "mixes the columns of a row")]
    {
        let refusal = trial.strategy(Strategy::Resident).plan(&hopper()).unwrap_err().to_string();
        assert!(refusal.contains(reason) && refusal.contains("` (at tests/resident.rs:"), "{refusal}");
    }
}
