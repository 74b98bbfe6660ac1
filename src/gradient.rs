//! Gradients of a model, as another model.

use wavefold_ir::program::{Cause, Derivative, InputId, Obstacle, differentiate};

use crate::error::quoted;
use crate::{Error, Model, Result};

/// What [`Model::gradient`] differentiates, and with respect to what.
///
/// The gradient of an array `x` is called `x.grad`, and has the shape of `x`.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Gradient {
    pub(crate) outputs: Vec<String>,
    /// Whether each call gives the gradients of those outputs.
    pub(crate) is_seeded: bool,
    pub(crate) inputs: Vec<String>,
    /// None for all.
    pub(crate) weights: Option<Vec<String>>,
    pub(crate) checkpoint: Option<String>,
}

impl Gradient {
    /// The gradient of an output that holds one number.
    pub fn of_loss(output: &str) -> Self {
        Self { is_seeded: false, ..Self::of_outputs([output]) }
    }

    /// A vector-Jacobian product, for a loss that is computed elsewhere. Each call gives that loss's gradient for each of
    /// these outputs, as a further input.
    pub fn of_outputs(outputs: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { outputs: names(outputs), is_seeded: true, inputs: Vec::new(), weights: None, checkpoint: None }
    }

    /// Sets the inputs whose gradients are returned, which are otherwise none.
    pub fn inputs(self, inputs: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { inputs: names(inputs), ..self }
    }

    /// Sets the weights whose gradients are returned, which are otherwise all.
    pub fn weights(self, weights: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { weights: Some(names(weights)), ..self }
    }

    /// Saves memory on long sequences, at the price of running the forward pass twice. Along this run-time size, only the
    /// states at every `√size`th step are kept, and the steps between them are computed again when their turn comes.
    ///
    /// Each step may need only its own elements and the step before it. [`Model::gradient`] refuses a model that
    /// reverses, shifts or looks up in a list that it has computed along that size.
    pub fn checkpoint_over(self, size: &str) -> Self {
        Self { checkpoint: Some(size.into()), ..self }
    }

    fn refusal(&self, Obstacle { cause, location }: Obstacle) -> Error {
        let cause = match cause {
            Cause::NoScan => "no scan or fold runs over it",
            Cause::Rearranged => "a list is reversed, shifted or cut along it",
            Cause::Whole => "a list that is computed along it is needed whole, by a look-up or within a step",
            Cause::Final => "a loop over it needs what is known only after its last step",
            Cause::Dilated => "a scan over it is dilated",
        };
        let line = location.map(|line| format!("\n  at {line}")).unwrap_or_default();
        let size = self.checkpoint.as_deref().unwrap_or_default();
        Error::argument(format!("cannot checkpoint over `{size}`: {cause}{line}"))
    }

