//! What must hold for every model, tried on random ones. `PROPTEST_CASES` sets how many.

mod common;
mod levels;

use std::collections::BTreeSet;
use std::sync::Arc;

use common::failures::check_all;
use common::random::{random_linear, random_nests, random_stack, random_tangle};
use common::suites;
use common::trial::Trial;
use levels::{Case, order};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use strum::VariantArray;
use wavefold::models::{Kind, Stack};
use wavefold::{Arrays, Model, internal};
use wavefold_ir::program::Statement;
use wavefold_ir::schedule::Stage;
use wavefold_ir::{Binary, DType, Op, Unary};

const GENERATORS: [fn(u64) -> (Model, Arrays); 3] = [random_nests, random_stack, random_tangle];

/// Fails unless the gradient's schedule respects every dependence, and the CPU agrees with the interpreter on it.
fn check_gradient(generated: (Model, Arrays)) -> Result<(), String> {
    let case = Case::of_gradient(&Trial::new("random", generated));
    order::check(&case.schedule, &case.sizes).and_then(|()| case.compare())
}

proptest! {
    // A neighbouring seed is no simpler a model, so there is nothing to shrink.
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn random_nests_agree_with_the_interpreter(seed: u64) {
        prop_assert_eq!(Case::new(random_nests(seed)).compare(), Ok(()));
    }

    #[test]
    fn random_cells_agree_with_the_interpreter(seed: u64) {
        prop_assert_eq!(Case::new(random_stack(seed)).compare(), Ok(()));
    }

    #[test]
    fn random_tangles_agree_with_the_interpreter(seed: u64) {
        prop_assert_eq!(Case::new(random_tangle(seed)).compare(), Ok(()));
    }

    #[test]
    fn gradients_of_random_nests_agree_with_the_interpreter(seed: u64) {
        prop_assert_eq!(check_gradient(random_nests(seed)), Ok(()));
    }

    #[test]
    fn gradients_of_random_tangles_agree_with_the_interpreter(seed: u64) {
        prop_assert_eq!(check_gradient(random_tangle(seed)), Ok(()));
    }

    #[test]
    fn gradients_of_random_linear_scans_agree_with_the_interpreter(seed: u64) {
        prop_assert_eq!(check_gradient(random_linear(seed, [3, 5, 6])), Ok(()));
    }

    #[test]
    fn every_schedule_respects_every_dependence(seed: u64) {
        for generate in GENERATORS {
            let case = Case::new(generate(seed));
            prop_assert_eq!(order::check(&case.schedule, &case.sizes), Ok(()), "\n{}", case.schedule);
        }
    }
}

/// The interpreter is slow on these, so they are fewer.
#[test]
fn gradients_of_random_cells_agree_with_the_interpreter() {
    for seed in 0..8 {
        assert_eq!(check_gradient(random_stack(seed)), Ok(()), "seed {seed}");
    }
}

#[test]
fn random_operations_and_their_gradients_agree_with_the_interpreter() {
    check_all(suites::operations(), |trial| {
        let generated = (trial.model.clone(), trial.inputs.clone());
        Case::new(generated.clone()).compare()?;
        Ok(check_gradient(generated)?)
    });
}

#[test]
fn random_operations_cover_every_operation_and_dtype() {
    fn collect(body: &[Statement], ops: &mut BTreeSet<Op>) {
        for statement in body {
            match statement {
                Statement::Tensor { op, .. } => _ = ops.insert(op.clone()),
                Statement::Loop(looped) => collect(&looped.body, ops),
                _ => {}
            }
        }
    }
    let (mut ops, mut dtypes) = (BTreeSet::new(), BTreeSet::new());
    for Trial { model, .. } in suites::operations().map(|trial| trial.gradient()) {
        collect(&internal::program(&model).body, &mut ops);
        dtypes.extend(internal::program(&model).values.values().map(|value| value.ty.dtype));
    }
    assert_eq!(Vec::from_iter(dtypes), DType::VARIANTS);
    let functions = Unary::VARIANTS.iter().map(|&op| Op::Unary(op));
    for op in functions.chain(Binary::VARIANTS.iter().map(|&op| Op::Binary(op))) {
        assert!(ops.contains(&op), "no model has `{op}`");
    }
    // A new kind of operation does not compile here until it has a number.
    let kind = |op: &Op| match op {
        Op::Constant(..) => 0,
        Op::Unary(_) | Op::Binary(_) => 1,
        Op::Select => 2,
        Op::Cast(_) => 3,
        Op::Check(_) => 4,
        Op::Columns(_) => 5,
        Op::Rearrange(_) => 6,
        Op::MatMul => 7,
        Op::Slice { .. } => 8,
        Op::Concat => 9,
        Op::ArgSort => 10,
        Op::Gather => 11,
        Op::CustomGradient { .. } => 12,
        Op::RunningSum { is_reversed } => 13 + usize::from(*is_reversed),
        Op::Reduce(how) => 15 + *how as usize,
        Op::Scatter { how, .. } => 17 + *how as usize,
        Op::Matrix(..) => unreachable!("only a rewrite makes it, which has tests of its own"),
    };
    assert_eq!(BTreeSet::from_iter(ops.iter().map(kind)), BTreeSet::from_iter(0..19));
}

#[test]
fn the_replay_catches_a_short_ring_and_a_flat_hyperplane() {
    let case = Case::of_stack(&Stack::new(Kind::Lstm, 4, 3), 2, 5);
    let schedule = Arc::unwrap_or_clone(case.schedule);
    assert_eq!(order::check(&schedule, &case.sizes), Ok(()));

    let mut short = schedule.clone();
    short.rings.values_mut().flatten().for_each(|ring| ring.window -= 1);
    assert!(order::check(&short, &case.sizes).is_err());

    let mut flat = schedule;
    flat.rings = flat.rings.map(|_| None);
    let Stage::Wavefront(wavefront) = &mut flat.run[0] else { panic!("a stack is one wavefront") };
    *wavefront.members[0].normal.iter_mut().find(|slope| **slope == 1).unwrap() = 0;
    assert!(order::check(&flat, &case.sizes).is_err());
}
