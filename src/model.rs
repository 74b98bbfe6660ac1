//! A traced model: its program, its weights, and the check of what it is given.

mod chunks;
mod doubts;
mod dtypes;
mod io;
mod padding;
mod probes;
mod variants;
mod weights;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

use wavefold_dsl::Recording;
use wavefold_ir::program::{InputId, OutputId, Program, Requirement, interpret};
use wavefold_ir::schedule::{Order, Schedule, schedule_in};
use wavefold_ir::{Arena, Extent, SizeId, Sizes, Type, join, nests};

use self::chunks::Primal;
pub(crate) use self::doubts::{Doubts, Example};
pub use self::io::Io;
use self::io::Stacks;
pub(crate) use self::probes::Probe;
pub(crate) use self::variants::{Shapes, Variants};
pub(crate) use self::weights::{GRADIENT_SUFFIX, Keys, check_shape, check_untransposed};
use crate::array::{Metadata, element_count};
use crate::error::quoted;
use crate::{Array, Arrays, DType, Error, Precision, Result, pipeline};

/// The most numbers in one list of one call, which keeps every offset far from overflow.
const MAX_LIST_ELEMENTS: u64 = 1 << 40;
/// The same for the interpreter, which holds each list whole, in f64.
const MAX_INTERPRETED_ELEMENTS: u64 = 1 << 30;

/// Where the numbers of a program's input come from.
pub(crate) type Source = wavefold_dsl::Source<Array>;

/// An array that one call returns.
pub(crate) struct OutputSpec<'m> {
    pub name: &'m str,
    pub shape: Vec<usize>,
    pub dtype: DType,
}

impl OutputSpec<'_> {
    /// Its size in an executor's memory.
    pub fn words(&self) -> usize {
        element_count(&self.shape).saturating_mul(self.dtype.words())
    }

    pub fn array(&self, words: Vec<f32>) -> Result<Array> {
        Array::from_words(self.shape.clone(), self.dtype, words)
    }
}

/// A program with its weights. Cheap to clone and to share between threads.
#[derive(Clone)]
pub struct Model {
    name: Arc<str>,
    program: Arc<Program>,
    sources: Arc<Arena<InputId, Source>>,
    /// The inputs in which what is no integer becomes an index that is out of range.
    padded_indices: Arc<BTreeSet<InputId>>,
    keys: Arc<Vec<Keys>>,
    /// What its state dict records of its stacks.
    metadata: Arc<Metadata>,
    doubts: Doubts,
    variants: Option<Variants>,
    probes: Arc<[Probe]>,
    /// Made when first needed, and shared by clones.
    schedule: Arc<OnceLock<Arc<Schedule>>>,
    /// Likewise the distinct shapes of its values, which each call checks.
    shapes: Arc<OnceLock<Vec<Vec<Extent>>>>,
    /// The same with its alternatives.
    chunked_schedule: Arc<OnceLock<Arc<Schedule>>>,
    /// What it is the gradient of.
    primal: Option<Arc<Primal>>,
}

impl Model {
    /// Runs `define` once and records what it computes. Returns the first mistake in it, if there is one.
    ///
    /// ```
    /// use wavefold::{Array, Arrays, List, Model, Tensor, dims};
    ///
    /// let model = Model::trace(|io| {
    ///     let xs: List<Tensor> = io.input("xs", dims!["length", 1]);
    ///     io.output("total", xs.fold(Tensor::zeros([1]), |total, x| total + x));
    /// })?;
    /// let inputs = Arrays::from([("xs", Array::new([3, 1], [1.0, 2.0, 3.0])?)]);
    /// assert_eq!(model.interpret(&inputs)?["total"].data(), [6.0]);
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    #[track_caller]
    pub fn trace(define: impl FnOnce(&Io)) -> Result<Self> {
        let mut stacks = Stacks::default();
        let recording = wavefold_dsl::trace(|trace| {
            let io = Io::new(trace);
            define(&io);
            stacks = std::mem::take(&mut io.stacks());
        })?;
        Ok(Self {
            keys: Arc::new(stacks.keys),
            metadata: Arc::new(stacks.metadata),
            ..Self::recorded(recording)
        })
    }

