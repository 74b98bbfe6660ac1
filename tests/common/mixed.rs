//! Cells that mix large matmuls with attention, norms, sampling or matrices of their own rows.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use wavefold::{Array, Arrays, IntTensor, Keep, List, Model, Strategy, Tensor, dims, internal};
use wavefold_codegen::Target;

use super::random::{matrices, noise, random_mixed};
use super::trial::{ANY, Trial, Way};

pub const PERSISTENT: Way = Way { generator: Some("persistent"), ..ANY };

/// The places of each row's memory, and the numbers of an input.
const PLACES: usize = 22;
const INPUT: usize = 10;
pub const SYMBOLS: usize = 40;

/// What a step is given.
struct Given<'a> {
    h: Tensor,
    /// A second state, with the shape of the memory.
    notes: Tensor,
    x: Tensor,
    memory: Tensor,
    /// Makes a new weight of a shape.
    weight: &'a mut dyn FnMut(&[usize]) -> Tensor,
}

/// The next states, and a result.
type Step = fn(Given) -> ([Tensor; 2], Tensor);

impl Given<'_> {
    fn linear(&mut self, x: Tensor, width: usize) -> Tensor {
        x.matmul((self.weight)(&[x.width(), width]))
    }

    fn gated(&mut self, input: Tensor) -> Tensor {
        let [keep, new] = self.linear(Tensor::concat([self.x, input, self.h]), 2 * self.h.width()).split();
        keep.sigmoid() * self.h + (1.0 - keep.sigmoid()) * new.tanh()
    }
}

fn additive_attention(mut it: Given) -> ([Tensor; 2], Tensor) {
    let energies = (it.memory + it.linear(it.h, it.h.width())).tanh();
    let weights = it.linear(energies, 1).flatten().softmax();
    ([it.gated(weights.matmul(it.memory)), it.notes], weights)
}

fn world_model(mut it: Given) -> ([Tensor; 2], Tensor) {
    let width = it.h.width();
    let beliefs = it.linear(it.h, 2 * width).reshape([width / 4, 8]).softmax().flatten();
    let h = it.linear(beliefs, width).layer_norm(1e-3).silu();
    let h = it.gated(h);
    let head = it.linear(h, width).layer_norm(1e-3).silu();
    ([h, it.notes], it.linear(head, 9))
}

fn written_memory(mut it: Given) -> ([Tensor; 2], Tensor) {
    let [key, erased, added] = it.linear(it.h, 3 * it.h.width()).split();
    let place = (it.notes * key).mean(Keep(1)).softmax_along(0);
    let notes = it.notes * (1.0 - place * erased.sigmoid()) + place.roll(0, 1) * added.tanh();
    let h = it.gated((place.cumsum(0) * notes).mean(0));
    ([h, notes], h)
}

/// The notes are a cache of the latest keys, which each head attends to.
fn cached_heads(mut it: Given) -> ([Tensor; 2], Tensor) {
    let (width, heads) = (it.h.width(), [PLACES, 4, it.h.width() / 4]);
    let key = it.linear(it.h, width).unsqueeze(0);
    let notes = Tensor::concat_along(0, [it.notes.narrow(0, 1..PLACES), key]);
    let query = it.h.matmul((it.weight)(&[4, width / 4, width / 4])).reshape([4, width / 4]);
    let weights = Tensor::einsum("phd,hd->hp", [notes.reshape(heads), query]).softmax();
    let h = it.gated(Tensor::einsum("hp,phd->hd", [weights, it.memory.reshape(heads)]).flatten());
    ([h, notes], h)
}

