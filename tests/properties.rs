//! What must hold for every model, tried on random ones. `PROPTEST_CASES` sets how many.

mod common;
mod levels;

use std::sync::Arc;

use common::random::{random_linear, random_nests, random_stack, random_tangle};
use common::trial::Trial;
use levels::{Case, order};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use wavefold::models::{Kind, Stack};
use wavefold::{Arrays, Model};
use wavefold_ir::schedule::Stage;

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
