//! The update's plan, and the rules for its numbers that few steps do not reach.

use wavefold_codegen::Target;

use super::*;
use crate::internal;
use crate::models::{Kind, Stack};

fn zeros_for(update: &Model) -> Arrays {
    let fixed = |dim: &Dim| if let Dim::Fixed(length) = *dim { length } else { unreachable!() };
    let zeros = |port: Port| (port.name, Array::zeros(Vec::from_iter(port.dims.iter().map(fixed))));
    update.inputs().into_iter().map(zeros).collect()
}

fn plan_for_twenty_layers(optimizer: &Optimizer) -> wavefold_codegen::Plan {
    let stack = Stack::new(Kind::Lstm, 64, 20).input_width(40);
    let flat = Flat::new(&stack.model(&stack.random_weights(1).unwrap()).unwrap(), None).unwrap();
    assert_eq!(flat.slots.len(), 80);
    let update = update::model(optimizer, flat.shape, true).unwrap();
    internal::plan(&update, &Options::new(), &Target::named("sm_90a").unwrap(), &zeros_for(&update)).unwrap()
}

#[test]
fn the_update_of_eighty_weights_takes_a_few_launches() {
    let plan = plan_for_twenty_layers(&Optimizer::adam(1e-3).clip_norm(1.0));
    let launches: usize = plan.commands(&Default::default()).iter().map(|command| command.launches()).sum();
    assert_eq!(launches, 5, "{plan}");
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_updates() {
    for optimizer in [Optimizer::adam(1e-3).clip_norm(1.0), Optimizer::sgd(0.1).momentum(0.9)] {
        let log = wavefold_runtime::cuda::compile(&plan_for_twenty_layers(&optimizer).cuda(), "sm_90a")
            .unwrap()
            .log;
        assert!(!log.contains("warning"), "{log}");
    }
}

#[test]
fn the_scale_grows_after_a_streak_counts_are_exact_and_an_error_flag_skips() {
    let update = update::model(&Optimizer::sgd(1.0), [1, 64], true).unwrap();
    let after = |changes: &[(&str, f32)], names: [&str; 2]| {
        let mut inputs = zeros_for(&update);
        for &(name, value) in
            [(LOSS_SCALE, 8.0), (LEARNING_RATE, 1.0), (GRADIENTS, 16.0)].iter().chain(changes)
        {
            inputs.insert(name, Array::from_fn(inputs[name].shape(), |_| value));
        }
        let outputs = update.interpret(&inputs).unwrap();
        names.map(|name| outputs[name].data()[0])
    };
    assert_eq!(after(&[(STREAK, 1998.0)], [LOSS_SCALE, STREAK]), [8.0, 1999.0]);
    assert_eq!(after(&[(STREAK, 1999.0)], [LOSS_SCALE, STREAK]), [16.0, 0.0]);
    assert_eq!(after(&[(STREAK, 1999.0), (ALL_GRADIENTS, f32::NAN)], [LOSS_SCALE, STREAK]), [4.0, 0.0]);
    assert_eq!(after(&[(LOSS, f32::NAN)], [SKIPPED, WEIGHTS]), [1.0, 0.0]);
    assert_eq!(after(&[(LOSS, f32::NAN), (ALL_GRADIENTS, f32::NAN)], [LOSS_SCALE, SKIPPED]), [8.0, 1.0]);
    assert_eq!(after(&[(SEED, 7.0)], [SEED, WEIGHTS]), [8.0, -2.0]);
    assert_eq!(after(&[(ERROR_FLAG, f32::from_bits(1))], [SKIPPED, WEIGHTS]), [1.0, 0.0]);

    let mut inputs = zeros_for(&update);
    inputs.insert(LOSS_SCALE, number(1.0));
    inputs.insert(UPDATES, count(1 << 60));
    assert_eq!(update.interpret(&inputs).unwrap()[UPDATES], count((1 << 60) + 1));
}
