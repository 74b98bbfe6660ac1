//! What the planner makes of gradients, checked without a GPU.

mod common;

use common::backward;
use common::failures::check_all;
use common::suites::hopper;
use common::trial::Trial;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Gradient, List, Model, Precision, Strategy, Tensor, dims, internal};
use wavefold_codegen::{Plan, Storage, least_saved};
use wavefold_ir::nests::{BufferKind, lower};
use wavefold_ir::program::{Program, Split};
use wavefold_ir::schedule::schedule;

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

/// The size of the numbers of each buffer whose name starts like this.
fn element_bytes(plan: &Plan, name: &str) -> Vec<usize> {
    let named = plan.storage().into_iter().filter(|&storage| plan.name(storage).starts_with(name));
    named
        .filter_map(|it| if let Storage::Buffer(id) = it { Some(plan.element_bytes(id)) } else { None })
        .collect()
}

#[test]
fn a_stack_trains_in_two_wavefronts_and_a_launch_of_reductions() {
    for kind in [Kind::Lstm, Kind::Gru, Kind::LayerNormLstm] {
        for stack in [Stack::new(kind, 64, 5), Stack::new(kind, 64, 3).input_width(40).ragged()] {
            let trial = Trial::of_stack(&stack, 8, 4).precision(Precision::F16).gradient();
            let plan = trial.plan(&hopper()).unwrap();
            assert!(plan.is_resident(), "{plan}");
            assert_eq!(plan.protocols().len(), 2, "{plan}");
        }
    }
    let trial = Trial::of_kind(Kind::Lstm, [8, 64, 4, 20]).gradient();
    assert_eq!(trial.clone().precision(Precision::F16).launches(&hopper()).unwrap(), 3);
    // In f32 the matrices' sums take warpgroups, and the biases' have a launch of their own.
    assert_eq!(trial.launches(&hopper()).unwrap(), 4);
}

#[test]
fn gradients_of_gates_take_the_place_of_the_gates() {
    let bytes = |depth, precision, strategy| {
        bytes_per_cell(&Stack::new(Kind::Lstm, 64, depth), 64 * depth, precision, strategy)
    };
    // Four gates, `c` in f32, and `h`.
    assert_eq!(bytes(3, Precision::F16, Strategy::Resident), 8 + 4 + 2);
    assert_eq!(bytes(3, Precision::F32, Strategy::Resident), 16 + 4 + 4);
    let uneven = Stack::new(Kind::Lstm, 64, 3).input_width(40);
    assert_eq!(bytes_per_cell(&uneven, 64 * 3, Precision::F16, Strategy::Resident), 8 + 4 + 2);
    // One layer's `h` is the output.
    assert_eq!(bytes(1, Precision::Bf16, Strategy::Resident), 8 + 4);
    // Later launches of a hyperplane read the gates again.
    assert_eq!(bytes(3, Precision::F16, Strategy::Stepped), 8 + 8 + 4 + 2);
}

#[test]
fn the_directions_of_a_layer_train_side_by_side() {
    for kind in [Kind::Lstm, Kind::Gru] {
        let stack = Stack::new(kind, 32, 2).direction(Direction::Bidirectional);
        let trial = Trial::of_stack(&stack, 8, 4).precision(Precision::F16).gradient();
        assert_eq!(trial.recurrences(&hopper()).unwrap(), ["resident"; 4], "{kind:?}");
    }
}

#[test]
fn the_gradient_of_a_wide_layers_input_leaves_its_recurrence() {
    for (kind, hidden, leaves) in [(Kind::Lstm, 256, true), (Kind::Gru, 256, true), (Kind::Lstm, 64, false)] {
        let trial = Trial::of_kind(kind, [8, hidden, 4, 1]).precision(Precision::F16).gradient();
        let nests = lower(internal::program(&trial.model));
        let mut parallel = nests.nests.values().filter(|nest| nest.carries.is_empty());
        assert_eq!(parallel.any(|nest| nest.matmuls().next().is_some()), leaves, "{nests}");
        // The gradients of the gates are still only operands.
        let plan = trial.plan(&hopper()).unwrap();
        let name = if kind == Kind::Lstm { "gates_grad_kept" } else { "concat_kept" };
        assert_eq!(element_bytes(&plan, name).into_iter().max(), Some(2), "{plan}");
    }
}

