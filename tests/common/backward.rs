//! Gradients that are planned and checked without a GPU, and run where there is one.

use wavefold::models::{Direction, Kind, Stack};
use wavefold::{Array, Arrays, IntTensor, List, Model, Precision, Strategy, Tensor, dims};
use wavefold_codegen::{Engine, Target};

use super::gallery::noise;
use super::random::random_linear;
use super::suites::{self, rotate};
use super::trial::{ANY, Exchange, Trial};

/// Every library cell in every precision, resident both ways. Some sizes are no whole octets, or no whole 16 bytes.
pub fn library_cells() -> impl Iterator<Item = Trial> {
    (0..4 * Kind::ALL.len()).map(|turn| {
        let (kind, hidden) = (rotate(Kind::ALL, turn), rotate(&[64, 18, 72, 7, 128], turn));
        let heads = if kind == Kind::Slstm && hidden % 4 == 0 { 4 } else { 1 };
        let stack = Stack::new(kind, hidden, rotate(&[2, 3, 1, 2, 3, 2, 2], turn)).heads(heads);
        let stack = if turn % 7 == 1 { stack.input_width(40) } else { stack };
        let trial = Trial::of_stack(&stack, rotate(&[3, 70, 9, 1, 33, 17, 8], turn), 5);
        trial.precision(rotate(Precision::ALL, turn)).gradient()
    })
}

/// Backward passes under each kind of exchange and each way to multiply.
pub fn layouts(target: &Target) -> Vec<Trial> {
    let ways = [
        (Exchange::SharedMemory, ANY.by(Engine::Fma)),
        (Exchange::SharedMemory, ANY.subtiles(2)),
        (Exchange::Cluster, ANY.by(Engine::Warp).split_k(1)),
        (Exchange::Cluster, ANY.by(Engine::Warp).split_k(2)),
        (Exchange::Cluster, ANY.by(Engine::Warpgroup)),
        (Exchange::Cluster, ANY.rows(1)),
        (Exchange::L2, ANY.by(Engine::Warp).split_k(4)),
        (Exchange::L2, ANY.subtiles(2)),
        (Exchange::BulkCopies, ANY.subtiles(1)),
        (Exchange::BulkCopies, ANY.by(Engine::Warpgroup)),
        (Exchange::BulkCopies, ANY.subtiles(2)),
    ];
    let trials = (0..3 * ways.len()).map(|turn| {
        let ((exchange, way), kind) =
            (rotate(&ways, turn), rotate(&[Kind::Lstm, Kind::Gru, Kind::LayerNormLstm], turn));
        let hidden = if exchange == Exchange::SharedMemory { 24 } else { rotate(&[104, 100], turn / 2) };
        let trial = Trial::of_kind(kind, [35, hidden, 6, 3])
            .precision(rotate(&[Precision::F16, Precision::Bf16], turn));
        let way = if turn < ways.len() { way.gathered() } else { way };
        trial.gradient().laid_out_so(target, exchange, way)
    });
    trials.collect()
}

/// Stacks with each option, and with more layers than run at once.
pub fn stacks(target: &Target) -> impl Iterator<Item = Trial> + use<> {
    let deep = [(Kind::Lstm, Precision::F32), (Kind::Gru, Precision::F16)]
        .map(|(kind, precision)| Trial::of_kind(kind, [2, 8, 131, target.sm_count + 1]).precision(precision));
    let wide = Stack::new(Kind::Lstm, 328, 2).input_width(600).direction(Direction::Bidirectional);
    let others = [
        Trial::of_stack(&wide, 9, 4).precision(Precision::F16),
        Trial::of_kind(Kind::Lstm, [9, 600, 4, 2]).precision(Precision::Bf16),
    ];
    let all = suites::stacks_with_options().chain(others).map(|trial| trial.strategy(Strategy::Auto));
    all.chain(deep).map(|trial| trial.gradient())
}

/// Checkpointed stacks, whose last stretch of steps is shorter than the chunks.
pub fn checkpointed() -> impl Iterator<Item = Trial> {
    let stacks = [
        (Stack::new(Kind::Lstm, 72, 3), Precision::F16, Strategy::Auto),
        (Stack::new(Kind::Gru, 16, 2).input_width(5).ragged().resets(), Precision::F32, Strategy::Auto),
        (Stack::new(Kind::Lstm, 8, 2), Precision::Bf16, Strategy::Stepped),
    ];
    stacks.into_iter().map(|(stack, precision, strategy)| {
        let trial = Trial::of_stack(&stack, 11, 23).precision(precision).strategy(strategy);
        trial.gradient_with(|all| all.checkpoint_over("length")).unwrap()
    })
}

/// Random programs and the gallery. The strategies take turns.
pub fn programs(count: usize) -> impl Iterator<Item = Trial> {
    const STRATEGIES: [Strategy; 5] =
        [Strategy::Auto, Strategy::Stepped, Strategy::Auto, Strategy::CublasFused, Strategy::Auto];
    let linear =
        (0..).map(|seed| Trial::new(format!("random_linear({seed})"), random_linear(seed, [3, 16, 70])));
    let random = suites::nests().zip(suites::tangles()).zip(suites::stacks().zip(linear));
    let random = random.take(count).flat_map(|((a, b), (c, d))| [a, b, c, d]);
    random
        .chain(suites::gallery())
        .enumerate()
        .map(|(turn, trial)| trial.gradient().strategy(rotate(&STRATEGIES, turn)))
}

/// List reductions of each kind with enough terms for several K slices, in each precision.
pub fn reductions() -> impl Iterator<Item = Trial> {
    Precision::ALL.iter().zip([(130, 70), (64, 257), (33, 136), (256, 8)]).map(|(&precision, (k, n))| {
        let model = Model::trace(|io| {
            let xs: List<Tensor> = io.input("xs", dims!["count", 3, k]);
            let symbols: List<IntTensor> = io.input("symbols", dims!["count"]);
            let table: List<Tensor> = io.weight("table", &noise("table", &[11, n]));
            let [w, heads]: [Tensor; 2] = [("w", vec![k, n]), ("heads", vec![2, n, 9])]
                .map(|(name, shape)| io.weight(name, &noise(name, &shape)));
            let bias: Tensor = io.weight("bias", &noise("bias", &[n]));
            let rows = xs.zip(table.gather(symbols)).map(|(x, row)| (x.matmul(w) + bias + row).tanh());
            io.output("ys", rows.map(|row| Tensor::concat([row, row * row]).matmul(heads)));
        });
        let symbols = Array::from_fn([1501], |at| (at * at % 11) as f32);
        let inputs = Arrays::from([("xs", noise("xs", &[1501, 3, k])), ("symbols", symbols)]);
        Trial::new("reductions", (model.unwrap(), inputs))
            .precision(precision)
            .strategy(Strategy::Auto)
            .gradient()
    })
}
