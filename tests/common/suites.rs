//! Sets of trials that are planned and checked without a GPU, and run where there is one.

use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, List, Model, Precision, Strategy, Tensor, dims};
use wavefold_codegen::Target;

use super::gallery;
use super::random::{ALL_OPERATIONS, random_nests, random_operations, random_stack, random_tangle};
use super::trial::{Exchange, Trial};

pub const STEPPED: [Strategy; 3] = [Strategy::Stepped, Strategy::CublasFused, Strategy::CublasUnfused];

pub fn hopper() -> Target {
    Target::named("sm_90a").unwrap()
}

/// The choice whose turn it is.
pub fn rotate<T: Copy>(choices: &[T], turn: usize) -> T {
    choices[turn % choices.len()]
}

fn seeded(name: &str, generate: fn(u64) -> (Model, Arrays), seed: usize) -> Trial {
    Trial::new(format!("{name}({seed})"), generate(seed as u64)).precision(rotate(Precision::ALL, seed))
}

/// Random nests, without the empty calls that never reach a GPU.
pub fn nests() -> impl Iterator<Item = Trial> {
    let is_planned = |trial: &Trial| trial.inputs.iter().all(|(_, array)| !array.data().is_empty());
    (0..).map(|seed| seeded("random_nests", random_nests, seed)).filter(is_planned)
}

pub fn tangles() -> impl Iterator<Item = Trial> {
    (0..).map(|seed| seeded("random_tangle", random_tangle, seed))
}

pub fn stacks() -> impl Iterator<Item = Trial> {
    (0..).map(|seed| seeded("random_stack", random_stack, seed))
}

/// Every operation, in f32 and in f64.
pub fn operations() -> impl Iterator<Item = Trial> {
    let trial = |seed| seeded("random_operations", random_operations, seed).strategy(Strategy::Auto);
    (0..2 * ALL_OPERATIONS).map(trial)
}

/// The trial under each strategy that runs any model.
pub fn stepped_and_auto(trial: Trial) -> impl Iterator<Item = Trial> {
    STEPPED.into_iter().chain([Strategy::Auto]).map(move |strategy| trial.strategy(strategy))
}

/// 200 random cells. The periods of the choices are coprime, so that every combination occurs.
pub fn resident_cells() -> impl Iterator<Item = Trial> {
    let choose =
        |(seed, trial)| Trial { clusters: seed % 3 != 0, rank: rotate(&[0, 0, 1, 4, 11], seed), ..trial };
    stacks().take(200).enumerate().map(choose)
}

/// Every library cell in every precision at a small, a middling and a large size; each cell meets all twelve.
pub fn library_cells() -> Vec<Trial> {
    const HIDDEN: [[usize; 4]; 3] = [[1, 2, 7, 16], [33, 64, 72, 100], [128, 150, 255, 256]];
    let mut trials = Vec::new();
    for (position, &kind) in Kind::ALL.iter().enumerate() {
        for (turn, &precision) in (position..).zip(Precision::ALL) {
            for hidden in HIDDEN.map(|sizes| rotate(&sizes, turn)) {
                let heads = if kind == Kind::Slstm && hidden % 4 == 0 { 4 } else { 1 };
                let stack = Stack::new(kind, hidden, 2).heads(heads);
                let stack = if trials.len() % 7 == 0 { stack.input_width(40) } else { stack };
                let batch = rotate(&[3, 70, 9, 1, 33], trials.len());
                trials.push(Trial::of_stack(&stack, batch, 4).precision(precision));
            }
        }
    }
    trials
}

