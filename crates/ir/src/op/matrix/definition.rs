//! What a matrix step and its gradients are, in f64, for one head and one sub-step at a time.

use std::collections::BTreeMap;
use std::iter::zip;
use std::ops::Range;

use super::MatrixOperand::{self, Decay, FeedbackKey, Key, Probe, Query, State, Strength, Value};
use super::{Feedback, MatrixResult, MatrixStep};
use crate::{Argument, Scalar};

type Vector = Vec<f64>;
/// A row for each key.
type Matrix = Vec<Vector>;
/// Some operands of one head in one sub-step, or their gradients.
type Vectors = BTreeMap<MatrixOperand, Vector>;

pub(in crate::op) fn apply(step: &MatrixStep, result: MatrixResult, args: &[Argument]) -> Vec<Scalar> {
    let operand = match result {
        MatrixResult::Before => return args[0].data.into(),
        MatrixResult::Reading => Value,
        MatrixResult::After => State,
        MatrixResult::Gradient(operand) => operand,
    };
    let mut numbers = vec![0.0; step.elements(operand)];
    for head in 0..step.heads {
        let head = Head { step, head };
        let (mut state, mut sub_steps) = (head.matrix(&args[0]), Vec::new());
        for at in 0..step.sub_steps {
            let operands = zip(step.operands(), args).skip(1).map(|(it, arg)| (it, head.vector(it, at, arg)));
            let sub_step = SubStep::new(step, operands.collect(), state);
            if result == MatrixResult::Reading {
                numbers[head.range(Value, at)].copy_from_slice(&sub_step.reading());
            }
            state = sub_step.after.clone();
            sub_steps.push(sub_step);
        }
        if let (MatrixResult::Gradient(_), [.., of_state, of_reading]) = (result, args) {
            state = head.matrix(of_state);
            for (at, sub_step) in sub_steps.iter().enumerate().rev() {
                let gradients = sub_step.adjoint(&mut state, &head.vector(Value, at, of_reading));
                if operand != State {
                    numbers[head.range(operand, at)].copy_from_slice(&gradients[&operand]);
                }
            }
        }
        for (key, row) in state.iter().enumerate().filter(|_| operand == State) {
            row.iter().enumerate().for_each(|(column, &x)| numbers[head.position(key, column)] = x);
        }
    }
    numbers.into_iter().map(Scalar::from).collect()
}

/// Where one head's numbers lie.
struct Head<'a> {
    step: &'a MatrixStep,
    head: usize,
}

impl Head<'_> {
    fn range(&self, operand: MatrixOperand, sub_step: usize) -> Range<usize> {
        let (row, width) = (sub_step * self.step.heads + self.head, self.step.width(operand));
        row * width..(row + 1) * width
    }

    fn position(&self, key: usize, column: usize) -> usize {
        let MatrixStep { keys, values, is_transposed, .. } = *self.step;
        self.head * keys * values + if is_transposed { column * keys + key } else { key * values + column }
    }

    fn vector(&self, operand: MatrixOperand, sub_step: usize, arg: &Argument) -> Vector {
        arg.data[self.range(operand, sub_step)].iter().map(|x| x.float()).collect()
    }

    fn matrix(&self, arg: &Argument) -> Matrix {
        let row = |key| (0..self.step.values).map(|at| arg.data[self.position(key, at)].float()).collect();
        (0..self.step.keys).map(row).collect()
    }
}

struct SubStep<'a> {
    step: &'a MatrixStep,
    operands: Vectors,
    /// The decay of each key.
    factors: Vector,
    before: Matrix,
    after: Matrix,
    /// The value, or the delta rule's error.
    written: Vector,
    strength: f64,
}

impl<'a> SubStep<'a> {
    fn new(step: &'a MatrixStep, operands: Vectors, before: Matrix) -> Self {
        let decays = operands.get(&Decay).map_or(&[1.0][..], |decays| decays).iter().cycle().take(step.keys);
        let factors = Vector::from_iter(decays.map(|&it| if step.is_logarithm { it.exp() } else { it }));
        let mut after = with_rows_scaled(&unless_reset(step, &before, &factors), &factors);
        let (key, value) = (&operands[&Key], &operands[&Value]);
        let is_delta = step.feedback == Feedback::Delta;
        let written = if is_delta { difference(value, &read(&after, key)) } else { value.clone() };
        let strength = operands.get(&Strength).map_or(1.0, |strength| strength[0]);
        add_outer(&mut after, key, &scaled(&written, strength));
        if step.feedback == Feedback::LowRank {
            let probe = &operands[&Probe];
            add_outer(&mut after, &operands[&FeedbackKey], &read(&unless_reset(step, &before, probe), probe));
        }
        Self { step, operands, factors, before, after, written, strength }
    }

