//! The rules by which gradients change weights.

use crate::{Error, Result, Tensor};

/// How a [`Trainer`](crate::Trainer) changes the weights. The formulas and defaults are PyTorch's.
///
/// ```
/// use wavefold::Optimizer;
///
/// let sgd = Optimizer::sgd(0.1).momentum(0.9);
/// let adamw = Optimizer::adamw(1e-3).clip_norm(1.0);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    rule: Rule,
    pub(super) learning_rate: f32,
    momentum: Option<f32>,
    betas: Option<[f32; 2]>,
    epsilon: Option<f32>,
    weight_decay: f32,
    clip_norm: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Sgd,
    Adam,
    AdamW,
}

impl Optimizer {
    /// Gradient descent, as `torch.optim.SGD`. Settings are checked by [`Trainer::new`](crate::Trainer::new).
    pub fn sgd(learning_rate: f32) -> Self {
        Self {
            rule: Rule::Sgd,
            learning_rate,
            momentum: None,
            betas: None,
            epsilon: None,
            weight_decay: 0.0,
            clip_norm: None,
        }
    }

    /// `torch.optim.Adam`.
    pub fn adam(learning_rate: f32) -> Self {
        Self { rule: Rule::Adam, ..Self::sgd(learning_rate) }
    }

    /// `torch.optim.AdamW`, whose weight decay is 0.01 unless it is set.
    pub fn adamw(learning_rate: f32) -> Self {
        Self { rule: Rule::AdamW, weight_decay: 0.01, ..Self::sgd(learning_rate) }
    }

    /// Sets the momentum of SGD, which is otherwise 0.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum: Some(momentum), ..self }
    }

    /// Sets how slowly Adam forgets the gradient and its square, which are otherwise 0.9 and 0.999.
    pub fn betas(self, first: f32, second: f32) -> Self {
        Self { betas: Some([first, second]), ..self }
    }

    /// Sets what Adam adds to its divisor, which is otherwise 1e-8.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// Sets the weight decay. AdamW applies it to the weights; SGD and Adam add it to the gradient, and otherwise have none.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    /// Scales the gradients down wherever their joint L2 norm is above `largest`, as `clip_grad_norm_` does.
    pub fn clip_norm(self, largest: f32) -> Self {
        Self { clip_norm: Some(largest), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_learning_rate(self.learning_rate)?;
        let misplaced = match self.rule {
            Rule::Sgd if self.betas.is_some() || self.epsilon.is_some() => {
                "only Adam has betas and an epsilon"
            }
            Rule::Adam | Rule::AdamW if self.momentum.is_some() => "only SGD has a momentum; Adam has betas",
            _ => "",
        };
        if !misplaced.is_empty() {
            return Err(Error::argument(misplaced.into()));
        }
        let fractions = self.betas.into_iter().flatten().map(|beta| ("a beta", beta));
        for (what, value) in fractions.chain(self.momentum.map(|momentum| ("the momentum", momentum))) {
            require(what, value, (0.0..1.0).contains(&value), "at least 0 and below 1")?;
        }
        for (what, value) in [("epsilon", self.epsilon), ("the norm to clip at", self.clip_norm)] {
            value.map_or(Ok(()), |value| {
                require(what, value, value.is_normal() && value > 0.0, "finite and above 0")
            })?;
        }
        check_amount("the weight decay", self.weight_decay)
    }

    /// What it remembers of each weight, under PyTorch's names.
    pub(super) fn moments(&self) -> &'static [&'static str] {
        match self.rule {
            Rule::Sgd if self.momentum.is_some_and(|momentum| momentum > 0.0) => &["momentum_buffer"],
            Rule::Sgd => &[],
            Rule::Adam | Rule::AdamW => &["exp_avg", "exp_avg_sq"],
        }
    }

    /// What gradients of this norm are multiplied by.
    pub(super) fn clipping(&self, norm: Tensor) -> Tensor {
        self.clip_norm.map_or(1.0.into(), |largest| (largest / (norm + 1e-6)).min(1.0))
    }

    /// The rule of the `count`th update: from the weights, their moments and their gradient to the first two again.
    pub(super) fn update(
        &self,
        count: Tensor,
        rate: Tensor,
    ) -> impl FnOnce(Vec<Tensor>, Tensor) -> Vec<Tensor> {
        let Self { rule, momentum, weight_decay, .. } = *self;
        let ([first, second], epsilon) = (self.betas.unwrap_or([0.9, 0.999]), self.epsilon.unwrap_or(1e-8));
        // `1 - beta^count`, without cancelling.
        let correction = |beta: f32| -(count * beta.ln().max(-100.0)).expm1();
        let (step, gain, kept) = (
            rate / correction(first),
            correction(second).rsqrt(),
            1.0 - rate * if rule == Rule::AdamW { weight_decay } else { 0.0 },
        );
        let decayed = move |gradient, weight: Tensor| {
            if weight_decay > 0.0 && rule != Rule::AdamW {
                gradient + weight * weight_decay
            } else {
                gradient
            }
        };
        move |old, gradient| match old[..] {
            [weight, mean, square] => {
                let gradient = decayed(gradient, weight);
                let mean = mean + (gradient - mean) * (1.0 - first);
                let square = square * second + gradient * gradient * (1.0 - second);
                vec![weight * kept - step * (mean / (square.sqrt() * gain + epsilon)), mean, square]
            }
            [weight, velocity] => {
                let velocity = velocity * momentum.unwrap_or(0.0) + decayed(gradient, weight);
                vec![weight - rate * velocity, velocity]
            }
            _ => vec![old[0] - rate * decayed(gradient, old[0])],
        }
    }
}

pub(super) fn check_learning_rate(rate: f32) -> Result<()> {
    check_amount("the learning rate", rate)
}

fn check_amount(what: &str, value: f32) -> Result<()> {
    require(what, value, value.is_finite() && value >= 0.0, "finite and at least 0")
}

fn require(what: &str, value: f32, holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::argument(format!("{what} must be {rule}, but is {value}"))) }
}
