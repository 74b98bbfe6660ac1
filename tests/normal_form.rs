//! The normal form keeps a program's meaning, and gives equal mathematics the same plan. None of it needs a GPU.

mod common;
mod levels;

use common::failures::{Outcome, check_all};
use common::random::{random_nests, random_operations, random_spelling, random_tiles, random_views};
use common::suites::hopper;
use common::trial::Trial;
use levels::Case;
use wavefold::{Array, Arrays, Gradient, List, Model, Strategy, Tensor, dims, internal};
use wavefold_codegen::{Format, Layout};
use wavefold_ir::program::{Loop, Program, Statement, normalize};
use wavefold_ir::{Binary, Op, Shape, ensure};

/// How a recurrence runs, without the names of its values.
#[derive(Debug, PartialEq)]
struct Recurrence {
    layout: Layout,
    layers: Vec<Layer>,
}

#[derive(Clone, Debug, PartialEq)]
struct Layer {
    /// Whether each matmul is of an input, its gates and its format.
    matmuls: Vec<(bool, usize, Format)>,
    exchanges: usize,
}

fn recurrences(trial: &Trial) -> Outcome<Vec<Recurrence>> {
    let plan = trial.plan(&hopper())?;
    let each = plan.work().into_iter().filter(|work| work.is_recurrent).map(|work| {
        let layers = work.cells.iter().flat_map(|cell| {
            let mut matmuls =
                Vec::from_iter(cell.matmuls.iter().map(|it| (it.is_input, it.gates, it.format)));
            matmuls.sort_by_key(|&(is_input, gates, _)| (is_input, gates));
            vec![Layer { matmuls, exchanges: cell.exchanged.len() }; cell.layers.len()]
        });
        Recurrence { layout: work.layout, layers: layers.collect() }
    });
    Ok(each.collect())
}

fn spelled(cell: u64, spelling: u64) -> Trial {
    let name = format!("spelling {spelling} of cell {cell}");
    Trial::new(name, random_spelling(cell, spelling)).strategy(Strategy::Auto)
}

/// Not that of the mask, which a product has and a select lacks.
fn gradient(trial: &Trial) -> Trial {
    trial.gradient_with(|all| all.inputs(["xs", "first"])).unwrap()
}

#[test]
fn spellings_of_one_cell_get_one_plan() {
    check_all(0..10, |&cell| {
        let first = spelled(cell, 100 * cell);
        let wanted = [recurrences(&first)?, recurrences(&gradient(&first))?];
        for other in (1..5).map(|spelling| spelled(cell, 100 * cell + spelling)) {
            let got = [recurrences(&other)?, recurrences(&gradient(&other))?];
            if got != wanted {
                return Err(format!("{other} has {got:?}, but {first} has {wanted:?}").into());
            }
        }
        Ok(())
    });
}

#[test]
fn spellings_of_one_cell_get_the_same_values_and_gradients() {
    check_all(0..12, |&cell| {
        let [first, other] = [0, 1].map(|spelling| spelled(cell, 100 * cell + spelling));
        first.compare(&Case::new((other.model.clone(), other.inputs.clone())).execute().0)?;
        let (first, Trial { model, inputs, .. }) = (gradient(&first), gradient(&other));
        Ok(first.compare(&Case::new((model, inputs)).execute().0)?)
    });
}

fn keeps_meaning(trial: &Trial) -> Result<(), String> {
    let normal = internal::with_program(&trial.model, normalize(internal::program(&trial.model)));
    let [got, wanted] = [&normal, &trial.model].map(|model| model.interpret(&trial.inputs).unwrap());
    let error = got.relative_error(&wanted);
    ensure!(error < 1e-6, "it is off by {error:.1e}");
    Ok(())
}

#[test]
fn the_normal_form_of_any_cell_means_the_same() {
    let views = (0..300).map(|seed| Trial::new(format!("views {seed}"), random_views(seed)));
    let tiles = (0..30).map(|seed| Trial::new(format!("tiles {seed}"), random_tiles(seed)));
    let others = (0..30).map(|seed| Trial::new(format!("operations {seed}"), random_operations(seed)));
    let nests = (0..60).map(|seed| Trial::new(format!("nests {seed}"), random_nests(seed)));
    check_all(views.chain(tiles).chain(others).chain(nests), |trial| Ok(keeps_meaning(trial)?));
}

