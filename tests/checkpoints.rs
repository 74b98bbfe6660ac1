//! Gradients that keep only a few states, against those that keep all.

mod common;
mod levels;

use common::gallery::noise;
use common::random::{random_linear, random_nests, random_stack};
use common::suites::{hopper, stack_options};
use common::trial::Trial;
use levels::{Case, order};
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, Gradient, IntTensor, Io, List, Model, Strategy, Tensor, dims, internal};

type Seq = List<Tensor>;
type Define = fn(Seq) -> Seq;

/// Fails unless checkpoints change no result, in the interpreter or on the CPU. False if they are refused.
fn agrees(trial: &Trial) -> bool {
    let Ok(saving) = trial.gradient_with(|all| all.checkpoint_over("length")) else { return false };
    let [got, want] = [&saving, &trial.gradient()].map(|it| it.model.interpret(&it.inputs).unwrap());
    assert!(got.relative_error(&want) < 1e-6, "{trial}: {got:?} is not {want:?}");
    let case = Case::new((saving.model, saving.inputs));
    assert_eq!(order::check(&case.schedule, &case.sizes).and_then(|()| case.compare()), Ok(()), "{trial}");
    true
}

/// A stack with a head on its last output, and a scalar loss.
fn regression(stack: &Stack, length: usize) -> Trial {
    let weights = stack.random_weights(1).unwrap();
    let model = Model::trace(|io| {
        let batch: List<Seq> = io.input("input", dims!["batch", "length", 32]);
        let head: Tensor = io.weight("head", &noise("head", &[32, 1]));
        let errors = stack.layers(io, "", &weights).run(batch).1.map(|hs| hs.last().matmul(head) - 1.0);
        io.output("loss", errors.fold(Tensor::zeros([1]), |sum, error| sum + error * error));
    });
    Trial::new("regression", (model.unwrap(), Arrays::from([("input", noise("input", &[48, length, 32]))])))
}

fn checkpointed(trial: Trial) -> Trial {
    Trial {
        model: trial.model.gradient(&Gradient::of_loss("loss").checkpoint_over("length")).unwrap(),
        ..trial
    }
}

#[test]
fn every_length_gives_the_same_gradients() {
    for length in [0, 1, 2, 3, 4, 5, 9, 10, 11] {
        assert!(agrees(&Trial::of_kind(Kind::Lstm, [2, 3, length, 2])));
    }
}

#[test]
fn forward_stacks_may_be_ragged_reset_and_dropped_out() {
    let mut accepted = 0;
    for stack in stack_options(8) {
        let mut trial = Trial::of_stack(&stack.dropout(0.25), 3, 11);
        if trial.model.inputs().iter().any(|port| port.name == "seed") {
            trial.inputs.insert("seed", Array::new([], [5.0]).unwrap());
        }
        accepted += usize::from(agrees(&trial));
    }
    // Three kinds of forward stack in three shapes, and the two alternating ones that have a single layer.
    assert_eq!(accepted, 11);
}

#[test]
fn random_models_are_refused_or_give_the_same_gradients() {
    let accepted = |generate: fn(u64) -> (Model, Arrays), count: u64| {
        (0..count).filter(|&seed| agrees(&Trial::new(format!("seed {seed}"), generate(seed)))).count()
    };
    assert_eq!(accepted(random_stack, 4), 4);
    assert!(accepted(|seed| random_linear(seed, [2, 3, 8]), 12) >= 4);
    assert!(accepted(random_nests, 100) >= 10);
}

