//! A kernel: its parameters, its statements and the shape of its blocks.

use std::collections::HashSet;

use wavefold_ir::{SizeId, id};

use super::expr::Expr;
use crate::storage::Storage;

id!(
    /// A kernel of a plan.
    KernelId, "k"
);

/// One `__global__` function.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// Its name in the compiled module.
    pub name: String,
    /// What it spends its time on.
    pub role: Role,
    /// How its blocks are launched.
    pub blocks: Blocks,
    /// Each parameter with its type and name.
    pub(crate) parameters: Vec<(Parameter, &'static str, String)>,
    /// Those of its parameters and variables.
    pub(crate) names: HashSet<String>,
    /// One sentence on what it does.
    pub(crate) about: String,
    /// A few on which block, warp and thread holds what.
    pub(crate) ownership: String,
    pub(crate) body: Vec<Statement>,
}

/// The kind of work that a launch does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Only copies the operands of matmuls into place.
    Gather,
    /// Only multiplies.
    Product,
    /// Everything but matmuls.
    Elementwise,
    /// Matmuls with the rest of the cell as their epilogue.
    Fused,
}

/// The shape of a kernel's blocks.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Blocks {
    pub threads: usize,
    pub shared_bytes: usize,
    /// How many must find room for their registers on one multiprocessor.
    pub together: usize,
    /// Blocks per cluster, or 1.
    pub cluster: usize,
    /// Whether blocks wait for others outside their cluster, so that all must be resident together.
    pub cooperative: bool,
    /// Whether the kernel itself waits for the previous launch, and so may start early.
    pub overlaps: bool,
}

/// What a launch passes for one 64-bit parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// An address.
    Storage(Storage),
    /// A run-time size.
    Size(SizeId),
    /// This one of the launch's integers.
    Integer(usize),
    /// The address of the word that reports a wait which gave up, or a fault.
    ErrorFlag,
}

#[derive(Clone, Debug)]
pub(crate) enum Statement {
    Comment(String),
    Alias {
        name: String,
        ty: Expr,
    },
    Let {
        ty: Expr,
        name: String,
        value: Expr,
        is_mutable: bool,
    },
    /// An array, or a single variable, that starts undefined.
    Array {
        ty: Expr,
        name: String,
        lengths: Vec<usize>,
    },
    Assign(Expr, Expr),
    Do(Expr),
    If {
        condition: Expr,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    For {
        ty: Expr,
        name: String,
        range: [Expr; 3],
        unrolled: usize,
        body: Vec<Statement>,
    },
    /// A loop whose head is a macro of the prelude.
    Loop {
        head: Expr,
        body: Vec<Statement>,
    },
    /// A call whose last argument is a function of an `int`.
    Callback {
        function: Expr,
        args: Vec<Expr>,
        parameter: String,
        attribute: Expr,
        body: Vec<Statement>,
    },
    Return,
}

impl Kernel {
    /// The parameters, in order.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> + '_ {
        self.parameters.iter().map(|(parameter, ..)| *parameter)
    }

    /// The memory that it addresses.
    pub(crate) fn storage(&self) -> impl Iterator<Item = Storage> + '_ {
        self.parameters().filter_map(|parameter| {
            if let Parameter::Storage(storage) = parameter { Some(storage) } else { None }
        })
    }

    /// Every expression and type that stands directly in one of its statements.
    pub(crate) fn expressions(&self) -> Vec<&Expr> {
        self.body.iter().flat_map(Statement::expressions).collect()
    }

    /// Its name, and one sentence on what it does.
    pub(crate) fn summary(&self) -> String {
        format!("{}: {}", self.name, self.about)
    }
}

impl Statement {
    fn expressions(&self) -> Vec<&Expr> {
        let (own, inner): (_, [&[Self]; 2]) = match self {
            Self::Comment(_) | Self::Return => (Vec::new(), [&[], &[]]),
            Self::Alias { ty: only, .. } | Self::Array { ty: only, .. } | Self::Do(only) => {
                (vec![only], [&[], &[]])
            }
            Self::Let { ty: first, value, .. } | Self::Assign(first, value) => {
                (vec![first, value], [&[], &[]])
            }
            Self::If { condition, then, otherwise } => (vec![condition], [then, otherwise]),
            Self::Loop { head, body } => (vec![head], [body, &[]]),
            Self::Callback { function, args, attribute, body, .. } => {
                (args.iter().chain([function, attribute]).collect(), [body, &[]])
            }
            Self::For { ty, range, body, .. } => (range.iter().chain([ty]).collect(), [body, &[]]),
        };
        own.into_iter().chain(inner.into_iter().flatten().flat_map(Self::expressions)).collect()
    }
}

impl Blocks {
    pub(crate) fn of(threads: usize) -> Self {
        Self { threads, shared_bytes: 0, together: 1, cluster: 1, cooperative: false, overlaps: false }
    }

    /// For a kernel that does the work of two others, which have as many threads.
    pub(crate) fn serving_both(self, other: Self) -> Self {
        Self {
            shared_bytes: self.shared_bytes.max(other.shared_bytes),
            together: self.together.min(other.together),
            ..self
        }
    }
}
