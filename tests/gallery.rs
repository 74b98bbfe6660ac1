//! The models of `examples/gallery` against plain loops.

mod common;

use common::both::{run, trace_and_run};
use common::gallery::{
    self, Example, HIDDEN, attention, convolution, decoder, delta_rule, dilated, grid, kalman, min_gru,
    noise, sampler, spiking, viterbi,
};
use wavefold::{Array, Arrays, Gradient, List, Tensor, dims};

type Row = Vec<f32>;

fn results(example: Example) -> (Arrays, Arrays) {
    let (model, inputs) = example().unwrap();
    let outputs = run(&model, &inputs).unwrap();
    (inputs, outputs)
}

/// The rows of the first sequence in a batch.
fn first_rows(array: &Array) -> Vec<Row> {
    let rows =
        array.data()[..array.data().len() / array.shape()[0]].chunks(array.shape()[array.shape().len() - 1]);
    rows.map(<[f32]>::to_vec).collect()
}

/// A row times one layer of a weight, whose shape is `[depth, row, columns]`.
fn times(row: &[f32], name: &str, [depth, layer, columns]: [usize; 3]) -> Row {
    let weight = noise(name, &[depth, row.len(), columns]);
    let entry = |k: usize, column: usize| weight.data()[(layer * row.len() + k) * columns + column];
    (0..columns).map(|column| row.iter().enumerate().map(|(k, x)| x * entry(k, column)).sum()).collect()
}