#[test]
fn given_lists_may_be_shifted_reversed_and_counted() {
    let model = Model::trace(|io| {
        let rows: List<List<IntTensor>> = io.input("symbols", dims!["batch", "length"]);
        let gains: Seq = io.input("gains", dims!["length", 3]);
        let table: Seq = io.weight("table", &noise("table", &[4, 3]));
        let losses = rows.map(|symbols| {
            let pairs = symbols.skip_last(1).zip(symbols.slice(1..)).zip(gains.reverse().slice(1..));
            let start = (gains.first(), Tensor::zeros([1]));
            let (_, sum) = pairs.enumerate().fold(start, |(h, sum), (step, ((symbol, next), gain))| {
                let h = (h * gain + table.get(symbol)).tanh();
                (h, sum + (h * table.get(next)).row_sum() * step.to_float())
            });
            sum / symbols.length().to_float()
        });
        io.output("losses", losses);
    });
    let symbols = Array::from_fn([2, 12], |at| (at * 7 % 11 % 4) as f32);
    let inputs = Arrays::from([("symbols", symbols), ("gains", noise("gains", &[12, 3]))]);
    assert!(agrees(&Trial::new("next symbol", (model.unwrap(), inputs))));
}

#[test]
fn a_sequence_that_is_discarded_after_its_last_step_reaches_no_gradient() {
    /// What one row is made of.
    #[derive(Clone, Copy)]
    struct Row {
        xs: Seq,
        context: Tensor,
        is_kept: Tensor,
        layers: List<Tensor>,
    }
    fn layer(xs: Seq, start: Tensor, w: Tensor) -> (Tensor, Seq) {
        xs.scan(start, |h, x| {
            let h = ((h + x).matmul(w) + start).tanh();
            (h, h)
        })
    }
    fn last(row: Row) -> Tensor {
        layer(row.xs, row.context.matmul(row.layers.at(1)).tanh(), row.layers.at(0)).0
    }
    fn kept(row: Row, h: Tensor) -> Tensor {
        row.is_kept.greater(0.0).select(h, Tensor::zeros([3]))
    }
    let cases: [fn(Row) -> Tensor; 6] = [
        |row| {
            let hs = layer(row.xs, row.context, row.layers.at(0)).1;
            let (is_kept, zeros) = (row.is_kept.greater(0.0), Tensor::zeros([3]));
            hs.fold(zeros, |sum, h| sum + is_kept.select(h, zeros))
        },
        |row| kept(row, last(row)),
        |row| kept(row, row.layers.fold(row.xs, |xs, w| layer(xs, row.context.matmul(w), w).1).last()),
        |row| {
            row.layers.fold(Tensor::zeros([3]), |sum, w| {
                sum + kept(row, layer(row.xs, w.row_sum().reshape([3]), w).0)
            })
        },
        |row| {
            kept(row, last(row))
                + row.xs.fold(Tensor::zeros([3]), |h, _| (h + 1.0).matmul(row.layers.at(0)).tanh())
        },
        |row| {
            let h = last(row);
            h.row_sum().equals(h.row_sum()).select(h, Tensor::zeros([3]))
        },
    ];
    for (case, define) in cases.into_iter().enumerate() {
        // Outside any loop, the same rows have guards that are single numbers.
        for is_unrolled in [false, true] {
            let model = Model::trace(|io| {
                let rows: List<Seq> = io.input("xs", dims![3, "length", 3]);
                let (contexts, flags): (Seq, Seq) =
                    (io.input("contexts", dims![3, 3]), io.input("kept", dims![3]));
                let layers = io.weight("w", &noise("w", &[2, 3, 3]));
                let rows = rows.zip(contexts).zip(flags);
                let run = |((xs, context), is_kept)| define(Row { xs, context, is_kept, layers });
                io.output(
                    "h",
                    if is_unrolled { List::stack([0, 1].map(|at| run(rows.at(at)))) } else { rows.map(run) },
                );
            });
            let model = model.unwrap();
            for length in [1, 11] {
                let spoil_first_row = |name, shape: &[usize]| {
                    let clean = noise(name, shape);
                    let row = clean.data().len() / 3;
                    (name, Array::from_fn(shape, |at| if at < row { f32::NAN } else { clean.data()[at] }))
                };
                let inputs = Arrays::from([
                    spoil_first_row("xs", &[3, length, 3]),
                    spoil_first_row("contexts", &[3, 3]),
                    ("kept", Array::new([3], [0.0, 1.0, 1.0]).unwrap()),
                ]);
                let name = format!("case {case}, length {length}, unrolled {is_unrolled}");
                let trial = Trial::new(name, (model.clone(), inputs)).strategy(Strategy::Auto);
                assert!(agrees(&trial));
                trial.gradient_with(|all| all.checkpoint_over("length")).unwrap().plan(&hopper()).unwrap();
            }
        }
    }
}

