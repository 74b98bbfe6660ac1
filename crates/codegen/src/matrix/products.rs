//! Products of values that the state does not affect, kept as their factors so that they can be compared and divided.

use wavefold_ir::program::ValueId;
use wavefold_ir::{Binary, Layout, Op, Reduction, Shape};

use super::editor::Editor;

/// What a value differs by within a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Along {
    Nothing,
    Keys,
    Values,
}

/// A value with a row for each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Factor {
    pub along: Along,
    pub value: ValueId,
}

/// With factors along both keys and values, it is an outer product.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Product {
    pub coefficient: f64,
    /// In order.
    pub factors: Vec<Factor>,
}

/// That a mask of the heads is not 0, or that it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Condition {
    pub mask: ValueId,
    pub holds: bool,
}

impl Condition {
    fn select(&self, editor: &mut Editor, met: ValueId, unmet: ValueId) -> ValueId {
        let mask = editor.as_guard(self.mask);
        editor.apply(Op::Select, &if self.holds { [mask, met, unmet] } else { [mask, unmet, met] })
    }
}

impl Product {
    pub fn number(coefficient: f64) -> Self {
        Self { coefficient, factors: Vec::new() }
    }

    pub fn of(along: Along, value: ValueId) -> Self {
        Self { coefficient: 1.0, factors: vec![Factor { along, value }] }
    }

    pub fn times(&self, other: &Self) -> Self {
        let mut factors = [&self.factors[..], &other.factors].concat();
        factors.sort();
        Self { coefficient: self.coefficient * other.coefficient, factors }
    }

    pub fn negated(&self) -> Self {
        self.times(&Self::number(-1.0))
    }

    /// Its factors that the other lacks.
    pub fn beyond(&self, other: &Self) -> Self {
        let mut factors = self.factors.clone();
        for factor in &other.factors {
            factors.iter().position(|it| it == factor).map(|at| factors.remove(at));
        }
        Self { coefficient: 1.0, factors }
    }

    /// None unless it has all the divisor's factors, so that no value is ever divided by.
    pub fn over(&self, divisor: &Self) -> Option<Self> {
        let (rest, coefficient) = (self.beyond(divisor), self.coefficient / divisor.coefficient);
        let divides = rest.factors.len() + divisor.factors.len() == self.factors.len();
        (divides && (coefficient as f32).is_normal()).then_some(Self { coefficient, ..rest })
    }

    pub fn has(&self, along: Along) -> bool {
        self.factors.iter().any(|factor| factor.along == along)
    }

    /// Its factors along something, and all the rest.
    pub fn split(&self, along: Along) -> (Self, Self) {
        let (own, others) = self.factors.iter().partition(|factor| factor.along == along);
        (Self { coefficient: 1.0, factors: own }, Self { coefficient: self.coefficient, factors: others })
    }

    /// What it lies along, unless it is an outer product.
    pub fn along(&self) -> Option<Along> {
        let is_outer = self.has(Along::Keys) && self.has(Along::Values);
        (!is_outer).then(|| self.factors.last().map_or(Along::Nothing, |factor| factor.along))
    }
}

/// The lengths of a state's sides. Its methods compute products, none of which may be an outer one.
#[derive(Clone, Copy)]
pub(super) struct Sides {
    pub heads: usize,
    pub keys: usize,
    pub values: usize,
}

impl Sides {
    pub fn shape(self, along: Along) -> Shape {
        let width = match along {
            Along::Nothing => 1,
            Along::Keys => self.keys,
            Along::Values => self.values,
        };
        Shape(vec![self.heads, width])
    }

    /// A value with the shape for `along`.
    pub fn compute(self, editor: &mut Editor, product: &Product, along: Along) -> ValueId {
        let shape = self.shape(along);
        let Some((first, others)) = product.factors.split_first() else {
            return editor.constant(product.coefficient, &shape.0);
        };
        let mut value = first.value;
        if product.coefficient != 1.0 {
            let coefficient = editor.constant(product.coefficient, &[]);
            value = editor.binary(Binary::Mul, value, coefficient);
        }
        value = others.iter().fold(value, |value, factor| editor.binary(Binary::Mul, value, factor.value));
        if *editor.shape(value) == shape {
            return value;
        }
        editor.arranged(
            value,
            Layout { start: 0, dimensions: vec![(self.heads, 1), (shape.width(), 0)] },
            &shape,
        )
    }

    /// An elementwise operation. None if its result would be a matrix.
    pub fn apply(self, editor: &mut Editor, op: Op, args: &[&Product]) -> Option<Product> {
        let along = args.iter().fold(Product::number(1.0), |all, arg| all.times(arg)).along()?;
        let args =
            Vec::from_iter(args.iter().map(|arg| self.compute(editor, arg, arg.along().unwrap_or(along))));
        Some(Product::of(along, editor.apply(op, &args)))
    }

    pub fn sum(self, editor: &mut Editor, terms: &[Product]) -> Option<Product> {
        let Some((first, others)) = terms.split_first() else { return Some(Product::number(0.0)) };
        let add = |sum: Product, term| self.apply(editor, Op::Binary(Binary::Add), &[&sum, term]);
        others.iter().try_fold(first.clone(), add)
    }

    /// The sum over the keys. This one may be of an outer product.
    pub fn sum_over_keys(self, editor: &mut Editor, product: &Product) -> Product {
        let (keys, rest) = product.split(Along::Keys);
        let keys = self.compute(editor, &keys, Along::Keys);
        rest.times(&Product::of(Along::Nothing, editor.apply(Op::Reduce(Reduction::Sum), &[keys])))
    }

    /// A product where all the conditions are met, and a number elsewhere, whatever the product is there.
    pub fn where_met(
        self,
        editor: &mut Editor,
        conditions: &[Condition],
        product: &Product,
        otherwise: f64,
    ) -> Product {
        let along = product.along().expect("it is no outer product");
        conditions.iter().fold(product.clone(), |product, condition| {
            let (met, unmet) = (self.compute(editor, &product, along), editor.constant(otherwise, &[]));
            Product::of(along, condition.select(editor, met, unmet))
        })
    }

    /// Zeros where all the conditions are met, whatever the product is there. There is at least one.
    pub fn cleared_where_met(
        self,
        editor: &mut Editor,
        conditions: &[Condition],
        product: &Product,
    ) -> Product {
        let along = product.along().expect("it is no outer product");
        let (zero, unmet) = (editor.constant(0.0, &[]), self.compute(editor, product, along));
        Product::of(
            along,
            conditions.iter().fold(zero, |met, condition| condition.select(editor, met, unmet)),
        )
    }
}