fn each(function: impl Fn(usize) -> f32) -> Row {
    (0..HIDDEN).map(function).collect()
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

#[track_caller]
fn assert_starts_with(got: &Array, want: &[Row]) {
    let flat = |rows: &[Row]| Array::new([rows.concat().len()], rows.concat()).unwrap();
    assert!(flat(&first_rows(got)).relative_error(&flat(want)) < 2e-5);
}

#[test]
fn every_example_runs_on_the_cpu() {
    for (name, example) in gallery::ALL {
        let varies = |array: &Array| array.data().iter().any(|&x| x != array.data()[0]);
        assert!(results(example).1.iter().all(|(_, array)| varies(array)), "{name}");
    }
}

#[test]
fn a_dilated_layer_looks_back_by_its_dilation() {
    let (inputs, outputs) = results(dilated::example);
    let mut xs = first_rows(&inputs["input"]);
    for layer in 0..dilated::DEPTH {
        let mut states = vec![(each(|_| 0.0), each(|_| 0.0)); 1 << layer];
        for (t, x) in xs.iter_mut().enumerate() {
            let ((h, c), shape) = (&states[t], [dilated::DEPTH, layer, 4 * HIDDEN]);
            let (a, b) = (times(x, "w", shape), times(h, "u", shape));
            let gate = |gate: usize, unit: usize| a[gate * HIDDEN + unit] + b[gate * HIDDEN + unit];
            let c =
                each(|unit| sigmoid(gate(1, unit)) * c[unit] + sigmoid(gate(0, unit)) * gate(2, unit).tanh());
            *x = each(|unit| sigmoid(gate(3, unit)) * c[unit].tanh());
            states.push((x.clone(), c));
        }
    }
    assert_starts_with(&outputs["output"], &xs);
}

#[test]
fn a_grid_cell_sees_above_and_to_the_left() {
    let (inputs, outputs) = results(grid::example);
    let (sources, targets) = (first_rows(&inputs["source"]), first_rows(&inputs["target"]));
    let mut cells: Vec<_> =
        sources.iter().flat_map(|x| targets.iter().map(|y| [x.clone(), y.clone()])).collect();
    for layer in 0..grid::DEPTH {
        for at in 0..cells.len() {
            let above = at.checked_sub(targets.len()).map_or(each(|_| 0.0), |above| cells[above][0].clone());
            let left = if at % targets.len() == 0 { each(|_| 0.0) } else { cells[at - 1][1].clone() };
            let state = [above, left].concat();
            for (own, side) in cells[at].iter_mut().zip(["x", "y"]) {
                let [a, b, c] = [(&own[..], "w"), (&state, "u"), (&[1.0], "b")]
                    .map(|(row, stem)| times(row, &format!("{stem}{side}"), [grid::DEPTH, layer, HIDDEN]));
                *own = each(|unit| (a[unit] + b[unit] + c[unit]).tanh());
            }
        }
    }
    for (side, name) in ["hx", "hy"].into_iter().enumerate() {
        assert_starts_with(&outputs[name], &Vec::from_iter(cells.iter().map(|cell| cell[side].clone())));
    }
}

#[test]
fn min_gru_blends_its_state_with_a_candidate() {
    let (inputs, outputs) = results(min_gru::example);
    let hs = first_rows(&inputs["input"]).into_iter().scan(each(|_| 0.0), |h, x| {
        let gates = times(&x, "w", [1, 0, 2 * HIDDEN]);
        *h =
            each(|unit| (1.0 - sigmoid(gates[unit])) * h[unit] + sigmoid(gates[unit]) * gates[HIDDEN + unit]);
        Some(h.clone())
    });
    assert_starts_with(&outputs["output"], &Vec::from_iter(hs));
}

#[test]
fn the_decoder_does_what_one_call_per_symbol_does() {
    let ((mut inputs, outputs), single) = (results(decoder::example), decoder::model(1).unwrap());
    for symbol in first_rows(&outputs["symbols"]) {
        let step = single.interpret(&inputs).unwrap();
        let scores = times(&step["h_n"].data()[..HIDDEN], "projection", [1, 0, decoder::SYMBOLS]);
        assert!(scores.iter().all(|&score| score <= scores[symbol[0] as usize]));
        inputs =
            [("symbol", Array::new([2, 1], step["symbols"].data()).unwrap()), ("h_0", step["h_n"].clone())]
                .into();
    }
    assert!(inputs["h_0"].relative_error(&outputs["h_n"]) < 1e-5);
}

#[test]
fn attention_is_a_softmax_over_the_live_items() {
    let inputs = [("query", noise("query", &[HIDDEN])), ("memory", noise("memory", &[5, HIDDEN]))];
    let outputs = trace_and_run(inputs, |io| {
        let query = io.input::<Tensor>("query", dims![HIDDEN]) * 8.0;
        let memory: List<Tensor> = io.input("memory", dims![5, HIDDEN]);
        io.output("got", attention::attend(query, memory.take(3.into())));
        let matrix = Tensor::concat((0..3).map(|at| memory.at(at))).reshape([3, HIDDEN]);
        io.output("want", query.matmul(matrix.transpose(0, 1)).softmax().matmul(matrix));
    });
    assert!(outputs.as_ref().unwrap()["got"].relative_error(&outputs.as_ref().unwrap()["want"]) < 1e-6);
}

#[test]
fn the_convolution_pads_and_strides() {
    let (inputs, outputs) = results(convolution::example);
    let edge = vec![vec![0.0; convolution::CHANNELS]];
    let (padded, bias) =
        ([edge.clone(), first_rows(&inputs["input"]), edge].concat(), noise("bias", &[HIDDEN]));
    let ys = padded.windows(3).step_by(2).map(|window| {
        let sums = times(&window.concat(), "kernel", [1, 0, HIDDEN]);
        each(|unit| (sums[unit] + bias.data()[unit]).max(0.0))
    });
    assert_starts_with(&outputs["output"], &Vec::from_iter(ys));
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
fn the_delta_rule_fades_and_corrects_each_head() {
    use delta_rule::{HEADS, SIZE};
    let (inputs, outputs) = results(delta_rule::example);
    // For each unit, its column of its head's matrix.
    let (mut columns, mut ys) = ([[0.0; SIZE]; HIDDEN], Vec::new());
    for x in first_rows(&inputs["input"]) {
        let (parts, gates) = (times(&x, "w", [1, 0, 3 * HIDDEN]), times(&x, "gates", [1, 0, 2 * HEADS]));
        let mut y = Vec::new();
        for (unit, column) in columns.iter_mut().enumerate() {
            let head = unit / SIZE;
            let [query, key] = [0, HIDDEN].map(|start| &parts[start + head * SIZE..][..SIZE]);
            let key = Vec::from_iter(key.iter().map(|k| k / (dot(key, key) + 1e-6).sqrt()));
            column.iter_mut().for_each(|s| *s *= sigmoid(gates[head]));
            let correction = sigmoid(gates[HEADS + head]) * (parts[2 * HIDDEN + unit] - dot(&key, column));
            column.iter_mut().zip(&key).for_each(|(s, k)| *s += k * correction);
            y.push(dot(query, column));
        }
        ys.push(y);
    }
    assert_starts_with(&outputs["output"], &ys);
}

#[test]
fn spikes_are_trained_through_their_surrogate() {
    let ((model, mut inputs), w) = (spiking::example().unwrap(), spiking::synapses());
    let seeds = noise("spikes.grad", inputs["input"].shape());
    inputs.insert("spikes.grad", seeds.clone());
    let gradient = model.gradient(&Gradient::of_outputs(["spikes"]).inputs(["input"])).unwrap();
    let outputs = run(&gradient, &inputs).unwrap();
    let (mut potential, mut excesses) = (each(|_| 0.0), Vec::new());
    for x in first_rows(&inputs["input"]) {
        let current = |unit: usize| dot(&x, &each(|k| w.data()[k * HIDDEN + unit]));
        let excess = each(|unit| spiking::LEAK * potential[unit] + current(unit) - 1.0);
        potential = each(|unit| excess[unit] + 1.0 - f32::from(excess[unit] > 0.0));
        excesses.push(excess);
    }
    let spikes = Vec::from_iter(excesses.iter().map(|excess| each(|unit| (excess[unit] > 0.0).into())));
    assert_starts_with(&outputs["spikes"], &spikes);
    let (mut later, mut gradients) = (each(|_| 0.0), Vec::new());
    for (excess, seed) in excesses.iter().zip(first_rows(&seeds)).rev() {
        let own = each(|unit| later[unit] + (seed[unit] - later[unit]) / (1.0 + excess[unit].abs()).powi(2));
        gradients.insert(0, each(|k| dot(&own, &w.data()[k * HIDDEN..][..HIDDEN])));
        later = each(|unit| spiking::LEAK * own[unit]);
    }
    assert_starts_with(&outputs["input.grad"], &gradients);
}

#[test]
fn the_kalman_filter_agrees_with_taking_one_sensor_at_a_time() {
    use kalman::{NOISE, OBSERVED, STATES};
    let (inputs, outputs) = results(kalman::example);
    let square = |entry: &dyn Fn(usize, usize) -> f32| -> Vec<Row> {
        (0..STATES).map(|i| (0..STATES).map(|j| entry(i, j)).collect()).collect()
    };
    let moved = |row: &[f32]| times(row, "transition", [1, 0, STATES]);
    let sensed = |row: &[f32], sensor: usize| times(row, "sensor", [1, 0, OBSERVED])[sensor];
    let (mut mean, mut covariance, mut means) =
        (vec![0.0; STATES], square(&|i, j| (i == j).into()), Vec::new());
    for observation in first_rows(&inputs["observations"]) {
        mean = moved(&mean);
        let half = square(&|i, j| moved(&covariance[j])[i]);
        covariance = square(&|i, j| moved(&half[i])[j] + NOISE[0] * f32::from(i == j));
        for (sensor, observed) in observation.into_iter().enumerate() {
            let cross = Vec::from_iter(covariance.iter().map(|row| sensed(row, sensor)));
            let (variance, miss) = (sensed(&cross, sensor) + NOISE[1], observed - sensed(&mean, sensor));
            mean.iter_mut().zip(&cross).for_each(|(mean, cross)| *mean += cross * miss / variance);
            covariance = square(&|i, j| covariance[i][j] - cross[i] * cross[j] / variance);
        }
        means.push(mean.clone());
    }
    assert_starts_with(&outputs["means"], &means);
}

#[test]
fn viterbi_finds_the_best_of_all_paths() {
    use viterbi::TAGS;
    let ((inputs, outputs), transitions) = (results(viterbi::example), noise("transitions", &[TAGS, TAGS]));
    let emissions = first_rows(&inputs["emissions"]);
    // The digits of a number are the tag before the first step, and then that of each step.
    let tag = |path: usize, step: usize| path / TAGS.pow(step as u32) % TAGS;
    let score = |path: usize| -> f32 {
        let gain = |(step, emission): (usize, &Row)| {
            emission[tag(path, step + 1)] + transitions.data()[tag(path, step + 1) * TAGS + tag(path, step)]
        };
        emissions.iter().enumerate().map(gain).sum()
    };
    let paths = (0..TAGS.pow(emissions.len() as u32 + 1)).map(|path| (path, score(path)));
    let (best, score) = paths.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert_starts_with(
        &outputs["tags"],
        &Vec::from_iter((1..=emissions.len()).map(|at| vec![tag(best, at) as f32])),
    );
    assert_starts_with(&outputs["score"], &[vec![score]]);
}

#[test]
fn the_sampler_stops_at_the_end_symbol() {
    use sampler::{END, MOST_STEPS, SYMBOLS};
    let ((inputs, outputs), embeddings) =
        (results(sampler::example), noise("embeddings", &[SYMBOLS, HIDDEN]));
    let uniforms = trace_and_run([("seed", inputs["seed"].clone())], |io| {
        let (seed, rows) = (io.seed(), List::range(inputs["h_0"].shape()[0]));
        let draw = |row, step| seed.at(row).at(step).open_uniform_as([SYMBOLS], wavefold::DType::F32);
        io.output("u", rows.map(|row| List::range(MOST_STEPS).map(|step| draw(row, step))));
    });
    let uniforms = uniforms.unwrap()["u"].clone();
    for (row, uniforms) in uniforms.data().chunks(MOST_STEPS * SYMBOLS).enumerate() {
        let (mut h, mut symbols) = (inputs["h_0"].data()[row * HIDDEN..][..HIDDEN].to_vec(), Vec::new());
        for uniform in uniforms.chunks(SYMBOLS) {
            let logits = times(&h, "projection", [1, 0, SYMBOLS]);
            let waiting_time = |symbol: usize| -uniform[symbol].ln() / logits[symbol].exp();
            let symbol = (0..SYMBOLS).min_by(|&a, &b| waiting_time(a).total_cmp(&waiting_time(b))).unwrap();
            let sums = times(&h, "u", [1, 0, HIDDEN]);
            h = each(|unit| (sums[unit] + embeddings.data()[symbol * HIDDEN + unit]).tanh());
            symbols.push(symbol as f32);
            if symbol == END as usize {
                break;
            }
        }
        assert_eq!(outputs["lengths"].data()[row], symbols.len() as f32);
        symbols.resize(MOST_STEPS, 0.0);
        assert_eq!(outputs["symbols"].data()[row * MOST_STEPS..][..MOST_STEPS], symbols);
        assert!(h.iter().zip(&outputs["h_n"].data()[row * HIDDEN..]).all(|(a, b)| (a - b).abs() < 1e-5));
    }
}