    pub(crate) fn recorded(Recording { program, sources }: Recording) -> Self {
        Self {
            name: "model".into(),
            padded_indices: Arc::new(padding::padded_indices(&program)),
            program: Arc::new(program),
            sources: Arc::new(sources.map(|source| source.map(Array::from_numbers))),
            keys: Arc::default(),
            metadata: Arc::default(),
            doubts: Doubts::default(),
            variants: None,
            probes: Arc::default(),
            schedule: Arc::default(),
            shapes: Arc::default(),
            chunked_schedule: Arc::default(),
            primal: None,
        }
    }

    /// A model like this one with another program, whose first inputs are this one's. Any others are required.
    pub(crate) fn with_program(&self, program: Program) -> Self {
        let sources =
            program.inputs.ids().map(|id| self.sources.get(id).cloned().unwrap_or(Source::Required));
        Self {
            sources: Arc::new(sources.collect()),
            program: Arc::new(program),
            schedule: Arc::default(),
            shapes: Arc::default(),
            chunked_schedule: Arc::default(),
            variants: None,
            ..self.clone()
        }
    }

    /// The same model under another name, which its kernels take. Any text will do.
    #[must_use]
    pub fn with_name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub(crate) fn with_doubts(self, doubts: Doubts) -> Self {
        Self { doubts, ..self }
    }

    pub(crate) fn doubts(&self) -> Doubts {
        self.doubts
    }

    /// The same model, scheduled in plain loops, to measure what its wavefronts gain.
    pub(crate) fn in_loop_order(self) -> Self {
        let schedule = Arc::new(schedule_in(Order::Loops, nests::lower(&self.program)));
        Self {
            chunked_schedule: Arc::new(schedule.clone().into()),
            schedule: Arc::new(schedule.into()),
            ..self
        }
    }

    /// The model's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Computes the outputs slowly, in f64, rounding only the results. This defines what the model means.
    pub fn interpret(&self, inputs: &Arrays) -> Result<Arrays> {
        self.interpret_with(inputs, None)
    }

    /// Like [`interpret`](Self::interpret), with both sides of every product rounded to `precision`.
    /// The difference between the two shows how much the model amplifies rounding.
    pub fn interpret_rounded(&self, inputs: &Arrays, precision: Precision) -> Result<Arrays> {
        self.interpret_with(inputs, Some(precision))
    }

    fn interpret_with(&self, given: &Arrays, operands: Option<Precision>) -> Result<Arrays> {
        if let Some(variant) = self.variant_for(&Vec::from_iter(given.shapes())) {
            return variant.interpret_with(given, operands);
        }
        let probe = |at: usize, inputs: &Arrays| self.probes[at].model.interpret_with(inputs, operands);
        let (program, given) = (self.program(), &*self.with_hidden_inputs(given, probe)?);
        let sizes = self.bind(given.iter().map(|(name, array)| (name, array.shape())))?;
        self.check_lists(&sizes, MAX_INTERPRETED_ELEMENTS)?;
        let arrays = self.complete(&sizes, given)?;
        let inputs = arrays.map(|array| array.scalars().collect());
        let results = interpret(program, &sizes, &inputs, operands.map(Precision::to_ir))
            .map_err(|fault| Error::input(program.faults[fault].clone()))?;
        let outputs = self.output_specs(&sizes);
        let outputs = outputs.iter().map(|(id, OutputSpec { name, shape, dtype })| {
            Ok((*name, Array::from_scalars(shape.clone(), *dtype, results[id].iter().copied())?))
        });
        outputs.collect()
    }

    /// The verified program.
    pub(crate) fn program(&self) -> &Program {
        &self.program
    }

    /// The program's schedule, for sizes of at least 1.
    pub(crate) fn schedule(&self) -> &Arc<Schedule> {
        self.schedule.get_or_init(|| pipeline::schedule(&self.program))
    }