#[test]
fn four_times_the_length_takes_twice_the_memory() {
    let stack = Stack::new(Kind::Lstm, 32, 3);
    let [short, middle, long] = [256, 1024, 4096].map(|length| {
        let trial = checkpointed(regression(&stack, length));
        let (plan, sizes) =
            (trial.plan(&hopper()).unwrap(), internal::bind(&trial.model, &trial.inputs).unwrap());
        // Inputs grow with the length whatever is kept.
        let given = size_of_val(trial.inputs["input"].data());
        let on_gpu =
            plan.storage().into_iter().map(|storage| plan.bytes(storage, &sizes)).sum::<usize>() - given;
        let schedule = Case::new((trial.model, trial.inputs)).schedule;
        let scheduled = schedule.nests.buffers.ids().map(|buffer| 4 * schedule.elements(buffer, &sizes));
        [on_gpu, scheduled.sum::<usize>() - given].map(|bytes| bytes as f64)
    });
    // Differences leave out what is the same at any length, such as the weights.
    for at in [0, 1] {
        let growth = (long[at] - middle[at]) / (middle[at] - short[at]);
        assert!((1.9..2.1).contains(&growth), "{short:?} {middle:?} {long:?}");
    }
}

#[test]
fn each_chunk_is_a_wavefront_that_can_run_resident() {
    let plan = checkpointed(regression(&Stack::new(Kind::Lstm, 32, 3), 100)).plan(&hopper()).unwrap();
    // Forward in the chunks and after them, the sum of the loss, backward, and both ways in the chunks again.
    assert_eq!(
        Vec::from_iter(plan.protocols().iter().map(|protocol| protocol.layers.len())),
        [3, 3, 1, 3, 3, 3]
    );
}

#[test]
fn refusals_name_the_cause_and_the_line() {
    let refusal = |define: Define| {
        let trace = |io: &Io| io.output("ys", define(io.input("xs", dims!["length", 2])));
        let gradient = Gradient::of_outputs(["ys"]).inputs(["xs"]).checkpoint_over("length");
        Model::trace(trace).unwrap().gradient(&gradient).unwrap_err().to_string()
    };
    fn sums(xs: Seq) -> (Tensor, Seq) {
        xs.scan(Tensor::zeros([2]), |sum, x| (sum + x, sum))
    }
    let line = line!();
    let cases: [(Define, &str, u32); 5] = [
        (|xs| sums(sums(xs).1.reverse()).1, "a list is reversed, shifted or cut along it", line + 2),
        (|xs| xs.dilated_scan(2, xs.first(), |h, x| (h + x, h)), "a scan over it is dilated", line + 3),
        (|xs| List::stack([sums(xs).1.get(1.into())]), "is needed whole", line + 4),
        (|xs| xs.scan(sums(xs).0, |h, x| (h + x, h)).1, "known only after its last step", line - 2),
        (|xs| xs.map(|x| x.tanh()), "no scan or fold runs over it", 0),
    ];
    for (define, cause, line) in cases {
        let message = refusal(define);
        assert!(
            message.starts_with("cannot checkpoint over `length`: ") && message.contains(cause),
            "{message}"
        );
        assert!(line == 0 || message.contains(&format!("at {}:{line}:", file!())), "{message}");
    }

    let both_ways = Trial::of_stack(&Stack::new(Kind::Gru, 3, 2).direction(Direction::Bidirectional), 2, 4);
    let refusal = |size| both_ways.gradient_with(|all| all.checkpoint_over(size)).err().unwrap().to_string();
    assert!(refusal("length").contains("reversed"));
    assert_eq!(refusal("time"), "unknown run-time size `time`; the model has `length`, `batch`");
}