/// A stack with each direction, with and without lengths, and with resets. The cells take turns.
pub fn stack_options(hidden: usize) -> Vec<Stack> {
    let directions =
        [Direction::Forward, Direction::Backward, Direction::Alternating, Direction::Bidirectional];
    let options =
        directions.into_iter().flat_map(|direction| [(direction, false, false), (direction, true, false)]);
    let options = options.skip(1).chain([false, true].map(|is_ragged| (Direction::Forward, is_ragged, true)));
    let shapes = options.flat_map(|options| [(options, 1, hidden), (options, 3, hidden), (options, 3, 5)]);
    let stacks = shapes.enumerate().map(|(turn, ((direction, is_ragged, has_resets), depth, width))| {
        let stack = Stack::new(rotate(Kind::ALL, turn + turn / 9), hidden, depth)
            .direction(direction)
            .input_width(width);
        let stack = if is_ragged { stack.ragged() } else { stack };
        if has_resets { stack.resets() } else { stack }
    });
    stacks.collect()
}

/// Those stacks as trials, with NaN beyond the end of each sequence.
pub fn stacks_with_options() -> impl Iterator<Item = Trial> {
    stack_options(24).into_iter().enumerate().map(|(turn, stack)| {
        let (batch, length) = (rotate(&[3, 70, 9, 1, 300], turn), 6);
        let mut trial = Trial::of_stack(&stack, batch, length).precision(rotate(Precision::ALL, turn));
        if let Some(lengths) = trial.inputs.get("lengths") {
            let input = &trial.inputs["input"];
            let poisoned = Array::from_fn(input.shape(), |index| {
                let row = index / input.shape()[2];
                if ((row / batch) as f32) < lengths.data()[row % batch] {
                    input.data()[index]
                } else {
                    f32::NAN
                }
            });
            trial.inputs.insert("input", poisoned);
        }
        Trial { name: format!("{stack:?}"), ..trial }
    })
}

pub fn gallery() -> impl Iterator<Item = Trial> {
    gallery::ALL.into_iter().map(|(name, example)| Trial::new(name, example().unwrap()))
}

/// One stack under each kind of exchange that the target has, with and without tensor cores.
pub fn every_layout(target: &Target, kind: Kind, length: usize) -> Vec<Trial> {
    let has_clusters = !target.resident_clusters.is_empty();
    let exchanges = [Exchange::SharedMemory, Exchange::L2, Exchange::Cluster];
    let exchanges = exchanges.into_iter().filter(|&exchange| has_clusters || exchange != Exchange::Cluster);
    let trials = exchanges.zip(&Precision::ALL[1..]).flat_map(|(exchange, &precision)| {
        let trial = Trial::of_kind(kind, [11, exchange.hidden_size(), length, 3]);
        [trial.laid_out(target, exchange, false), trial.precision(precision).laid_out(target, exchange, true)]
    });
    trials.collect()
}

/// Stacks with more layers than the target has room for, whose last chunk has one, two or a few steps.
pub fn deep_stacks(target: &Target) -> Vec<Trial> {
    let sms = target.sm_count;
    let wide =
        |length| Trial::of_kind(Kind::RnnTanh, [2, 66, length, sms / 2 + 1]).precision(Precision::Tf32);
    let mut trials = vec![
        // Three chunks reuse the place where state waits; four passes reuse the buffers between them.
        Trial::of_stack(&Stack::new(Kind::Lstm, 5, 3 * sms + 3), 2, 261),
        Trial::of_kind(Kind::Gru, [9, 9, 131, sms + 1]).precision(Precision::F16),
        // The first group changes cells between passes.
        Trial::of_stack(&Stack::new(Kind::Lstm, 6, sms + 2).input_width(40), 3, 130),
        Trial::of_kind(Kind::GruResetFirst, [2, 7, 129, sms + 1]),
        wide(130).laid_out(target, Exchange::L2, true),
    ];
    if !target.resident_clusters.is_empty() {
        let uneven = Trial::of_stack(&Stack::new(Kind::RnnTanh, 66, sms / 2 + 2).input_width(9), 2, 130);
        trials.push(uneven.laid_out(target, Exchange::Cluster, false));
        trials.push(wide(129).laid_out(target, Exchange::Cluster, true));
    }
    trials
}

