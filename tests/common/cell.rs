//! A cell as a function and its shapes, and the loops that can be put around one.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use wavefold::{Array, Arrays, BoolTensor, IntTensor, List, Model, Strategy, Tensor, dims};

use super::trial::Trial;

/// From states, inputs and weights, the next states and a result.
type Step = fn(&[Tensor], &[Tensor], &[Tensor]) -> (Vec<Tensor>, Tensor);

/// The shapes of a cell's tensors, and its step.
pub struct Cell<F = Step> {
    pub name: &'static str,
    pub states: Vec<Vec<usize>>,
    pub inputs: Vec<Vec<usize>>,
    pub weights: Vec<Vec<usize>>,
    pub step: F,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Plain,
    Reversed,
    /// Each row has a length of its own.
    Ragged,
    /// Some steps start from zeros.
    Resets,
    /// The first states are inputs, as when each call takes one step.
    Continued,
}

impl Form {
    pub const ALL: [Self; 5] = [Self::Plain, Self::Reversed, Self::Ragged, Self::Resets, Self::Continued];
}

impl<F: Fn(&[Tensor], &[Tensor], &[Tensor]) -> (Vec<Tensor>, Tensor)> Cell<F> {
    pub fn trial(&self, batch: usize, length: usize) -> Trial {
        self.trial_as(Form::Plain, batch, length)
    }

    pub fn trial_as(&self, form: Form, batch: usize, length: usize) -> Trial {
        let rng = &mut SmallRng::seed_from_u64(1);
        let mut noise = |shape: &[usize]| Array::from_fn(shape, |_| rng.random_range(-0.5..0.5));
        let weights = Vec::from_iter(self.weights.iter().map(|shape| noise(shape)));
        let mut inputs = Arrays::new();
        for (index, shape) in self.inputs.iter().enumerate() {
            inputs.insert(format!("input {index}"), noise(&[&[batch, length], &shape[..]].concat()));
        }
        match form {
            Form::Plain | Form::Reversed => {}
            Form::Ragged => {
                _ = inputs.insert("lengths", Array::from_fn([batch], |at| (length / (at + 1)) as f32))
            }
            Form::Resets => {
                _ = inputs.insert("resets", Array::from_fn([batch, length], |at| f32::from(at % 7 == 3)))
            }
            Form::Continued => {
                for (index, shape) in self.states.iter().enumerate() {
                    inputs.insert(format!("state {index}"), noise(&[&[batch], &shape[..]].concat()));
                }
            }
        }
        let name = if form == Form::Plain { self.name.into() } else { format!("{} {form:?}", self.name) };
        Trial::new(name, (self.model(form, &weights), inputs)).strategy(Strategy::Auto)
    }

    fn model(&self, form: Form, weights: &[Array]) -> Model {
        let model = Model::trace(|io| {
            let inputs = self.inputs.iter().enumerate().map(|(index, shape)| {
                let dims = dims!["batch", "length"].into_iter().chain(shape.iter().map(|&it| it.into()));
                io.input::<List<List<Tensor>>>(&format!("input {index}"), Vec::from_iter(dims))
            });
            let rows = List::zip_all(Vec::from_iter(inputs));
            let weights = weights.iter().enumerate().map(|(index, it)| io.weight(&format!("w{index}"), it));
            let weights: Vec<Tensor> = weights.collect();
            let zeros = || Vec::from_iter(self.states.iter().map(|shape| Tensor::zeros(shape.clone())));
            let step = |states: Vec<Tensor>, xs: Vec<Tensor>| (self.step)(&states, &xs, &weights);
            let results = match form {
                Form::Plain => rows.map(|row| List::zip_all(row).scan(zeros(), step)),
                Form::Reversed => rows.map(|row| List::zip_all(row).scan_right(zeros(), step)),
                Form::Ragged => {
                    let lengths: List<IntTensor> = io.input("lengths", dims!["batch"]);
                    rows.zip(lengths).map(|(row, length)| {
                        let (last, ys) = List::zip_all(row).take(length).scan(zeros(), step);
                        (last, ys.padded())
                    })
                }
                Form::Resets => {
                    let resets: List<List<BoolTensor>> = io.input("resets", dims!["batch", "length"]);
                    rows.zip(resets).map(|(row, resets)| {
                        List::zip_all(row).zip(resets).scan(zeros(), |states, (xs, is_reset)| {
                            let kept =
                                states.into_iter().zip(zeros()).map(|(it, zero)| is_reset.select(zero, it));
                            step(kept.collect(), xs)
                        })
                    })
                }
                Form::Continued => {
                    let starts = self.states.iter().enumerate().map(|(index, shape)| {
                        let dims = dims!["batch"].into_iter().chain(shape.iter().map(|&it| it.into()));
                        io.input::<List<Tensor>>(&format!("state {index}"), Vec::from_iter(dims))
                    });
                    let starts = List::zip_all(Vec::from_iter(starts));
                    rows.zip(starts).map(|(row, start)| List::zip_all(row).scan(start, step))
                }
            };
            let (last, output) = results.unzip();
            io.output("last", last.unzip_all()[0]);
            io.output("output", output);
        });
        model.unwrap()
    }
}
