//! A model taken down to its schedule, beside the inputs of one call.
#![allow(dead_code, reason = "each test program uses only part of it")]

pub mod order;

use std::sync::Arc;

use wavefold::models::Stack;
use wavefold::{Array, Arrays, Model, internal};
use wavefold_cpu::{Executor, Profile, Tuning, Vectors};
use wavefold_ir::nests::lower;
use wavefold_ir::schedule::{Schedule, schedule};
use wavefold_ir::{Sizes, ensure};

use crate::common::trial::Trial;

/// They give even the smallest model several tiles and blocks, and threads that take slices, blocks and parts of matmuls.
const FINE_PARTITIONS: [Tuning; 4] = [
    Tuning { threads: 1, thread_work: 1, handover_work: 1, tile_rows: 2, thin_rows: 1, block_points: 1 },
    Tuning {
        threads: 2,
        thread_work: 1,
        handover_work: 1 << 30,
        tile_rows: 48,
        thin_rows: 48,
        block_points: 3,
    },
    Tuning {
        threads: 3,
        thread_work: 1,
        handover_work: 1 << 30,
        tile_rows: 2,
        thin_rows: 3,
        block_points: 6,
    },
    Tuning { threads: 3, thread_work: 1, handover_work: 1, tile_rows: 48, thin_rows: 48, block_points: 999 },
];

pub struct Case {
    model: Model,
    inputs: Arrays,
    pub schedule: Arc<Schedule>,
    pub sizes: Sizes,
}

impl Case {
    pub fn new((model, inputs): (Model, Arrays)) -> Self {
        let sizes = internal::bind(&model, &inputs).unwrap();
        let schedule = Arc::new(schedule(lower(&internal::program(&model).with_empty(&sizes))));
        Self { model, inputs, schedule, sizes }
    }

    pub fn of_gradient(trial: &Trial) -> Self {
        let Trial { model, inputs, .. } = trial.gradient();
        Self::new((model, inputs))
    }

    pub fn of_stack(stack: &Stack, batch: usize, length: usize) -> Self {
        let Trial { model, inputs, .. } = Trial::of_stack(stack, batch, length);
        Self::new((model, inputs))
    }

    pub fn executor(&self, vectors: Vectors) -> Executor {
        let weights = |id| internal::weight(&self.model, id).unwrap().data();
        Executor::new(self.schedule.clone(), vectors, &weights).unwrap()
    }

    pub fn execute(&self) -> (Arrays, Profile) {
        self.execute_with(&self.executor(Vectors::best()), Tuning::new(1))
    }

    pub fn execute_with(&self, executor: &Executor, tuning: Tuning) -> (Arrays, Profile) {
        let program = internal::program(&self.model);
        let dimensions = |value| program.ty(value).dimensions(&self.sizes);
        let inputs = program.inputs.map(|input| {
            self.inputs.get(&input.name).cloned().unwrap_or_else(|| Array::zeros(dimensions(input.value)))
        });
        let mut call = executor.call(&self.sizes, tuning).unwrap();
        let mut results = call.outputs().unwrap();
        let profile = call.profile(&|id| inputs[id].data(), &mut results).unwrap();
        let outputs = program.outputs.values().zip(results.values());
        let outputs = outputs
            .map(|(output, data)| (&*output.name, Array::new(dimensions(output.value), &data[..]).unwrap()));
        (outputs.collect(), profile)
    }

    /// Fails unless the executor keeps the promise of `f32`, or is as close as the model's rounding allows, with each
    /// set of vector instructions. Cutting the work up in other ways must not change a bit.
    pub fn compare(&self) -> Result<(), String> {
        let trial = Trial::new("case", (self.model.clone(), self.inputs.clone()));
        let mut checked = None;
        for vectors in Vectors::all() {
            let executor = self.executor(vectors);
            let outputs = self.execute_with(&executor, Tuning::new(1)).0;
            for tuning in FINE_PARTITIONS {
                let is_same = self.execute_with(&executor, tuning).0 == outputs;
                ensure!(is_same, "{tuning:?} changes the results of {vectors:?}");
            }
            // The interpreter is slow, and some levels agree in every bit.
            if checked.as_ref() != Some(&outputs) {
                trial.compare(&outputs).map_err(|problem| format!("{vectors:?} is {problem}"))?;
            }
            checked = Some(outputs);
        }
        Ok(())
    }
}
