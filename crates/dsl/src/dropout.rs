//! Dropout. Its masks are hashes of where they are used, so they need no state and can be computed again.

use wavefold_ir::{Binary, DType, Op};

use crate::discrete::{BoolTensor, IntTensor};
use crate::recorder::{Handle, complain, record};
use crate::recording::Source;
use crate::tensor::{Tensor, apply};
use crate::trace::Trace;
use crate::value::Value;

/// The name of the input that all seeds of a model come from.
pub const SEED_INPUT: &str = "seed";

/// What decides random numbers, and the mask of a [`dropout`](Tensor::dropout). `Io::seed` makes one.
///
/// A seed gives the same numbers wherever it is used. Derive one for each row and step with [`at`](Self::at).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Seed {
    pub(crate) key: IntTensor,
    is_off: BoolTensor,
}

impl Value for Seed {
    fn map_handles(&self, replace: &mut dyn FnMut(Handle) -> Handle) -> Self {
        Self { key: self.key.map_handles(replace), is_off: self.is_off.map_handles(replace) }
    }
}

impl Trace {
    /// A new [`Seed`], unrelated to those before it. All come from the optional input [`SEED_INPUT`].
    #[track_caller]
    pub fn seed(&self) -> Seed {
        let (root, count) = match record(|recorder| Ok(recorder.seeds)).flatten() {
            Some((root, count)) => (IntTensor(root), count),
            None => (self.input(SEED_INPUT, &[], None, Source::Optional), 0),
        };
        record(|recorder| Ok(recorder.seeds.replace((root.0, count + 1))));
        Seed { key: root, is_off: root.equals(0) }.at(count)
    }
}

impl Seed {
    /// The seed of an integer that the model has from elsewhere.
    #[track_caller]
    pub fn new(key: IntTensor) -> Self {
        Self { key: Tensor(key.0).to_int(), is_off: false.into() }.at(0)
    }

    /// An unrelated seed for each integer, such as a position from [`enumerate`](crate::List::enumerate).
    #[track_caller]
    pub fn at(self, index: impl Into<IntTensor>) -> Self {
        Self { key: IntTensor(hash(self.key, Tensor(index.into().0)).named("seed").0), ..self }
    }

    /// The same seed, but without dropout where `condition` holds.
    #[doc(hidden)]
    pub fn unless(self, condition: BoolTensor) -> Self {
        Self { is_off: condition | self.is_off, ..self }
    }
}

impl Tensor {
    /// Each element made 0 with this probability, and otherwise divided by `1 - probability`.
    /// In a call without the input `seed`, it changes nothing.
    #[track_caller]
    pub fn dropout(self, probability: f32, seed: Seed) -> Self {
        if !(0.0..=1.0).contains(&probability) {
            let problem = format!("the probability of dropout must be from 0 to 1, but is {probability}");
            complain(problem, "give the share of elements to drop");
        }
        if probability == 0.0 {
            return self;
        }
        let bits = seed.bits(self.shape());
        // A hash is even over all of `i64`.
        let bound = ((f64::from(probability) - 0.5) * 2f64.powi(64)) as i64;
        let is_dropped = bits.less(bound);
        // A constant factor keeps the bounds of the result known.
        let kept =
            if probability < 1.0 { self * Self::number(1.0 / (1.0 - f64::from(probability))) } else { self };
        seed.is_off.select(self, is_dropped.select(0.0.into(), kept)).named("dropped")
    }
}

#[track_caller]
pub(crate) fn hash(key: IntTensor, index: Tensor) -> Tensor {
    apply(Op::Binary(Binary::Hash), &[Tensor(key.0), index.converted(DType::I64)])
}
