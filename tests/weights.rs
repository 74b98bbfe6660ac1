//! Reading, replacing and renaming a model's weights, and stacks inside other models.

mod common;

use common::both::run;
use common::suites;
use wavefold::models::{Direction, Kind, Layers, Stack};
use wavefold::{
    Array, Arrays, Device, Gradient, Import, IntTensor, List, Model, Optimizer, Options, Tensor, Trainer,
    dims, write_arrays,
};

type Batch = List<List<Tensor>>;

fn renamed(arrays: &Arrays, rename: impl Fn(&str) -> String) -> Arrays {
    arrays.iter().map(|(name, array)| (rename(name), array.clone())).collect()
}

fn reopened(dict: &Arrays, import: Import) -> wavefold::Result<Model> {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_arrays(&file, dict).unwrap();
    import.batch_first(false).open(&file)
}

#[test]
fn a_stacks_state_dict_is_what_it_was_made_from() {
    let kinds =
        Kind::ALL.iter().flat_map(|&kind| [Stack::new(kind, 4, 3), Stack::new(kind, 4, 2).input_width(3)]);
    for stack in kinds.chain(suites::stack_options(4)).chain([Stack::new(Kind::Slstm, 6, 1).heads(2)]) {
        let given = stack.random_weights(1).unwrap();
        let model = stack.model(&given).unwrap();
        assert_eq!(model.state_dict().unwrap(), given, "{stack:?}");

        let as_gradients = |arrays: &Arrays| renamed(arrays, |name| format!("{name}.grad"));
        let mut results = as_gradients(&model.weights());
        results.insert("output", Array::zeros([1]));
        results.insert("input.grad", Array::zeros([1]));
        assert_eq!(model.to_state_dict(&results).unwrap(), as_gradients(&given));
    }
}

#[test]
fn an_opened_state_dict_keeps_the_keys_of_its_file() {
    let weights = |stack: Stack| stack.random_weights(1).unwrap();
    let without_biases = |arrays: Arrays| {
        let matrices = arrays.iter().filter(|(name, _)| name.starts_with("weight"));
        matrices.map(|(name, array)| (name, array.clone())).collect()
    };
    let both_ways = Stack::new(Kind::Lstm, 4, 2).direction(Direction::Bidirectional);
    for dict in [
        renamed(&weights(both_ways.clone()), |name| format!("encoder.rnn.{name}")),
        renamed(&weights(Stack::new(Kind::Gru, 4, 1)), |name| format!("cell.{}", name.replace("_l0", ""))),
        without_biases(weights(Stack::new(Kind::Gru, 4, 3))),
        without_biases(weights(both_ways)),
    ] {
        let model = reopened(&dict, Import::new()).unwrap();
        assert_eq!(model.state_dict().unwrap(), dict);
        run(&model, &Arrays::from([("input", Array::from_fn([3, 2, 4], |at| (at as f32).sin()))])).unwrap();
    }
}

#[test]
fn other_weights_make_the_model_that_they_belong_to() {
    let stack = Stack::new(Kind::Lstm, 4, 2);
    let [old, new] = [1, 2].map(|seed| stack.model(&stack.random_weights(seed).unwrap()).unwrap());
    let inputs = stack.random_inputs(2, 3, 0).unwrap();
    let before = run(&old, &inputs).unwrap();
    let changed = old.with_weights(&new.weights()).unwrap();
    assert_eq!(run(&changed, &inputs).unwrap(), run(&new, &inputs).unwrap());
    assert_eq!(run(&old, &inputs).unwrap(), before);

    let with = |name: &str, shape: &[usize]| old.with_weights(&Arrays::from([(name, Array::zeros(shape))]));
    assert_eq!(with("bias_hh", &[2, 16]).unwrap().weights()["weight_hh"], old.weights()["weight_hh"]);
    assert_eq!(
        with("bias_hh", &[16]).unwrap_err().to_string(),
        "weight `bias_hh` has shape [16], but must be [2, 16]"
    );
    assert!(
        with("input", &[1]).unwrap_err().to_string().starts_with("unknown weight `input`; the model has")
    );
    assert!(old.to_state_dict(&Arrays::from([("bias_hh.grad", Array::zeros([16]))])).is_err());
}

#[test]
fn a_runner_on_the_cpu_follows_its_weights() {
    for stack in common::changes::stacks_to_change() {
        common::changes::follows_its_weights(&stack, &Device::cpu(), &Options::new()).unwrap();
    }
    common::changes::empty_calls_follow_the_weights(&Device::cpu());
}

fn with_head(stack: &Stack, weights: &Arrays) -> Model {
    let model = Model::trace(|io| {
        let batch = io.input::<Batch>("input", dims!["length", "batch", 4]).transpose();
        let lengths: List<IntTensor> = io.input("lengths", dims!["batch"]);
        let (ends, output) = stack.layers(io, "rnn", weights).lengths(lengths).run(batch);
        let head: Tensor = io.weight("head", &Array::from_fn([4], |_| 1.0));
        io.output("output", output.transpose());
        io.output("h_n", ends[0].transpose().forall(|h| h * head));
    });
    model.unwrap()
}