    fn queried(&self) -> &Matrix {
        if self.step.reads_first { &self.before } else { &self.after }
    }

    fn reading(&self) -> Vector {
        let query = &self.operands[&Query];
        read(&unless_reset(self.step, self.queried(), query), query)
    }

    /// The gradients of the operands. That of the state after the step becomes that of the one before.
    fn adjoint(&self, of_state: &mut Matrix, of_reading: &[f64]) -> Vectors {
        let Self { step, operands, factors, before, written, strength, .. } = self;
        let (query, key) = (&operands[&Query], &operands[&Key]);
        if !step.reads_first {
            add_outer(of_state, query, of_reading);
        }
        let mut gradients = Vectors::from([(Query, row_dots(self.queried(), of_reading))]);
        let of_write = read(of_state, key);
        let of_value = scaled(&of_write, *strength);
        let mut of_key = row_dots(of_state, &scaled(written, *strength));
        if step.feedback == Feedback::Delta {
            of_key = difference(&of_key, &row_dots(&with_rows_scaled(before, factors), &of_value));
            add_outer(of_state, key, &scaled(&of_value, -1.0));
        }
        gradients.extend([(Key, of_key), (Value, of_value), (Strength, vec![dot(&of_write, written)])]);
        let of_factors = zip(&*of_state, before).map(|(a, b)| dot(a, b));
        let of_decays =
            zip(of_factors, factors).map(|(d, factor)| if step.is_logarithm { d * factor } else { d });
        let of_decays = if step.width(Decay) == 1 { vec![of_decays.sum()] } else { of_decays.collect() };
        gradients.insert(Decay, of_decays);

        let mut of_before = with_rows_scaled(of_state, factors);
        if step.feedback == Feedback::LowRank {
            let of_feedback = read(of_state, &operands[&FeedbackKey]);
            gradients.insert(FeedbackKey, row_dots(of_state, &read(before, &operands[&Probe])));
            gradients.insert(Probe, row_dots(before, &of_feedback));
            add_outer(&mut of_before, &operands[&Probe], &of_feedback);
        }
        if step.reads_first {
            add_outer(&mut of_before, query, of_reading);
        }
        *of_state = of_before;
        gradients
    }
}

/// With zeros for the rows that a reset keeps from these weights.
fn unless_reset(step: &MatrixStep, matrix: &Matrix, weights: &[f64]) -> Matrix {
    let is_reset = |weight: f64| step.has_resets && weight == 0.0;
    let row =
        |(row, &weight): (&Vector, &f64)| if is_reset(weight) { vec![0.0; row.len()] } else { row.clone() };
    zip(matrix, weights).map(row).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    zip(a, b).map(|(a, b)| a * b).sum()
}

fn scaled(vector: &[f64], factor: f64) -> Vector {
    vector.iter().map(|x| x * factor).collect()
}

fn difference(a: &[f64], b: &[f64]) -> Vector {
    zip(a, b).map(|(a, b)| a - b).collect()
}

fn with_rows_scaled(matrix: &Matrix, factors: &[f64]) -> Matrix {
    zip(matrix, factors).map(|(row, &factor)| scaled(row, factor)).collect()
}

fn row_dots(matrix: &Matrix, vector: &[f64]) -> Vector {
    matrix.iter().map(|row| dot(row, vector)).collect()
}

/// The sum of the rows, each times its weight.
fn read(matrix: &Matrix, weights: &[f64]) -> Vector {
    let column = |at: usize| zip(matrix, weights).map(|(row, weight)| row[at] * weight).sum();
    (0..matrix[0].len()).map(column).collect()
}

fn add_outer(matrix: &mut Matrix, weights: &[f64], vector: &[f64]) {
    for (row, weight) in zip(matrix, weights) {
        zip(row, vector).for_each(|(sum, x)| *sum += weight * x);
    }
}
