//! A model taken down to its schedule, beside the inputs of one call.
#![allow(dead_code, reason = "each test program uses only part of it")]

pub mod order;

use std::sync::Arc;

use wavefold::models::Stack;
use wavefold::{Array, Arrays, Model, internal};
use wavefold_cpu::{Executor, Profile, Tuning, Vectors};
use wavefold_ir::nests::lower;
use wavefold_ir::program::InputId;
use wavefold_ir::schedule::{Schedule, schedule};
use wavefold_ir::{Arena, DType, Data, Sizes, ensure};

use crate::common::trial::Trial;

/// They give even the smallest model several tiles and blocks, and threads that take slices, blocks and parts of matmuls.
const FINE_PARTITIONS: [Tuning; 4] = [
    Tuning {
        threads: 1,
        thread_work: 1,
        handover_work: 1,
        tile_rows: 2,
        tile_elements: 1,
        thin_rows: 1,
        block_points: 1,
    },
    Tuning {
        threads: 2,
        thread_work: 1,
        handover_work: 1 << 30,
        tile_rows: 48,
        tile_elements: 8192,
        thin_rows: 48,
        block_points: 3,
    },
    Tuning {
        threads: 3,
        thread_work: 1,
        handover_work: 1 << 30,
        tile_rows: 2,
        tile_elements: 1,
        thin_rows: 3,
        block_points: 6,
    },
    Tuning {
        threads: 3,
        thread_work: 1,
        handover_work: 1,
        tile_rows: 48,
        tile_elements: 8192,
        thin_rows: 48,
        block_points: 999,
    },
];

/// The numbers of an array in this dtype, as the executor takes them.
pub fn held(array: &Array, dtype: DType) -> Data {
    let array = array.cast(dtype).cast(dtype.held_as());
    match dtype.held_as() {
        DType::I64 => Data::I64(array.to_vec().unwrap()),
        DType::F64 => Data::F64(array.to_vec().unwrap()),
        _ => Data::F32(array.into_data()),
    }
}

/// The array that the executor has filled.
fn array(shape: Vec<usize>, dtype: DType, words: &[f32]) -> Array {
    let held = match Data::from_words(dtype, words.into()) {
        Data::I64(numbers) => Array::from_slice(shape, &numbers),
        Data::F64(numbers) => Array::from_slice(shape, &numbers),
        Data::F32(numbers) => Array::new(shape, numbers),
    };
    held.unwrap().cast(dtype)
}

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
        let program = internal::program(&self.model);
        let weights = Arena::<InputId, _>::from_iter(program.inputs.iter().map(|(id, input)| {
            internal::weight(&self.model, id).map(|weight| held(weight, program.ty(input.value).dtype))
        }));
        Executor::compact(self.schedule.clone(), vectors, &|id| weights[id].as_ref().unwrap().words())
            .unwrap()
    }

    pub fn execute(&self) -> (Arrays, Profile) {
        self.execute_with(&self.executor(Vectors::best()), Tuning::new(1))
    }

    pub fn execute_with(&self, executor: &Executor, tuning: Tuning) -> (Arrays, Profile) {
        let program = internal::program(&self.model);
        let dimensions = |value| program.ty(value).dimensions(&self.sizes);
        let inputs = program.inputs.map(|input| {
            let given = self.inputs.get(&input.name).cloned();
            held(
                &given.unwrap_or_else(|| Array::zeros(dimensions(input.value))),
                program.ty(input.value).dtype,
            )
        });
        let mut call = executor.call(&self.sizes, tuning).unwrap();
        let mut results = call.outputs().unwrap();
        let profile = call.profile(&|id| inputs[id].words(), &mut results).unwrap();
        let outputs = program.outputs.values().zip(results.values());
        let outputs = outputs.map(|(output, words)| {
            (&*output.name, array(dimensions(output.value), program.ty(output.value).dtype, words))
        });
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
