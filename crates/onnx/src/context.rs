//! What one pass over a graph shares: its budgets, the weights that it has declared, and what it has learnt of sizes.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use wavefold_dsl::raw::{self, Outcome};
use wavefold_dsl::{Source, Tensor, element_count};
use wavefold_ir::program::Relation;
use wavefold_ir::{DType, Layout, join};

use crate::data::Data;
use crate::float_twins::FloatTwin;
use crate::folder::Folder;
use crate::known::{Known, Numbers};
use crate::limits::{FOLDED_FREELY, FOLDED_PER_STORED, MOST_NODES, MOST_STORED};
use crate::measure::Measuring;
use crate::proto;
use crate::size::{Size, show};
use crate::size_tests::SizeTest;
use crate::value::Value;

/// Results by the address of their source, which each entry keeps alive.
type Memo<Key, T> = RefCell<HashMap<(*const Numbers, Key), (Rc<Numbers>, T)>>;

pub(crate) struct Context<'a> {
    pub measuring: Measuring<'a>,
    /// Every name that some node reads or some graph returns.
    pub used: &'a HashSet<&'a str>,
    /// Where external data may lie.
    pub folder: &'a Folder,
    pub functions: &'a [proto::Function],
    pub rearrangements: Memo<Layout, Rc<Numbers>>,
    /// By their shapes and list levels.
    weights: Memo<(Vec<usize>, usize), Tensor>,
    /// Sequence lengths that have been checked: as they were given, their bound, and the result.
    pub checked_lengths: RefCell<Vec<(Tensor, Size, Data)>>,
    pub float_twins: RefCell<Vec<FloatTwin>>,
    pub size_tests: RefCell<Vec<SizeTest>>,
    /// Pairs of sizes that every call must make equal.
    pub equalities: RefCell<Vec<(Size, Size)>>,
    /// Whether a Squeeze has kept a dimension that would go in a call where it is 1.
    pub squeezes_by_size: Cell<bool>,
    stored: Cell<usize>,
    folded: Cell<usize>,
    nodes: Cell<usize>,
}

impl<'a> Context<'a> {
    pub fn new(
        folder: &'a Folder,
        functions: &'a [proto::Function],
        used: &'a HashSet<&'a str>,
        measuring: Measuring<'a>,
    ) -> Self {
        Self {
            measuring,
            used,
            folder,
            functions,
            rearrangements: Memo::default(),
            weights: Memo::default(),
            checked_lengths: RefCell::default(),
            float_twins: RefCell::default(),
            size_tests: RefCell::default(),
            equalities: RefCell::default(),
            squeezes_by_size: Cell::new(false),
            stored: Cell::new(0),
            folded: Cell::new(0),
            nodes: Cell::new(0),
        }
    }

    /// Accounts for numbers that are about to be read from a file.
    pub fn store(&self, count: usize) -> Outcome<()> {
        count_up(&self.stored, count, MOST_STORED)
            .ok_or_else(|| format!("the constants are beyond the limit of 2^{} numbers", MOST_STORED.ilog2()))
    }

    /// Accounts for numbers that are about to be computed.
    pub fn spend(&self, count: usize) -> Outcome<()> {
        let limit = FOLDED_FREELY + FOLDED_PER_STORED * self.stored.get();
        count_up(&self.folded, count, limit)
            .ok_or_else(|| format!("folding its constants is beyond this file's limit of {limit} numbers"))
    }

    pub fn count_node(&self) -> Outcome<()> {
        count_up(&self.nodes, 1, MOST_NODES)
            .ok_or_else(|| format!("the graph is beyond the limit of {MOST_NODES} nodes"))
    }

    /// A constant as a weight of this shape, whose first `levels` dimensions are lists.
    pub fn weight(&self, known: &Known, shape: Vec<usize>, levels: usize) -> Outcome<Tensor> {
        let key = (Rc::as_ptr(&known.numbers), (shape.clone(), levels));
        if let Some(&(_, weight)) = self.weights.borrow().get(&key) {
            return Ok(weight);
        }
        self.spend(known.count().saturating_mul(known.dtype.words()))?;
        let Numbers::Fixed(data) = &*known.numbers else {
            return Err("a weight cannot depend on the run-time sizes".into());
        };
        assert_eq!(data.len(), element_count(&shape), "a weight holds all of its constant");
        // What was folded from halves is more exact than they are.
        let is_rounded = known.dtype == known.dtype.computed_as()
            || data.scalars().all(|scalar| scalar.cast(DType::F32, known.dtype) == scalar);
        let dtype = if is_rounded { known.dtype } else { DType::F32 };
        let array = wavefold_dsl::Numbers { shape, dtype, data: data.clone().into() };
        let source =
            if known.is_named() && known.dtype.is_float() { Source::Weight } else { Source::Literal };
        let weight = raw::weight(&known.name, array, levels, source)?;
        self.weights.borrow_mut().insert(key, (known.numbers.clone(), weight));
        Ok(weight)
    }

    /// Checks that two dimensions are equal: now if both are fixed, and otherwise before each call.
    pub fn agree(&self, a: &Size, b: &Size) -> Outcome<()> {
        match (a - b).fixed() {
            Some(0) => Ok(()),
            Some(_) => Err(format!("a dimension of {a} must be {b}")),
            None => {
                self.equalities.borrow_mut().push((a.clone(), b.clone()));
                raw::require(a.affine()?, Relation::Equals, b.affine()?)
            }
        }
    }

    /// Checks the shape of something that `what` names.
    pub fn expect_shape(&self, what: &str, value: &Value, wanted: &[Size]) -> Outcome<()> {
        let shape = value.shape();
        if shape.len() != wanted.len() || shape.iter().zip(wanted).any(|(a, b)| self.agree(a, b).is_err()) {
            return Err(format!("{what} has shape {}, but must be {}", show(&shape), show(wanted)));
        }
        Ok(())
    }

    /// The shape that these broadcast to. A run-time size is taken not to be a 1 that repeats.
    pub fn broadcast(&self, shapes: &[Vec<Size>]) -> Outcome<Vec<Size>> {
        let mut common = vec![Size::from(1); shapes.iter().map(Vec::len).max().unwrap_or(0)];
        for shape in shapes {
            for (size, common) in shape.iter().rev().zip(common.iter_mut().rev()) {
                if !size.is(1) && !common.is(1) {
                    self.agree(common, size).map_err(|_| {
                        let shapes = join(shapes.iter().map(|shape| show(shape)), " and ");
                        format!("the shapes {shapes} do not broadcast")
                    })?;
                }
                if common.is(1) || size.fixed().is_some_and(|length| length != 1) {
                    *common = size.clone();
                }
            }
        }
        Ok(common)
    }
}

fn count_up(counter: &Cell<usize>, more: usize, limit: usize) -> Option<()> {
    counter.get().checked_add(more).filter(|&total| total <= limit).map(|total| counter.set(total))
}
