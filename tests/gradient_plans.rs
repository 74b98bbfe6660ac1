//! What the planner makes of gradients, checked without a GPU.

mod common;

use common::backward;
use common::failures::check_all;
use common::suites::hopper;
use common::trial::Trial;
use wavefold::models::{Kind, Stack};
use wavefold::{Precision, Strategy, internal};
use wavefold_codegen::{Plan, Storage};
use wavefold_ir::nests::{BufferKind, lower};

/// The bytes that each further step of each row, layer and unit adds to a call, beside its inputs and outputs.
fn bytes_per_cell(stack: &Stack, cells_per_step: usize, precision: Precision, strategy: Strategy) -> usize {
    let bytes = |length| {
        let trial = Trial::of_stack(stack, 8, length).precision(precision).strategy(strategy).gradient();
        let (plan, sizes): (Plan, _) =
            (trial.plan(&hopper()).unwrap(), internal::bind(&trial.model, &trial.inputs).unwrap());
        let buffers = lower(internal::program(&trial.model)).buffers;
        let is_given = |storage: &Storage| matches!(storage, Storage::Buffer(id) if buffers.get(*id).is_some_and(|it| matches!(it.kind, BufferKind::Input(_) | BufferKind::Output(_))));
        plan.storage().into_iter().filter(|it| !is_given(it)).map(|it| plan.bytes(it, &sizes)).sum::<usize>()
    };
    (bytes(3) - bytes(2)) / (8 * cells_per_step)
}

#[test]
fn a_stack_trains_in_two_wavefronts_and_a_launch_of_totals() {
    for kind in [Kind::Lstm, Kind::Gru, Kind::LayerNormLstm] {
        for stack in [Stack::new(kind, 64, 5), Stack::new(kind, 64, 3).input_width(40).ragged()] {
            let trial = Trial::of_stack(&stack, 8, 4).precision(Precision::F16).gradient();
            let plan = trial.plan(&hopper()).unwrap();
            assert!(plan.is_resident(), "{plan}");
            assert_eq!(plan.protocols().len(), 2, "{plan}");
        }
    }
    assert_eq!(Trial::of_kind(Kind::Lstm, [8, 64, 4, 20]).gradient().launches(&hopper()).unwrap(), 3);
}

#[test]
fn gradients_of_gates_take_the_place_of_the_gates() {
    let bytes = |depth, precision, strategy| {
        bytes_per_cell(&Stack::new(Kind::Lstm, 64, depth), 64 * depth, precision, strategy)
    };
    // Four gates, `c` in f32, and `h`.
    assert_eq!(bytes(3, Precision::F16, Strategy::Resident), 8 + 4 + 2);
    assert_eq!(bytes(3, Precision::F32, Strategy::Resident), 16 + 4 + 4);
    // One layer's `h` is the output.
    assert_eq!(bytes(1, Precision::Bf16, Strategy::Resident), 8 + 4);
    // Later launches of a hyperplane read the gates again.
    assert_eq!(bytes(3, Precision::F16, Strategy::Stepped), 8 + 8 + 4 + 2);
}

#[test]
fn what_decides_a_branch_is_not_rounded() {
    let trial = Trial::of_kind(Kind::RnnRelu, [8, 64, 4, 2]).precision(Precision::F16).gradient();
    let cuda = trial.plan(&hopper()).unwrap().cuda();
    assert!(cuda.contains("float* gates_kept_buffer"), "{}", &cuda[cuda.rfind("namespace wf").unwrap()..]);
}

#[test]
fn every_gradient_has_a_plan() {
    let trials = backward::library_cells()
        .chain(backward::stacks(&hopper()))
        .chain(backward::programs(16))
        .chain(backward::checkpointed());
    check_all(trials, |trial| Ok(trial.plan(&hopper()).map(drop)?));
}