    /// Every input of a bound call, in its own dtype: a weight, an array that is given, or zeros.
    pub(crate) fn complete(&self, sizes: &Sizes, given: &Arrays) -> Result<Arena<InputId, Array>> {
        self.program.inputs.ids().map(|id| self.complete_input(id, sizes, given)).collect()
    }

    /// One of those.
    pub(crate) fn complete_input(&self, id: InputId, sizes: &Sizes, given: &Arrays) -> Result<Array> {
        let input = &self.program.inputs[id];
        let ty = self.program.ty(input.value);
        match (self.weight(id), given.get(&input.name)) {
            (Some(weight), _) => Ok(weight.clone()),
            (None, Some(array)) => self.convert(id, array),
            (None, None) => Array::try_zeros_of(ty.dimensions(sizes), ty.dtype),
        }
    }

    /// The memory of a weight, as the executors ask for it; none for any other input.
    pub(crate) fn weight_data(&self, input: InputId) -> &[f32] {
        self.weight(input).map_or(&[], Array::words)
    }

    /// Where a state dict keeps the weights of its stacks.
    pub(crate) fn keys(&self) -> &[Keys] {
        &self.keys
    }

    pub(crate) fn source(&self, input: InputId) -> &Source {
        &self.sources[input]
    }

    /// The numbers of an input, if it is a weight.
    pub(crate) fn weight(&self, input: InputId) -> Option<&Array> {
        match &self.sources[input] {
            Source::Weight(array) | Source::Literal(array) => Some(array),
            Source::Required | Source::Optional => None,
        }
    }

    /// The same, unless it is a literal.
    pub(crate) fn parameter(&self, input: InputId) -> Option<&Array> {
        if let Source::Weight(array) = &self.sources[input] { Some(array) } else { None }
    }

