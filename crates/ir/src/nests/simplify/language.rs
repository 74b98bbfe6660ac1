//! Cells as an e-graph language, with the facts that rules consult.

use std::fmt;

use egg::{Analysis, DidMerge, FromOp, Id, Language};

use crate::nests::NodeId;
use crate::{Binary, DType, Number, Op, Reduction, Shape};

pub(super) type EGraph = egg::EGraph<Term, Facts>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Head {
    /// A read of the original cell, with its shape, its dtype and whether it reads only weights. A look-up has its index as an argument.
    Read(NodeId, Shape, DType, bool),
    /// Anything but a slice.
    Op(Op),
    /// `(slice columns x)`. The columns are an argument so that patterns can bind them.
    Slice,
    /// The start and width of a slice.
    Columns(usize, usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Term(pub Head, pub Vec<Id>);

impl Language for Term {
    type Discriminant = Head;

    fn discriminant(&self) -> Head {
        self.0.clone()
    }
    fn matches(&self, other: &Self) -> bool {
        self.0 == other.0 && self.1.len() == other.1.len()
    }
    fn children(&self) -> &[Id] {
        &self.1
    }
    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.1
    }
}

impl FromOp for Term {
    type Error = String;

    fn from_op(name: &str, args: Vec<Id>) -> Result<Self, String> {
        let head = match name {
            "+" => Head::Op(Op::Binary(Binary::Add)),
            "-" => Head::Op(Op::Binary(Binary::Sub)),
            "sum" => Head::Op(Op::Reduce(Reduction::Sum)),
            "*" => Head::Op(Op::Binary(Binary::Mul)),
            "matmul" => Head::Op(Op::MatMul),
            "slice" => Head::Slice,
            _ => return Err(format!("no operation is called {name}")),
        };
        Ok(Self(head, args))
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

/// Adds a slice of `x`.
pub(super) fn add_slice(egraph: &mut EGraph, start: usize, width: usize, x: Id) -> Id {
    let columns = egraph.add(Term(Head::Columns(start, width), Vec::new()));
    egraph.add(Term(Head::Slice, vec![columns, x]))
}

#[derive(Debug)]
pub(super) struct Fact {
    pub shape: Shape,
    pub dtype: DType,
    /// Computed from weights alone, so free once it is hoisted.
    pub fixed: bool,
    /// A matmul of a varying value, or a sum or slice with one in it. Its rounding hides that of regrouping.
    pub holds_product: bool,
    /// The value of every element, if it is a known `F32`.
    pub constant: Option<f64>,
}

#[derive(Default, Clone)]
pub(super) struct Facts;

impl Analysis<Term> for Facts {
    type Data = Fact;

    fn make(egraph: &mut EGraph, Term(head, args): &Term, _: Id) -> Fact {
        let args: Vec<_> = args.iter().map(|&arg| &egraph[arg].data).collect();
        let shape = match head {
            &Head::Read(_, ref shape, dtype, fixed) => {
                return Fact { shape: shape.clone(), dtype, fixed, holds_product: false, constant: None };
            }
            Head::Columns(_, width) => Shape(vec![*width]),
            Head::Slice => args[1].shape.with_width(args[0].shape.width()),
            Head::Op(op) => op
                .result_shape(&args.iter().map(|arg| &arg.shape).collect::<Vec<_>>())
                .expect("rules keep shapes"),
        };
        let dtypes = Vec::from_iter(args.iter().map(|arg| arg.dtype));
        let dtype = match head {
            Head::Op(op) => op.result_dtype(&dtypes).expect("rules keep dtypes").computed_as(),
            Head::Slice => dtypes[1],
            _ => DType::I64,
        };
        let constant = match head {
            _ if dtype != DType::F32 => None,
            Head::Op(Op::Constant(value, _)) => Some(value.get()),
            Head::Op(Op::Unary(op)) => args[0].constant.map(|x| op.apply(x)),
            Head::Op(Op::Binary(op)) => args[0].constant.zip(args[1].constant).map(|(a, b)| op.apply(a, b)),
            Head::Slice => args[1].constant,
            _ => None,
        };
        let constant = constant.filter(|&value| (value as f32).is_finite());
        let fixed = args.iter().all(|arg| arg.fixed) && !matches!(head, Head::Op(Op::Check(_)));
        let holds_product = match head {
            Head::Op(Op::MatMul) => !fixed,
            Head::Op(Op::Binary(Binary::Add)) | Head::Slice => args.iter().any(|arg| arg.holds_product),
            _ => false,
        };
        Fact { shape, dtype, fixed, holds_product, constant }
    }

    fn merge(&mut self, kept: &mut Fact, other: Fact) -> DidMerge {
        egg::merge_max(&mut kept.fixed, other.fixed)
            | egg::merge_max(&mut kept.holds_product, other.holds_product)
            | egg::merge_option(&mut kept.constant, other.constant, |_, _| DidMerge(false, false))
    }

    /// Folds constants.
    fn modify(egraph: &mut EGraph, class: Id) {
        if let Fact { shape, constant: Some(value), .. } = &egraph[class].data {
            let folded =
                egraph.add(Term(Head::Op(Op::Constant(Number::new(*value), shape.clone())), Vec::new()));
            egraph.union(class, folded);
        }
    }
}
