//! An If whose condition is data, and scatters along run-time sizes.

use wavefold::{Array, Arrays, DType, Device, Options};

use super::writer::*;
use crate::common::both;

fn branch(name: &str, lines: &[&str]) -> Bytes {
    let nodes = Vec::from_iter(lines.iter().map(|line| node(line, &[])));
    subgraph(name, &[nodes.concat(), output("result")])
}

#[test]
fn the_branch_that_is_not_taken_cannot_fail() {
    let branches = [
        branch("then_branch", &["result = Gather x at"]),
        branch("else_branch", &["result = Gather x other"]),
    ];
    let inputs = [
        input("x", "time"),
        typed_input("at", 7, ""),
        typed_input("other", 7, ""),
        typed_input("is_at", 9, ""),
    ];
    let model = open(&[inputs.concat(), node("y = If is_at", &branches), output("y")]).unwrap();
    let run = |at: f32, other: f32, is_at: f32| {
        let scalars = [("at", at), ("other", other), ("is_at", is_at)]
            .map(|(name, it)| (name, Array::from_fn([], |_| it)));
        let mut inputs = Arrays::from(scalars);
        inputs.insert("x", Array::new([2], [5.0, 6.0]).unwrap());
        both::run(&model, &inputs).map(|outputs| outputs["y"].data()[0])
    };
    assert_eq!([run(1.0, 9.0, 1.0), run(9.0, 0.0, 0.0)], [Ok(6.0), Ok(5.0)]);
    assert!(run(9.0, 0.0, 1.0).unwrap_err().contains("out of range"));
}

#[test]
fn a_scatter_along_a_run_time_size_combines_in_every_way_and_in_linear_time() {
    type Combine = fn(f32, f32) -> f32;
    let ways: [(&str, Combine); 5] = [
        ("none", |_, b| b),
        ("add", |a, b| a + b),
        ("mul", |a, b| a * b),
        ("max", f32::max),
        ("min", f32::min),
    ];
    for ((reduction, combine), dtype) in
        ways.into_iter().flat_map(|way| [DType::F32, DType::I32].map(|it| (way, it)))
    {
        let model = open(&[
            typed_input("x", element(dtype), "places 2"),
            typed_input("at", 7, "count 1"),
            typed_input("updates", element(dtype), "count 2"),
            node("y = ScatterND x at updates", &[text("reduction", reduction)]),
            output("y"),
        ])
        .unwrap();
        // Comparing every pair of the second would take hours.
        for (places, is_small) in [(9, true), (1 << 20, false)] {
            // Half of the places get two updates, and the others none.
            let (target, update) = (|at: usize| at * 2 % (places / 2 * 2), |at: usize| (at % 7) as f32 - 3.0);
            let mut expected = vec![2.0; 2 * places];
            for at in 0..2 * places {
                let total = &mut expected[target(at / 2) * 2 + at % 2];
                *total = combine(*total, update(at));
            }
            let inputs = Arrays::from([
                ("x", Array::from_fn([places, 2], |_| 2.0)),
                ("at", Array::from_fn([places, 1], |at| target(at) as f32)),
                ("updates", Array::from_fn([places, 2], update)),
            ]);
            let outputs = match is_small {
                true => both::run(&model, &inputs).unwrap(),
                false => model.load(&Device::cpu(), &Options::new()).unwrap().run(&inputs).unwrap(),
            };
            assert!(outputs["y"].data() == expected, "{reduction} in {dtype} at {places} places");
        }
    }
}
