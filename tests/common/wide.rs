//! Trials of wide layers, which take turns at the ways in which only such layers run.

use rayon::prelude::*;
use wavefold::models::{Direction, Kind, Stack};
use wavefold::{List, Model, Precision, Strategy, Tensor, dims};
use wavefold_codegen::Engine::{Warp, Warpgroup};
use wavefold_codegen::Target;

use super::gallery::noise;
use super::random::random_wide_stack;
use super::suites::rotate;
use super::trial::Exchange::{BulkCopies, Cluster, L2, SharedMemory};
use super::trial::{ANY, Trial, Way};

/// Neither whole tiles, nor whole steps of a sum, nor whole blocks.
const HIDDEN: [usize; 3] = [300, 736, 1000];

const STEPPED_BY_WARPGROUPS: Way = Way { generator: Some("stepped"), ..ANY.by(Warpgroup) };

/// Their number is coprime to the other choices'.
pub const WAYS: [Way; 11] = [
    ANY.through(BulkCopies).by(Warpgroup),
    ANY.through(L2).split_k(4),
    Way { block_units: Some(32), ..STEPPED_BY_WARPGROUPS },
    Way { is_rewritten: true, ..ANY },
    ANY.through(BulkCopies).subtiles(2),
    ANY.through(Cluster).by(Warpgroup),
    Way { generator: Some("resident"), has_pre_tiled_operands: true, ..ANY },
    Way { block_units: Some(64), ..STEPPED_BY_WARPGROUPS },
    ANY.by(Warpgroup).split_k(2),
    ANY.by(Warp).rows(1),
    ANY.through(Cluster).by(Warp).split_k(2),
];

/// The trial in the way whose turn it is, or the next that can run it.
fn in_turn(target: &Target, turn: usize, trial: &Trial) -> Option<Trial> {
    (turn..turn + WAYS.len()).map(|turn| rotate(&WAYS, turn)).find_map(|way| {
        let strategy = if way.generator == Some("stepped") { Strategy::Stepped } else { Strategy::Resident };
        trial.strategy(strategy).precision(rotate(Precision::ALL, turn)).run_so(target, way)
    })
}

/// Random cells at each size.
pub fn random_cells(target: &Target, count: usize) -> Vec<Trial> {
    let trials = (0..count).into_par_iter().filter_map(|seed| {
        let hidden = rotate(&HIDDEN, seed);
        let trial = Trial::new(
            format!("random_wide_stack({seed}, {hidden})"),
            random_wide_stack(seed as u64, hidden),
        );
        in_turn(target, seed, &trial)
    });
    trials.collect()
}

/// The library's cells, with each option of a stack and several tiles of the batch.
pub fn stacks(target: &Target, count: usize) -> Vec<Trial> {
    let trials = (0..count).into_par_iter().filter_map(|turn| {
        let (kind, hidden) = (rotate(Kind::ALL, turn), rotate(&[300, 372, 264], turn / 2));
        let stack =
            Stack::new(kind, hidden, rotate(&[2, 3], turn)).heads(if kind == Kind::Slstm { 3 } else { 1 });
        let stack = match turn % 7 {
            0 => stack.ragged(),
            1 => stack.input_width(45),
            2 => stack.direction(Direction::Bidirectional),
            3 => stack.resets(),
            4 => stack.direction(Direction::Alternating).ragged(),
            _ => stack,
        };
        let trial = Trial::of_stack(&stack, rotate(&[41, 17, 150, 70, 33], turn), 5);
        in_turn(target, turn, &Trial { name: format!("{stack:?}"), ..trial })
    });
    trials.collect()
}

/// sLSTMs whose blocks hold whole heads, and so exchange nothing with each other.
pub fn separate_heads(target: &Target) -> Vec<Trial> {
    let trials = [(192, 3, 1), (160, 10, 3), (120, 5, 2)].into_iter().zip(Precision::ALL).map(
        |((hidden, heads, depth), &precision)| {
            let trial = Trial::of_stack(&Stack::new(Kind::Slstm, hidden, depth).heads(heads), 19, 21);
            trial.precision(precision).run_so(target, ANY.through(SharedMemory)).expect("heads can be apart")
        },
    );
    trials.collect()
}

/// States that cross L2 with a mark for a tag. Their odd numbers of steps leave the slots with unlike marks.
pub fn marked(target: &Target) -> Vec<Trial> {
    let stack = Stack::new(Kind::Lstm, 104, 2);
    let cases = [
        (stack.clone(), 19, 7, ANY.subtiles(1).rows(8)),
        (stack.clone(), 19, 5, ANY.subtiles(2).rows(8)),
        (stack.clone(), 30, 3, ANY.by(Warpgroup)),
        (stack.clone(), 1, 9, ANY.by(Warp).split_k(2)),
        (stack.ragged(), 19, 11, ANY.subtiles(1).rows(16)),
    ];
    let trials = cases.into_iter().enumerate().filter_map(|(turn, (stack, batch, length, way))| {
        let precision = rotate(&[Precision::F16, Precision::Bf16], turn);
        Trial::of_stack(&stack, batch, length).precision(precision).run_so(target, way.through(L2))
    });
    trials.collect()
}

/// A few of each, for the checks that need no GPU.
pub fn all(target: &Target) -> Vec<Trial> {
    [random_cells(target, WAYS.len()), stacks(target, 2 * WAYS.len()), separate_heads(target)].concat()
}

/// A large product of single rows that is added to tensors of three.
pub fn repeated_product() -> Trial {
    let model = Model::trace(|io| {
        let xs: List<Tensor> = io.input("xs", dims!["count", 256]);
        let ys: List<Tensor> = io.input("ys", dims!["count", 3, 256]);
        let w: Tensor = io.weight("w", &noise("w", &[256, 256]));
        io.output("output", xs.zip(ys).map(|(x, y)| x.matmul(w) + y));
    });
    let inputs = [("xs", noise("xs", &[2000, 256])), ("ys", noise("ys", &[2000, 3, 256]))];
    Trial::new("repeated product", (model.unwrap(), inputs.into())).strategy(Strategy::Auto)
}