fn trial(name: &str, step: Step, [batch, hidden, length]: [usize; 3]) -> Trial {
    let rng = &mut SmallRng::seed_from_u64(1);
    let model = Model::trace(|io| {
        let rows: List<List<Tensor>> = io.input("input", dims!["batch", "length", INPUT]);
        let memories: List<Tensor> = io.input("memory", dims!["batch", PLACES, hidden]);
        let mut names = 0..;
        let weight =
            &mut |shape: &[usize]| io.weight(&format!("w{}", names.next().unwrap()), &matrices(rng, shape));
        let results = rows.zip(memories).map(|(xs, memory)| {
            let start = [memory.mean(0), memory];
            let ([h, _], ys) = xs.scan(start, |[h, notes], x| step(Given { h, notes, x, memory, weight }));
            (h, ys)
        });
        let (last, output) = results.unzip();
        io.output("last", last);
        io.output("output", output);
    });
    let inputs = [
        ("input", noise(rng, &[batch, length, INPUT], 1.0)),
        ("memory", noise(rng, &[batch, PLACES, hidden], 1.0)),
    ];
    Trial::new(name, (model.unwrap().with_name(name), Arrays::from(inputs))).strategy(Strategy::Auto)
}

/// The shape is batch, hidden size and length. The hidden size is a multiple of 4.
pub fn families(shape: [usize; 3]) -> Vec<Trial> {
    let steps: [(&str, Step); 4] = [
        ("attention", additive_attention),
        ("world model", world_model),
        ("written memory", written_memory),
        ("cached heads", cached_heads),
    ];
    steps.map(|(name, step)| trial(name, step, shape)).into()
}

/// Draws symbols until a row has drawn one below its input `end`.
pub fn sampler([batch, hidden, length]: [usize; 3], end: i64) -> Trial {
    let rng = &mut SmallRng::seed_from_u64(2);
    let model = Model::trace(|io| {
        let (starts, seed): (List<Tensor>, _) = (io.input("input", dims!["batch", hidden]), io.seed());
        let ends: List<IntTensor> = io.input("end", dims!["batch"]);
        let embeddings: List<Tensor> = io.weight("embeddings", &noise(rng, &[SYMBOLS, hidden], 1.0));
        let u: Tensor = io.weight("u", &matrices(rng, &[hidden, hidden]));
        let head: Tensor = io.weight("head", &matrices(rng, &[hidden, SYMBOLS]));
        let sample = |(row, (h, end)): (IntTensor, (Tensor, IntTensor))| {
            let (h, symbols) = List::range(length).scan_until(h, |h, step| {
                let symbol = seed.at(row).at(step).categorical(h.matmul(head)).named("symbol");
                ((h.matmul(u) + embeddings.get(symbol)).tanh().named("h"), symbol, symbol.less(end))
            });
            (h, (symbols.length(), symbols.padded()))
        };
        let (states, results) = starts.zip(ends).enumerate().map(sample).unzip();
        let (lengths, symbols) = results.unzip();
        io.output("symbols", symbols);
        io.output("lengths", lengths);
        io.output("last", states);
    });
    let inputs = [
        ("input", noise(rng, &[batch, hidden], 1.0)),
        ("end", Array::from_fn([batch], |_| end as f32)),
        ("seed", Array::from_slice([], &[7]).unwrap()),
    ];
    Trial::new("sampler", (model.unwrap().with_name("sampler"), Arrays::from(inputs)))
        .strategy(Strategy::Auto)
}

pub fn random() -> impl Iterator<Item = Trial> {
    (0..).map(|seed| Trial::new(format!("random_mixed({seed})"), random_mixed(seed)).strategy(Strategy::Auto))
}

/// The trial at each rank at which a persistent kernel runs the last recurrence that one can run.
pub fn layouts(trial: &Trial, target: &Target) -> Vec<Trial> {
    let ways = internal::rankings(&trial.model, &trial.options(), target, &trial.inputs).unwrap();
    let each = ways.iter().map(|ways| {
        let own = ways.iter().enumerate().filter(|(_, way)| PERSISTENT.holds_for(&way.layout()));
        Vec::from_iter(own.map(|(rank, _)| Trial { rank, ..trial.clone() }))
    });
    each.rev().find(|it| !it.is_empty()).unwrap_or_default()
}