/// Some of them are padded with NaN, which must reach no gradient.
#[test]
fn gradients_through_the_normal_form_have_the_right_slopes() {
    check_all(0..60, |&seed| Ok(Trial::new("views", random_views(seed)).check_slopes().map(drop)?));
}

#[test]
fn the_cpu_runs_the_normal_form_and_its_gradient() {
    check_all(0..40, |&seed| {
        let trial = Trial::new("views", random_views(seed)).gradient();
        Ok(trial.compare(&Case::new((trial.model.clone(), trial.inputs.clone())).execute().0)?)
    });
}

const WIDTH: usize = 32;

/// The loops that a scan over one sequence becomes. `step` gets a maker of weights too.
fn loops_of(
    first: &[usize],
    step: impl FnOnce(&mut dyn FnMut(&[usize]) -> Tensor, Tensor, Tensor) -> (Tensor, Tensor),
) -> (Program, Vec<Loop>) {
    let model = Model::trace(|io| {
        let (xs, mut names): (List<Tensor>, _) = (io.input("xs", dims!["length", WIDTH]), 0..);
        let mut weight = |shape: &[usize]| {
            io.weight(&format!("{:?}", names.next()), &Array::from_fn(shape, |at| (at as f32).sin() / 8.0))
        };
        io.output("ys", xs.scan(Tensor::zeros(first), |state, x| step(&mut weight, state, x)).1);
    });
    let trial = Trial::new(
        "scan",
        (model.unwrap(), Arrays::from([("xs", Array::from_fn([3, WIDTH], |at| (at as f32).cos()))])),
    );
    keeps_meaning(&trial).unwrap();
    let program = normalize(internal::program(&trial.model));
    let loops = program
        .body
        .iter()
        .filter_map(|it| if let Statement::Loop(it) = it { Some(it.clone()) } else { None });
    let loops = loops.collect();
    (program, loops)
}

fn count(looped: &Loop, wanted: &Op) -> usize {
    looped.body.iter().filter(|it| matches!(it, Statement::Tensor { op, .. } if op == wanted)).count()
}

/// The carries and the matmuls of each loop.
fn outline(loops: &[Loop]) -> Vec<[usize; 2]> {
    loops.iter().map(|looped| [looped.carries.len(), count(looped, &Op::MatMul)]).collect()
}

#[test]
fn an_encoder_and_a_head_leave_the_recurrence() {
    let (_, loops) = loops_of(&[WIDTH], |weight, h, x| {
        let x = x.matmul(weight(&[WIDTH, WIDTH])).layer_norm(1e-5).relu();
        let h = (x.matmul(weight(&[WIDTH, WIDTH])) + h.matmul(weight(&[WIDTH, WIDTH]))).tanh();
        (h, h.matmul(weight(&[WIDTH, 5])).softmax())
    });
    assert_eq!(outline(&loops), [[0, 1], [1, 2], [0, 1]]);
}

#[test]
fn projections_leave_a_matrix_state_but_its_readout_stays() {
    let (program, loops) = loops_of(&[WIDTH, WIDTH], |weight, state, x| {
        let [q, k, v] = [(); 3].map(|()| x.matmul(weight(&[WIDTH, WIDTH])));
        let state = state * 0.9 + k.unsqueeze(1) * v;
        (state, q.matmul(state).matmul(weight(&[WIDTH, WIDTH])))
    });
    assert_eq!(outline(&loops), [[0, 1], [1, 1], [0, 1]]);
    assert_eq!(program.ty(loops[1].carries[0].current).shape, Shape(vec![WIDTH, WIDTH]));
}

#[test]
fn a_stack_of_scalars_is_carried_apart_but_a_long_delay_line_is_not() {
    let (_, loops) = loops_of(&[2], |_, state, x| {
        let (angle, speed) = (state.at(0, 0), state.at(0, 1));
        (Tensor::stack(0, [angle + speed, speed - angle.sin() + x.at(0, 0)]), angle)
    });
    assert_eq!((outline(&loops), count(&loops[0], &Op::Concat)), (vec![[2, 0]], 0));
    let (_, loops) = loops_of(&[WIDTH], |_, past, x| {
        let y = (past * x).row_sum() + 1.0;
        (Tensor::concat([y, past.slice(0..WIDTH - 1)]), y)
    });
    assert_eq!((outline(&loops), count(&loops[0], &Op::Concat)), (vec![[1, 0]], 1));
}

