//! Generated CUDA as people read it. After a change that is meant, run with `INSTA_UPDATE=always` and read the diff.

use std::collections::BTreeSet;

use wavefold::{
    Array, Gradient, List, Model, Options, Precision, Scenario, Stage, Strategy, Tensor, dims, internal,
};
use wavefold_codegen::{PRELUDE_START, Target};

/// Three layers of `h = tanh(x w + h u)`, which the architecture manual follows through every level.
fn stacked_rnn() -> Model {
    let weights = Array::from_fn([3, 64, 64], |index| (index as f32).sin() / 8.0);
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("x", dims!["batch", "length", 64]);
        let (ws, us): (List<Tensor>, List<Tensor>) = (io.weight("w", &weights), io.weight("u", &weights));
        let layer = |xs: List<Tensor>, (w, u): (Tensor, Tensor)| {
            let (_, hs) = xs.scan(Tensor::zeros([64]), |h, x| {
                let h = (x.matmul(w) + h.matmul(u)).tanh().named("h");
                (h, h)
            });
            hs
        };
        io.output("y", batch.map(|xs| ws.zip(us).fold(xs, layer)));
    });
    model.unwrap().with_name("rnn")
}

fn inspect(model: &Model, stage: Stage, strategy: Strategy) -> String {
    let options = Options::new().precision(Precision::F16).strategy(strategy);
    model.inspect(stage, &Scenario::new().arch("sm_90a").options(&options).size("batch", 32)).unwrap()
}

/// The source without its prelude.
fn kernels(model: &Model, strategy: Strategy) -> String {
    inspect(model, Stage::Cuda, strategy).split_once(PRELUDE_START).unwrap().0.into()
}

#[test]
fn a_resident_stack() {
    insta::assert_snapshot!(kernels(&stacked_rnn(), Strategy::Resident));
}

#[test]
fn a_stepped_stack() {
    insta::assert_snapshot!(kernels(&stacked_rnn(), Strategy::Stepped));
}

#[test]
fn a_linear_scan() {
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("x", dims!["batch", "length", 16]);
        let step = |mean: Tensor, x: Tensor| (0.9 * mean + 0.1 * x).named("mean");
        io.output("y", batch.map(|xs| xs.fold(Tensor::zeros([16]), step)));
    });
    insta::assert_snapshot!(kernels(&model.unwrap().with_name("average"), Strategy::Auto));
}

#[test]
fn a_tile_kernel() {
    let model = Model::trace(|io| {
        let [qs, ks, vs, decays] = ["q", "k", "v", "decay"]
            .map(|name| io.input::<List<List<Tensor>>>(name, dims!["batch", "length", 4, 128]));
        let step = |s: Tensor, ((q, k), (v, decay)): ((Tensor, Tensor), (Tensor, Tensor))| {
            let s = (s.named("s") * decay.unsqueeze(2) + k.unsqueeze(2) * v.unsqueeze(1)).named("next s");
            (s, (q.unsqueeze(2) * s).sum(1))
        };
        let rows = qs.zip(ks).zip(vs.zip(decays)).map(|((qs, ks), (vs, decays))| {
            qs.zip(ks).zip(vs.zip(decays)).scan(Tensor::zeros([4, 128, 128]), step).1
        });
        io.output("y", rows);
    });
    // In f16 it would run in chunks.
    let scenario = Scenario::new().arch("sm_90a").size("batch", 32);
    let cuda = model.unwrap().with_name("attention").inspect(Stage::Cuda, &scenario).unwrap();
    insta::assert_snapshot!(cuda.split_once(PRELUDE_START).unwrap().0);
}

#[test]
fn a_persistent_kernel() {
    let matrix = Array::from_fn([512, 512], |index| (index as f32).sin() / 22.0);
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("x", dims!["batch", "length", 512]);
        let memories: List<Tensor> = io.input("memory", dims!["batch", 64, 512]);
        let u: Tensor = io.weight("u", &matrix);
        let rows = batch.zip(memories).map(|(xs, memory)| {
            xs.fold(Tensor::zeros([512]), |h, x| {
                let scores = (memory * h.matmul(u).named("query")).sum(1).named("score");
                (x + scores.softmax().matmul(memory).named("context")).tanh().named("h")
            })
        });
        io.output("last", rows);
    });
    insta::assert_snapshot!(kernels(&model.unwrap().with_name("decoder"), Strategy::Auto));
}