/// A small LSTM under every strategy and kind of layout.
pub fn every_way(target: &Target) -> Vec<Trial> {
    let trial = Trial::of_kind(Kind::Lstm, [11, 20, 6, 3]);
    let strategies = STEPPED.into_iter().chain([Strategy::Auto]).zip(Precision::ALL);
    let others = strategies.map(|(strategy, &precision)| trial.strategy(strategy).precision(precision));
    others.chain(every_layout(target, Kind::Lstm, 6)).collect()
}

/// A leaky RNN with these names for itself, and for its input, weights, gate and state.
pub fn named(name: &str, [input, weights, gate, state]: [&str; 4]) -> Trial {
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input(input, dims![name, "length", 8]);
        let w: Tensor = io.weight(weights, &Array::from_fn([8, 8], |index| (index as f32).sin()));
        let step = |h: Tensor, x: Tensor| (x.sigmoid().named(gate) * h.matmul(w).tanh()).named(state);
        io.output(state, batch.map(|xs| xs.fold(Tensor::full([8], 0.5), step)));
    });
    let inputs = Arrays::from([(input, Array::zeros([2, 3, 8]))]);
    Trial::new(format!("{name:?}"), (model.unwrap().with_name(name), inputs))
}

/// Names that would break the source, or clash with its own, if they were copied into it.
pub fn awkwardly_named() -> Vec<Trial> {
    let trials = [
        named("a\n#error STRAY", ["*/ STRAY /*", "STRAY\\", "\"; STRAY(); //", "門 STRAY\0"]),
        named("int", ["for", "2nd", "wf", "threadIdx"]),
        named("main", ["block", "shared", "iteration", "unit"]),
    ];
    let strategies = [Strategy::Resident, Strategy::Stepped, Strategy::CublasFused];
    trials.iter().flat_map(|trial| strategies.map(|strategy| trial.strategy(strategy))).collect()
}

/// Ragged stacks whose rows grow from empty to nearly whole, so that tiles end at different steps.
pub fn ragged_tiles(target: &Target) -> Vec<Trial> {
    let ragged = |stack: Stack, direction, batch: usize, length: usize| {
        let mut trial = Trial::of_stack(&stack.direction(direction).ragged(), batch, length);
        let lengths =
            |row: usize| (row.saturating_sub(batch / 4) * (length - 1) / (batch - 1 - batch / 4)) as f32;
        trial.inputs.insert("lengths", Array::from_fn([batch], lengths));
        Trial { name: format!("{} {direction:?}", trial.name), ..trial }
    };
    let mut trials = Vec::new();
    for direction in [Direction::Forward, Direction::Backward, Direction::Bidirectional] {
        let stack = |exchange: Exchange| Stack::new(Kind::Lstm, exchange.hidden_size(), 2).input_width(5);
        let exchanges = [Exchange::SharedMemory, Exchange::L2, Exchange::Cluster];
        let possible = &exchanges[..if target.resident_clusters.is_empty() { 2 } else { 3 }];
        trials.extend(
            possible.iter().map(|&it| ragged(stack(it), direction, 36, 21).laid_out(target, it, true)),
        );
        trials.push(ragged(Stack::new(Kind::Gru, 9, 2), direction, 3000, 5).precision(Precision::F16));
    }
    let deep = |direction| ragged(Stack::new(Kind::RnnTanh, 4, target.sm_count + 2), direction, 4, 270);
    trials.extend([Direction::Forward, Direction::Backward].map(deep));
    trials
}

/// Stacks whose first product leaves the recurrence.
pub fn wide_inputs() -> Vec<Trial> {
    let stacks = [
        Stack::new(Kind::Lstm, 20, 3).input_width(2050),
        Stack::new(Kind::Gru, 70, 2).input_width(600).direction(Direction::Bidirectional).ragged(),
        Stack::new(Kind::Lstm, 270, 1).input_width(641).resets(),
    ];
    let trial = |(turn, stack)| {
        Trial::of_stack(stack, rotate(&[9, 1], turn), 7).precision(rotate(Precision::ALL, turn))
    };
    stacks.iter().enumerate().map(trial).collect()
}
