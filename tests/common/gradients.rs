//! The gradients of any trial, and central differences to check them against.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Array, Gradient, internal};
use wavefold_ir::program::{Input, OutputId, Program, interpret};
use wavefold_ir::{Arena, Number, ensure};

use super::trial::Trial;

impl Trial {
    /// The vector-Jacobian product of all outputs, for all weights and inputs, with random gradients of the outputs.
    pub fn gradient(&self) -> Self {
        self.gradient_with(|all| all).unwrap()
    }

    /// The same, with further options.
    pub fn gradient_with(&self, adjust: impl FnOnce(Gradient) -> Gradient) -> wavefold::Result<Self> {
        let (program, mut inputs) = (internal::program(&self.model), self.inputs.clone());
        let (sizes, mut rng) = (internal::bind(&self.model, &inputs).unwrap(), SmallRng::seed_from_u64(7));
        for output in program.outputs.values() {
            // The seed of an integer or a boolean has its dtype, and no effect.
            let ty = program.ty(output.value);
            let noise = match ty.dtype.is_float() {
                true => Array::from_fn(ty.dimensions(&sizes), |_| rng.random_range(-1.0..1.0)),
                false => Array::zeros(ty.dimensions(&sizes)),
            };
            inputs.insert(format!("{}.grad", output.name), noise);
        }
        let [taken, returned] =
            [self.model.inputs(), self.model.outputs()].map(|ports| ports.into_iter().map(|port| port.name));
        let model = self.model.gradient(&adjust(Gradient::of_outputs(returned).inputs(taken)))?;
        Ok(Self { name: format!("gradient of {}", self.name), model, inputs, ..self.clone() })
    }

    /// Compares each of its gradients with a central difference in a random direction, all in f64. Returns how many were
    /// compared and not zero: an array is left out if moving it crosses a kink or makes an index invalid.
    pub fn check_slopes(&self) -> Result<usize, String> {
        const STEP: f64 = 1e-6;
        let Self { model, inputs, .. } = &self.gradient();
        let (plain, program) = (internal::program(&self.model), internal::program(model));
        let sizes = internal::bind(model, inputs).unwrap();
        let given = program.inputs.iter().map(|(id, input)| {
            match internal::weight(model, id).or(inputs.get(&input.name)) {
                Some(array) => array.data().iter().map(|&x| f64::from(x)).collect(),
                None => vec![0.0; program.ty(input.value).elements(&sizes)],
            }
        });
        let given: Arena<_, Vec<f64>> = given.collect();
        let run = |program: &Program, arrays: &Arena<_, Vec<f64>>| {
            let inputs = program.inputs.iter().map(|(id, input)| {
                arrays[id].iter().map(|&x| Number::of(x, program.ty(input.value).dtype).scalar).collect()
            });
            let results = interpret(program, &sizes, &inputs.collect(), None).ok()?;
            let outputs = program.outputs.iter().map(|(id, output)| {
                let dtype = program.ty(output.value).dtype;
                Vec::from_iter(results[id].iter().map(|&scalar| Number { scalar, dtype }.get()))
            });
            Some(Arena::<OutputId, _>::from_iter(outputs))
        };
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let loss = |arrays: &Arena<_, _>| {
            let seeds = given.values().skip(plain.inputs.len());
            run(plain, arrays)
                .map_or(f64::NAN, |outputs| outputs.values().zip(seeds).map(|(a, b)| dot(a, b)).sum())
        };
        let (results, centre, mut rng, mut compared) =
            (run(program, &given).unwrap(), loss(&given), SmallRng::seed_from_u64(8), 0);
        let weights = self.model.weights();
        let has_gradient = |input: &Input| {
            plain.ty(input.value).dtype.is_float() && (!input.is_weight || weights.get(&input.name).is_some())
        };
        for (id, input) in plain.inputs.iter().filter(|(_, input)| has_gradient(input)) {
            let direction = Vec::from_iter(given[id].iter().map(|_| rng.random_range(-1.0..1.0)));
            let [left, right] = [-STEP, STEP].map(|step| {
                let mut moved = given.clone();
                moved[id].iter_mut().zip(&direction).for_each(|(x, along)| *x += step * along);
                (loss(&moved) - centre) / step
            });
            let name = format!("{}.grad", input.name);
            let (own, _) = program.outputs.iter().find(|(_, output)| output.name == name).unwrap();
            let (got, want) = (dot(&results[own], &direction), (left + right) / 2.0);
            let scale = 1.0 + want.abs() + centre.abs() * 1e-2;
            if (left - right).abs() < 1e-3 * scale {
                ensure!(
                    (got - want).abs() < 1e-6 * scale + (left - right).abs(),
                    "`{name}` gives {got}, but the slope is {want}"
                );
                compared += usize::from(want != 0.0);
            }
        }
        Ok(compared)
    }
}