    /// The outputs of a call with these sizes.
    pub(crate) fn output_specs(&self, sizes: &Sizes) -> Arena<OutputId, OutputSpec<'_>> {
        let outputs = self.program.outputs.values().map(|output| {
            let ty = self.program.ty(output.value);
            OutputSpec { name: &output.name, shape: ty.dimensions(sizes), dtype: ty.dtype }
        });
        outputs.collect()
    }

    /// Checks the names and shapes of a call's inputs, and reads the run-time sizes from them.
    /// After it succeeds, an input that is neither given nor a weight is optional, and so zeros.
    pub(crate) fn bind<'a>(&self, given: impl IntoIterator<Item = (&'a str, &'a [usize])>) -> Result<Sizes> {
        self.doubts.check_cell()?;
        let given: Vec<_> = given.into_iter().collect();
        given.iter().try_for_each(|(name, shape)| self.doubts.check_example(name, shape))?;
        let taken = || self.program.inputs.iter().filter(|(_, input)| !input.is_weight);
        if let Some((name, _)) = given.iter().find(|(name, _)| taken().all(|(_, input)| input.name != *name))
        {
            let names = quoted(taken().map(|(_, input)| &input.name));
            let takes = if names.is_empty() { "no inputs" } else { &names };
            return Err(Error::input(format!("unknown input `{name}`; the model takes {takes}")));
        }
        let mut bound = self.program.sizes.map(|_| None);
        for (id, input) in taken() {
            let (name, ty) = (&input.name, self.program.ty(input.value));
            match given.iter().find(|(other, _)| other == name) {
                Some((_, shape)) => self.bind_input(name, ty, shape, &mut bound)?,
                None if matches!(self.sources[id], Source::Optional) => {}
                None if self.is_hidden(name) => self.refuse_probes("be called in this way; use `run`")?,
                None => {
                    return Err(Error::input(format!("missing input `{name}` of shape {}", self.show(ty))));
                }
            }
        }
        // Tracing ties every size to a required input or to a formula.
        let sizes = self.complete_sizes(bound.map(|size| size.map_or(0, |(length, _)| length)))?;
        // The gradient of an output can have a size that follows from others.
        for (size, (length, name)) in bound.iter().filter_map(|(size, &bound)| Some((size, bound?))) {
            if sizes[size] != length {
                let (formula, wanted) = (&self.program.sizes[size], sizes[size]);
                return Err(Error::input(format!(
                    "input `{name}` has a dimension of {length}, but `{formula}` is {wanted}"
                )));
            }
        }
        Ok(sizes)
    }

    /// Computes the derived sizes, and refuses any that the model cannot take or no device could hold.
    pub(crate) fn complete_sizes(&self, mut sizes: Sizes) -> Result<Sizes> {
        self.program.formulas.apply(&mut sizes);
        for condition in &self.program.conditions {
            condition.check(&sizes, &self.program.sizes).map_err(Error::input)?;
        }
        for Requirement { size, rule, label } in &self.program.requirements {
            if !rule.allows(sizes[*size]) {
                let (operator, name) =
                    (label.name.as_deref().unwrap_or_default(), &self.program.sizes[*size]);
                let line = label.location.as_ref().map(|line| format!("\n  at {line}")).unwrap_or_default();
                return Err(Error::input(format!(
                    "`{operator}` needs a length that is {rule}, but `{name}` is {}{line}",
                    sizes[*size]
                )));
            }
        }
        self.check_lists(&sizes, MAX_LIST_ELEMENTS)?;
        Ok(sizes)
    }

    /// `bound` holds each size seen so far, with the name of the input that set it.
    fn bind_input<'a>(
        &self,
        name: &'a str,
        ty: &Type,
        shape: &[usize],
        bound: &mut Arena<SizeId, Option<(usize, &'a str)>>,
    ) -> Result<()> {
        let mismatch = |detail: String| {
            let wanted = self.show(ty);
            Err(Error::input(format!(
                "input `{name}` has shape {shape:?}, but the model takes {wanted}{detail}"
            )))
        };
        if shape.len() != extents(ty).count() {
            return mismatch(String::new());
        }
        if name == "input" {
            self.doubts.check_time_axis(shape)?;
        }
        for (extent, &length) in extents(ty).zip(shape) {
            match extent {
                Extent::Fixed(wanted) if wanted != length => return mismatch(String::new()),
                Extent::Fixed(_) => {}
                Extent::Named(size) => {
                    let (wanted, setter) = *bound[size].get_or_insert((length, name));
                    if wanted != length {
                        return mismatch(format!(
                            ", and `{setter}` has {} = {wanted}",
                            self.program.sizes[size]
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    fn check_lists(&self, sizes: &Sizes, limit: u64) -> Result<()> {
        // An empty array can claim any other dimensions, and loops over those still take time.
        let at_least_one = sizes.map(|&size| size.max(1));
        let too_large = |shape: &&Vec<Extent>| {
            shape.iter().map(|extent| extent.get(&at_least_one)).fold(1, usize::saturating_mul) as u64 > limit
        };
        let shapes = || {
            let (all, mut seen) = (self.program.values.values(), BTreeSet::new());
            all.map(|value| Vec::from_iter(extents(&value.ty))).filter(|it| seen.insert(it.clone())).collect()
        };
        match self.shapes.get_or_init(shapes).iter().find(too_large) {
            None => Ok(()),
            Some(shape) => Err(Error::input(format!(
                "these inputs need an array of shape {:?}, beyond the limit of 2^{} numbers",
                Vec::from_iter(shape.iter().map(|extent| extent.get(sizes))),
                limit.ilog2()
            ))),
        }
    }

    fn show(&self, ty: &Type) -> String {
        format!("[{}]", join(extents(ty).map(|extent| extent.show(&self.program.sizes)), ", "))
    }
}

/// Every dimension of the array that holds a value of this type.
pub(crate) fn extents(ty: &Type) -> impl Iterator<Item = Extent> {
    ty.lists.iter().copied().chain(ty.shape.0.iter().map(|&length| Extent::Fixed(length)))
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.name).finish_non_exhaustive()
    }
}