#[test]
fn the_forward_pass_of_a_split_gradient_runs_alone_and_saves_gates_and_states() {
    let trial = Trial::of_kind(Kind::Lstm, [8, 64, 4, 3]);
    let (forward, gradient) = (internal::program(&trial.model), trial.gradient());
    let split = Some(Split { inputs: forward.inputs.len(), outputs: forward.outputs.len() });
    let schedule = schedule(lower(&Program { split, ..internal::program(&gradient.model).clone() }));
    assert_eq!(schedule.forward_stages(), Some(1), "{schedule}");
    let sizes = internal::bind(&gradient.model, &gradient.inputs).unwrap();
    let saved = least_saved(&schedule, wavefold_ir::Precision::F16).into_iter();
    let bytes = saved.map(|(id, is_narrow)| schedule.elements(id, &sizes) * if is_narrow { 2 } else { 4 });
    assert_eq!(bytes.sum::<usize>(), 8 * 64 * 4 * 3 * (8 + 4 + 2));
}

#[test]
fn what_decides_a_branch_is_not_rounded() {
    let trial = Trial::of_kind(Kind::RnnRelu, [8, 64, 4, 2]).precision(Precision::F16).gradient();
    assert_eq!(element_bytes(&trial.plan(&hopper()).unwrap(), "gates_kept"), [4]);
}

#[test]
fn every_gradient_has_a_plan() {
    let trials = backward::library_cells()
        .chain(backward::stacks(&hopper()))
        .chain(backward::programs(16))
        .chain(backward::checkpointed());
    check_all(trials, |trial| Ok(trial.plan(&hopper()).map(drop)?));
}

/// A stack with a head of this width, whose loss for each step is summed along time and then over the batch.
fn with_head(batch: usize, width: usize, loss: fn(Tensor) -> Tensor) -> Trial {
    let stack = Stack::new(Kind::Lstm, 64, 2);
    let model = Model::trace(|io| {
        let rows: List<List<Tensor>> = io.input("input", dims!["batch", "length", 64]);
        let head: Tensor = io.weight("head", &Array::zeros([64, width]));
        let (zero, (_, rows)) =
            (Tensor::zeros([1]), stack.layers(io, "", &stack.random_weights(1).unwrap()).run(rows));
        let sums = rows.map(|hs| hs.fold(zero, |sum, h| sum + loss(h.matmul(head)).row_sum()));
        io.output("loss", sums.fold(zero, |total, sum| total + sum));
    });
    let model = model.unwrap().gradient(&Gradient::of_loss("loss")).unwrap();
    let inputs = Arrays::from([("input", Array::zeros([batch, 3, 64]))]);
    Trial::new("head", (model, inputs)).precision(Precision::F16).strategy(Strategy::Auto)
}

#[test]
fn what_the_backward_pass_divides_by_or_may_be_huge_is_not_rounded() {
    const WIDTH: usize = 24;
    // The bytes of each number that is saved for every row, step and column of the head.
    let saved = |loss| {
        let plan = with_head(8, WIDTH, loss).plan(&hopper()).unwrap();
        let saved = plan.storage().into_iter().filter_map(|storage| {
            let Storage::Buffer(id) = storage else { return None };
            let is_of_head = plan.bytes(storage, &plan.sizes) == plan.element_bytes(id) * 8 * 64 * WIDTH;
            is_of_head.then(|| plan.element_bytes(id))
        });
        saved.collect::<Vec<_>>()
    };
    // One buffer is the gradient of the head's product, which only products use. The other is what is recalled.
    let widest = |loss| saved(loss).into_iter().max();
    assert_eq!(widest(|x| x * x), Some(2));
    assert_eq!(widest(|x| (1.0 - x.sigmoid()).log() + x.sigmoid()), Some(4));
    assert_eq!(widest(|x| x.exp()), Some(4));
}

#[test]
fn a_loss_over_the_batch_and_a_large_head_leave_the_stack_its_plan() {
    let plan = with_head(2048, 5000, |x| x * x).plan(&hopper()).unwrap();
    assert_eq!(Vec::from_iter(plan.sizes.values().copied()), [2048, 64], "{plan}");
    assert_eq!(plan.protocols().iter().filter(|protocol| protocol.layers.len() == 2).count(), 2, "{plan}");
}