    fn derivative(&self, model: &Model) -> Result<Derivative> {
        let program = model.program();
        let outputs = Vec::from_iter(program.outputs.iter().map(|(id, output)| (id, &*output.name)));
        let inputs_of_kind = |are_weights: bool| -> Vec<(InputId, &str)> {
            let alike = program.inputs.iter().filter(|&(id, input)| {
                if are_weights { model.parameter(id).is_some() } else { !input.is_weight }
            });
            alike.map(|(id, input)| (id, &*input.name)).collect()
        };
        let (weights, inputs) = (inputs_of_kind(true), inputs_of_kind(false));
        let seeds = choose("output", &outputs, &self.outputs)?;
        let mut wanted =
            self.weights.as_ref().map_or(Ok(weights.clone()), |names| choose("weight", &weights, names))?;
        wanted.extend(choose("input", &inputs, &self.inputs)?);
        let refuse = |problem: String| Err(Error::argument(problem));
        match (&seeds[..], &wanted[..]) {
            ([], _) => return refuse("a gradient needs at least one output to differentiate".into()),
            (_, []) => {
                return refuse(
                    "no gradient is asked for: name a weight, or an input with `Gradient::inputs`".into(),
                );
            }
            (&[(loss, name)], _) if !self.is_seeded => {
                let ty = program.ty(program.outputs[loss].value);
                if crate::model::extents(ty).any(|extent| extent != wavefold_ir::Extent::Fixed(1)) {
                    let shown = ty.show(&program.sizes);
                    return refuse(format!(
                        "a loss must be one number, but `{name}` is {shown}; sum it, or use `Gradient::of_outputs`"
                    ));
                }
            }
            _ => {}
        }
        let named = |name: &str, is_taken: &dyn Fn(&str) -> bool| match format!("{name}.grad") {
            own if is_taken(&own) => {
                Err(Error::argument(format!("the model already has an array named `{own}`")))
            }
            own => Ok(own),
        };
        let is_input = |name: &str| program.inputs.values().any(|input| input.name == name);
        let is_output = |name: &str| outputs.iter().any(|&(_, other)| other == name);
        let seeds = seeds
            .into_iter()
            .map(|(id, name)| Ok((id, self.is_seeded.then(|| named(name, &is_input)).transpose()?)));
        let wanted = wanted.into_iter().map(|(id, name)| Ok((id, named(name, &is_output)?)));
        let sizes = program.sizes.iter().filter(|&(size, _)| !program.formulas.derives(size));
        let sizes = Vec::from_iter(sizes.map(|(size, name)| (size, &**name)));
        let checkpoint =
            choose("run-time size", &sizes, self.checkpoint.as_slice())?.pop().map(|(size, _)| size);
        Ok(Derivative {
            seeds: seeds.collect::<Result<_>>()?,
            wanted: wanted.collect::<Result<_>>()?,
            checkpoint,
        })
    }
}

fn names(names: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    names.into_iter().map(Into::into).collect()
}

/// Those of a model's arrays or sizes that have these names, once each and in the model's order.
fn choose<'a, I: Copy>(kind: &str, known: &[(I, &'a str)], names: &[String]) -> Result<Vec<(I, &'a str)>> {
    if let Some(name) = names.iter().find(|name| known.iter().all(|(_, other)| other != name)) {
        let has = if known.is_empty() { "none".into() } else { quoted(known.iter().map(|(_, name)| name)) };
        return Err(Error::argument(format!("unknown {kind} `{name}`; the model has {has}")));
    }
    Ok(known.iter().copied().filter(|(_, name)| names.iter().any(|other| other == name)).collect())
}

impl Model {
    /// The model that returns this one's outputs, and then the gradients of its weights and of the inputs asked for.
    /// It has the same weights, and runs like any other.
    ///
    /// ```
    /// use wavefold::{Array, Arrays, Gradient, List, Model, Tensor, dims};
    ///
    /// let model = Model::trace(|io| {
    ///     let (xs, w): (List<Tensor>, Tensor) = (io.input("xs", dims!["length", 1]), io.weight("w", &Array::from_fn([1], |_| 2.0)));
    ///     io.output("loss", xs.fold(Tensor::zeros([1]), |h, x| h * w + x));
    /// })?;
    /// let gradient = model.gradient(&Gradient::of_loss("loss").inputs(["xs"]))?;
    /// let outputs = gradient.interpret(&Arrays::from([("xs", Array::new([3, 1], [1.0, 1.0, 1.0])?)]))?;
    /// assert_eq!(outputs["loss"].data(), [7.0]);
    /// assert_eq!(outputs["w.grad"].data(), [5.0]);
    /// assert_eq!(outputs["xs.grad"].data(), [4.0, 2.0, 1.0]);
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    pub fn gradient(&self, gradient: &Gradient) -> Result<Self> {
        if self.program().is_gradient {
            return Err(Error::argument(
                "the model is a gradient already, and second derivatives are not supported".into(),
            ));
        }
        self.refuse_probes("be differentiated")?;
        let derivative = gradient.derivative(self)?;
        let program =
            differentiate(self.program(), &derivative).map_err(|obstacle| gradient.refusal(obstacle))?;
        Ok(self.with_gradient(program, derivative))
    }
}