#[test]
fn the_prelude_has_only_what_the_kernels_call() {
    let prelude = |model: &Model, strategy| {
        inspect(model, Stage::Cuda, strategy).split_once(PRELUDE_START).unwrap().1.to_owned()
    };
    let (model, gradient) = (stacked_rnn(), stacked_rnn().gradient(&Gradient::of_outputs(["y"])).unwrap());
    let preludes = [
        prelude(&model, Strategy::Stepped),
        prelude(&model, Strategy::Resident),
        prelude(&gradient, Strategy::Resident),
    ];
    let users = |name: &str| preludes.each_ref().map(|prelude| prelude.contains(name));
    assert_eq!(users("struct Packing"), [true; 3]);
    assert_eq!(users("struct Inbox"), [false, true, true]);
    assert_eq!(users("sum_outer_products"), [false, false, true]);
    assert_eq!(users("sigmoid"), [false; 3]);
}

#[test]
fn joined_weights_are_named_after_their_parts() {
    let matrix = Array::from_fn([32, 32], |index| (index as f32).cos() / 8.0);
    let model = Model::trace(|io| {
        let batch: List<List<Tensor>> = io.input("x", dims!["batch", "length", 32]);
        let [wz, wn, uz, un]: [Tensor; 4] = ["wz", "wn", "uz", "un"].map(|name| io.weight(name, &matrix));
        let step = |h: Tensor, x: Tensor| {
            (x.matmul(wz) + h.matmul(uz)).sigmoid() * (x.matmul(wn) + h.matmul(un)).tanh()
        };
        io.output("h", batch.map(|xs| xs.fold(Tensor::zeros([32]), step)));
    });
    let kernels = kernels(&model.unwrap(), Strategy::Resident);
    assert!(kernels.contains("concat_wz_wn_packed") && kernels.contains("concat_uz_un_packed"), "{kernels}");
}

#[test]
fn the_manuals_excerpts_are_real() {
    let stages = [Stage::Program, Stage::Nests, Stage::Schedule, Stage::Plan, Stage::Cuda];
    let real = stages.map(|stage| inspect(&stacked_rnn(), stage, Strategy::Auto)).concat();
    let manual = include_str!("../docs/architecture.md");
    let excerpts = ["```text\n", "```cuda\n"].into_iter().flat_map(|fence| manual.split(fence).skip(1));
    let lines = Vec::from_iter(excerpts.flat_map(|excerpt| excerpt.split("```").next().unwrap().lines()));
    assert!(lines.len() > 40);
    let stale = Vec::from_iter(lines.iter().filter(|line| line.trim() != "…" && !real.contains(line.trim())));
    assert!(stale.is_empty(), "{stale:#?}");
}

#[test]
fn repeated_layers_share_their_machine_code_and_others_do_not() {
    let distinct = |widths: &[usize]| {
        let model = Model::trace(|io| {
            let rows: List<Tensor> = io.input("x", dims!["batch", widths[0]]);
            let matrices = widths.windows(2).enumerate().map(|(layer, sides)| {
                io.weight(&format!("w{layer}"), &Array::from_fn(sides, |index| (index as f32).sin() / 32.0))
            });
            let matrices: Vec<Tensor> = matrices.collect();
            io.output("y", rows.map(|x| matrices.iter().fold(x, |x, &w| x.matmul(w).tanh())));
        });
        let (inputs, target) =
            ([("x", Array::zeros([64, widths[0]]))].into(), Target::named("sm_80").unwrap());
        let plan = internal::plan(&model.unwrap(), &Options::new(), &target, &inputs).unwrap();
        BTreeSet::from_iter(plan.first_alike().values().copied()).len()
    };
    assert_eq!(distinct(&[512; 5]), distinct(&[512; 13]));
    assert!(distinct(&[512, 544, 576, 608, 640]) > distinct(&[512; 5]));
}