#[test]
fn a_stack_inside_a_model_computes_and_saves_as_it_does_alone() {
    for direction in [Direction::Forward, Direction::Bidirectional] {
        let stack = Stack::new(Kind::Gru, 4, 2).direction(direction).ragged();
        let (weights, mut inputs) = (stack.random_weights(1).unwrap(), stack.random_inputs(3, 5, 2).unwrap());
        inputs.remove("h_0");
        let (model, alone) = (with_head(&stack, &weights), stack.model(&weights).unwrap());
        assert!(run(&model, &inputs).unwrap().relative_error(&alone.interpret(&inputs).unwrap()) < 1e-6);

        let mut dict = model.state_dict().unwrap();
        assert_eq!(with_head(&stack, &dict).weights(), model.weights());
        assert_eq!(reopened(&dict, Import::new().module("rnn")).unwrap().weights(), alone.weights());
        assert_eq!(dict.remove("head").as_ref(), model.weights().get("head"));
        assert_eq!(dict, renamed(&weights, |name| format!("rnn.{name}")));
    }
}

#[test]
fn layers_that_are_misused_name_the_cause_and_the_line() {
    let stack = Stack::new(Kind::Lstm, 4, 2);
    let weights = stack.random_weights(1).unwrap();
    let refused = |stack: Stack, width: usize, adjust: fn(Layers, Batch) -> Layers, cause: &str| {
        let model = Model::trace(|io| {
            let batch = io.input("input", dims!["batch", "length", width]);
            io.output("c_n", adjust(stack.layers(io, "rnn", &weights), batch).run(batch).0[1]);
        });
        let message = model.unwrap_err().to_string();
        assert!(message.starts_with(cause) && message.contains(file!()), "{message}");
    };
    refused(stack.clone(), 3, |layers, _| layers, "the stack takes tensors of shape [4], but got [3]");
    refused(stack.clone(), 4, |layers, batch| layers.initial([batch]), "the states of lstm are");
    refused(stack.clone().ragged(), 4, |layers, _| layers, "a ragged stack needs `lengths`");
    refused(Stack::new(Kind::Lstm, 4, 3), 4, |layers, _| layers, "missing weight `weight_ih_l2`");
    refused(stack.dropout(1.5), 4, |layers, _| layers, "the probability of dropout");
}

#[test]
fn weights_and_a_state_dict_do_not_pass_for_each_other() {
    // Both have the same names and shapes here, and differ in that the matrices are transposed.
    let stack = Stack::new(Kind::RnnTanh, 4, 1).direction(Direction::Bidirectional);
    let model = stack.model(&stack.random_weights(1).unwrap()).unwrap();
    let (weights, dict) = (model.weights(), model.state_dict().unwrap());
    for refused in [reopened(&weights, Import::new()), model.with_state_dict(&weights), stack.model(&weights)]
    {
        assert!(
            refused.unwrap_err().to_string().contains("a model's `weights()`, whose matrices are transposed")
        );
    }
    for error in [model.with_weights(&dict).unwrap_err(), model.to_state_dict(&dict).unwrap_err()] {
        assert!(error.to_string().contains("is of a state dict"), "{error}");
    }
}

#[test]
fn a_trained_stack_keeps_its_cell_and_direction() {
    let stack = |kind| Stack::new(kind, 4, 2).direction(Direction::Backward);
    let trainer = |stack: Stack| {
        let model = Model::trace(|io| {
            let batch = io.input("input", dims!["batch", "length", 4]);
            let (_, outputs) = stack.layers(io, "rnn", &stack.random_weights(1).unwrap()).run(batch);
            io.output("loss", outputs.first().first().row_sum());
        });
        let (loss, sgd) = (Gradient::of_loss("loss"), Optimizer::sgd(0.1));
        Trainer::new(&model.unwrap(), &loss, &sgd, &Device::cpu(), &Options::new()).unwrap()
    };
    let (relu, file) = (stack(Kind::RnnRelu), tempfile::NamedTempFile::new().unwrap());
    let (trained, inputs) = (trainer(relu.clone()), relu.random_inputs(2, 3, 0).unwrap());
    let alone = reopened(&trained.model().unwrap().state_dict().unwrap(), Import::new()).unwrap();
    let wanted = relu.model(&relu.random_weights(1).unwrap()).unwrap().interpret(&inputs).unwrap();
    assert_eq!(alone.interpret(&inputs).unwrap(), wanted);

    trained.save(&file).unwrap();
    trainer(relu).resume(&file).unwrap();
    let error = trainer(stack(Kind::RnnTanh)).resume(&file).unwrap_err();
    assert!(error.to_string().contains("its `rnn.cell` is `rnn-relu`"), "{error}");
    assert!(Model::open(&file).unwrap_err().to_string().contains("this is a trainer's file"));
}
