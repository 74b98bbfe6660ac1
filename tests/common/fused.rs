//! Trials of cells that multiply by data, and so run fused with the maps around them.

#[path = "../../examples/fused/programs/mod.rs"]
mod programs;

use wavefold::{Arrays, BoolTensor, List, Model, Precision, Strategy, Tensor, dims, internal};
use wavefold_codegen::Target;

use self::programs::{attention, big_bird, products};
use super::gallery::noise;
use super::suites::rotate;
use super::trial::Trial;

fn trial(name: &str, model: wavefold::Result<Model>, shapes: &[(&str, &[usize])]) -> Trial {
    let inputs: Arrays = shapes.iter().map(|&(name, shape)| (name, noise(name, shape))).collect();
    // Larger queries make the attention far from even.
    let inputs = inputs.iter().map(|(name, array)| {
        let factor = if name == "q" { 16.0 } else { 1.0 };
        (name, wavefold::Array::from_fn(array.shape(), |index| factor * array.data()[index]))
    });
    Trial::new(name, (model.unwrap(), inputs.collect())).strategy(Strategy::Auto).precision(Precision::F16)
}

fn attend([heads, tokens, blocks, block, width]: [usize; 5]) -> Trial {
    let keys = [heads, blocks, block, width];
    let shapes = [("q", &[heads, tokens, width][..]), ("k", &keys), ("v", &keys)];
    trial("attention", attention::model(blocks, block, width), &shapes)
}

/// A scan whose state is a product's left side, with a mask, a bias, a matrix for all steps and a result at each.
fn mixer() -> wavefold::Result<Model> {
    Model::trace(|io| {
        let starts: List<Tensor> = io.input("start", dims!["rows", 24]);
        let mixes: List<Tensor> = io.input("mixes", dims!["steps", 24, 24]);
        let out: Tensor = io.weight("out", &noise("out", &[24, 7]));
        let bias: Tensor = io.weight("bias", &noise("bias", &[24]));
        let results = starts.map(|start| {
            mixes.scan(start, |h, mix| {
                let is_large: BoolTensor = h.row_max().greater(-5.0);
                let h = is_large.select((h.matmul(mix) + bias).tanh(), h);
                (h, h.matmul(out).softmax())
            })
        });
        let (ends, outputs) = results.unzip();
        io.output("end", ends);
        io.output("output", outputs);
    })
}

/// Sizes that fill no tile, and some that cannot be loaded four numbers at a time.
pub fn programs() -> Vec<Trial> {
    vec![
        trial(
            "products",
            products::model(3, 40, 50, 33),
            &[("a", &[130, 40]), ("b", &[3, 40, 50]), ("c", &[3, 50, 33])],
        ),
        attend([3, 300, 5, 64, 64]),
        attend([2, 70, 1, 197, 64]),
        attend([2, 9, 3, 21, 10]),
        trial(
            "big bird",
            big_bird::model(20, 320),
            &["q", "k", "v"].map(|name| (name, &[2, 7, 20, 320][..])),
        ),
        trial("mixer", mixer(), &[("start", &[77, 24]), ("mixes", &[6, 24, 24])]),
    ]
}

/// Each of them with rows for the whole GPU, where storing what lies between costs the most. They are too large to
/// interpret.
pub fn large_programs() -> Vec<Trial> {
    let shapes = [("a", &[8192, 64][..]), ("b", &[2, 64, 128]), ("c", &[2, 128, 64])];
    vec![
        trial("products", products::model(2, 64, 128, 64), &shapes),
        attend([96, 197, 1, 197, 64]),
        attend([32, 1024, 16, 64, 128]),
        trial(
            "big bird",
            big_bird::model(64, 512),
            &["q", "k", "v"].map(|name| (name, &[2, 64, 64, 512][..])),
        ),
    ]
}

/// Each of them at sizes that the interpreter can differentiate quickly.
pub fn small_programs() -> Vec<Trial> {
    let keys = [2, 3, 4, 5];
    vec![
        trial(
            "products",
            products::model(3, 4, 5, 6),
            &[("a", &[7, 4]), ("b", &[3, 4, 5]), ("c", &[3, 5, 6])],
        ),
        trial("attention", attention::model(3, 4, 5), &[("q", &[2, 6, 5]), ("k", &keys), ("v", &keys)]),
        trial("big bird", big_bird::model(2, 3), &["q", "k", "v"].map(|name| (name, &[2, 7, 2, 3][..]))),
        trial("mixer", mixer(), &[("start", &[3, 24]), ("mixes", &[4, 24, 24])]),
    ]
}

/// Each program in every shape of block that fits it.
pub fn every_shape(target: &Target) -> Vec<Trial> {
    let ranked = programs().into_iter().flat_map(|trial| {
        let ways = internal::rankings(&trial.model, &trial.options(), target, &trial.inputs).unwrap();
        let fused = ways[0].iter().enumerate().filter(|(_, way)| way.layout().generator == "fused");
        Vec::from_iter(fused.map(|(rank, _)| rank)).into_iter().map(move |rank| Trial {
            rank,
            ..trial.precision(rotate(&[Precision::F16, Precision::Bf16], rank))
        })
    });
    ranked.collect()
}

/// Attention with several blocks on each multiprocessor, and with scores so large that their rounding exceeds any exponent.
pub fn extremes() -> Vec<Trial> {
    let mut huge = attend([2, 70, 3, 16, 24]).precision(Precision::Bf16);
    let queries = &huge.inputs["q"];
    huge.inputs.insert("q", wavefold::Array::from_fn(queries.shape(), |index| 1e12 * queries.data()[index]));
    vec![attend([2500, 9, 5, 8, 8]), attend([150, 250, 4, 8, 128]), huge]
}

/// Attention whose keys are computed first, which a fused kernel cannot do for itself.
pub fn computed_keys() -> Trial {
    let model = Model::trace(|io| {
        let queries: List<Tensor> = io.input("q", dims!["tokens", 16]);
        let [keys, values]: [List<Tensor>; 2] =
            ["k", "v"].map(|name| io.input(name, dims!["blocks", 12, 16]));
        let blocks = keys.map(Tensor::tanh).zip(values);
        io.output("output", queries.map(|query| attention::attend(query, blocks)));
    });
    trial("computed keys", model, &[("q", &[70, 16]), ("k", &[3, 12, 16]), ("v", &[3, 12, 16])])
}