#[test]
fn the_shifts_of_a_running_maximum_stay_whole() {
    let (_, loops) = loops_of(&[WIDTH], |_, h, x| {
        let h = Tensor::concat([h + x, h - x]).cummax(0).slice(WIDTH..2 * WIDTH);
        (h, h)
    });
    let rounds = (2 * WIDTH).ilog2() as usize;
    assert_eq!(count(&loops[0], &Op::Binary(Binary::Max)), rounds);
}

#[test]
fn attention_in_any_spelling_multiplies_one_row_by_its_memory() {
    let spellings: [fn(Tensor, Tensor) -> Tensor; 3] = [
        |h, memory| h.matmul(memory.t()),
        |h, memory| memory.matmul(h.unsqueeze(1)).flatten(),
        |h, memory| (memory * h).sum(-1),
    ];
    for score in spellings {
        let model = Model::trace(|io| {
            let (xs, memory): (List<Tensor>, Tensor) =
                (io.input("xs", dims!["length", WIDTH]), io.input("memory", dims![WIDTH, WIDTH]));
            io.output("h", xs.fold(Tensor::zeros([WIDTH]), |h, x| score(h + x, memory).softmax()));
        });
        let gradient = model.unwrap().gradient(&Gradient::of_outputs(["h"]).inputs(["memory"])).unwrap();
        let program = internal::program(&gradient);
        let loops = program.body.iter().flat_map(Statement::loops);
        let carries = loops.flat_map(|looped| &looped.carries);
        assert!(carries.map(|carry| program.ty(carry.current).shape.rows()).all(|rows| rows == 1));
    }
}

#[test]
fn a_scan_of_maps_over_the_batch_becomes_a_map_of_scans() {
    let numbers = |shape: &[usize]| Array::from_fn(shape, |at| (at as f32).sin() / 4.0);
    let model = Model::trace(|io| {
        let xs: List<List<Tensor>> = io.input("xs", dims!["length", "batch", WIDTH]);
        let first: List<Tensor> = io.input("first", dims!["batch", WIDTH]);
        let matrix: Tensor = io.weight("matrix", &numbers(&[WIDTH, WIDTH]));
        let (last, ys) = xs.scan(first, |hs, xs| {
            let products = hs.map(|h| h.matmul(matrix));
            let hs = products.zip(xs).zip(first).map(|((product, x), own)| (product + x * own).tanh());
            (hs, products)
        });
        io.output("last", last);
        io.output("ys", ys);
    });
    let inputs = Arrays::from([("xs", numbers(&[3, 2, WIDTH])), ("first", numbers(&[2, WIDTH]))]);
    let trial = Trial::new("batched", (model.unwrap(), inputs));
    keeps_meaning(&trial).unwrap();
    assert_eq!(trial.check_slopes(), Ok(3));
    let program = normalize(internal::program(&trial.model));
    let loops = Vec::from_iter(program.body.iter().flat_map(Statement::loops).cloned());
    assert_eq!(outline(&loops), [[0, 0], [1, 1]]);
}

#[test]
fn a_list_of_heads_is_one_matmul() {
    let (_, loops) = loops_of(&[WIDTH], |weight, h, x| {
        let heads = h.split::<2>().map(|head| head.matmul(weight(&[16, 16])) + weight(&[16]));
        let h = (Tensor::concat(heads) + x).tanh();
        (h, h)
    });
    assert_eq!(outline(&loops), [[1, 1]]);
}

#[test]
fn a_stack_of_matrix_states_becomes_a_scan_for_each() {
    let (_, loops) = loops_of(&[2, WIDTH, WIDTH], |weight, states, mut x| {
        let next = [0, 1].map(|layer| {
            let key = x.matmul(weight(&[WIDTH, WIDTH]));
            let state = states.at(0, layer) * 0.9 + key.unsqueeze(1) * x;
            x = key.matmul(state).tanh();
            state
        });
        (Tensor::stack(0, next), x)
    });
    assert_eq!(outline(&loops), [[0, 1], [1, 1], [0, 1], [1, 1]]);
}

#[test]
fn a_matrix_that_data_scale_is_never_made() {
    let (program, loops) = loops_of(&[WIDTH], |weight, h, x| {
        let matrix = weight(&[WIDTH, WIDTH]) * x.unsqueeze(1) * x.sigmoid();
        let h = (h.matmul(matrix) + x).tanh();
        (h, h)
    });
    let results = loops.iter().flat_map(|looped| &looped.body).flat_map(Statement::results);
    assert!(results.map(|value| program.ty(value).shape.rows()).all(|rows| rows == 1));
}
