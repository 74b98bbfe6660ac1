//! Expressions of generated kernels.

use std::ops;

/// An expression, or a type: C++ writes both alike.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Expr {
    Int(i64),
    Float(f32),
    Name(String),
    Call(Box<Expr>, Vec<Expr>),
    Template(Box<Expr>, Vec<Expr>),
    Member(Box<Expr>, &'static str),
    Scoped(Box<Expr>, &'static str),
    Index(Box<Expr>, Box<Expr>),
    Binary(Operator, Box<Expr>, Box<Expr>),
    Select(Box<Expr>, Box<Expr>, Box<Expr>),
    List(Vec<Expr>),
    /// A function of [`Expr::row`].
    OfRow(Box<Expr>),
    /// A function of an `int` of this name.
    Lambda(String, Box<Expr>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    Mul,
    Div,
    Rem,
    Add,
    Sub,
    Less,
    AtLeast,
    Equal,
    And,
    Or,
}

/// The address `row_0 + row * pitch`.
#[derive(Debug, PartialEq)]
pub(crate) struct Pitched {
    pub row_0: Expr,
    pub pitch: Expr,
}

/// A list of expressions from values of several types.
macro_rules! exprs {
    ($($item:expr),* $(,)?) => { vec![$($crate::cuda::Expr::from($item)),*] };
}
pub(crate) use exprs;

/// A name from the prelude.
pub(crate) fn wf(name: &str) -> Expr {
    Expr::Name(format!("wf::{name}"))
}

impl Expr {
    pub fn row() -> Self {
        "row".into()
    }

    pub fn call(&self, args: Vec<Self>) -> Self {
        Self::Call(self.clone().into(), args)
    }

    pub fn of(&self, parameters: Vec<Self>) -> Self {
        Self::Template(self.clone().into(), parameters)
    }

    pub fn dot(&self, member: &'static str) -> Self {
        Self::Member(self.clone().into(), member)
    }

    pub fn scoped(&self, member: &'static str) -> Self {
        Self::Scoped(self.clone().into(), member)
    }

    pub fn at(&self, index: impl Into<Self>) -> Self {
        Self::Index(self.clone().into(), index.into().into())
    }

    pub fn less(&self, other: impl Into<Self>) -> Self {
        Self::binary(Operator::Less, self.clone(), other.into())
    }

    pub fn at_least(&self, other: impl Into<Self>) -> Self {
        Self::binary(Operator::AtLeast, self.clone(), other.into())
    }

    pub fn equals(&self, other: impl Into<Self>) -> Self {
        Self::binary(Operator::Equal, self.clone(), other.into())
    }

    pub fn and(self, other: Self) -> Self {
        Self::binary(Operator::And, self, other)
    }

    pub fn or(self, other: Self) -> Self {
        Self::binary(Operator::Or, self, other)
    }

    pub fn all(conditions: impl IntoIterator<Item = Self>) -> Self {
        conditions.into_iter().fold(true.into(), Self::and)
    }

    pub fn select(self, yes: Self, no: Self) -> Self {
        match self.as_bool() {
            Some(true) => yes,
            Some(false) => no,
            None if yes == no => yes,
            None if (yes.as_bool(), no.as_bool()) == (Some(true), Some(false)) => self,
            None => Self::Select(self.into(), yes.into(), no.into()),
        }
    }

    /// This expression as a function of [`Expr::row`].
    pub fn of_row(self) -> Self {
        Self::OfRow(self.into())
    }

    /// The expressions directly inside this one.
    pub fn parts(&self) -> Vec<&Self> {
        match self {
            Self::Int(_) | Self::Float(_) | Self::Name(_) => Vec::new(),
            Self::Call(first, rest) | Self::Template(first, rest) => {
                [&**first].into_iter().chain(rest).collect()
            }
            Self::Member(inner, _) | Self::Scoped(inner, _) | Self::OfRow(inner) | Self::Lambda(_, inner) => {
                vec![inner]
            }
            Self::Index(a, b) | Self::Binary(_, a, b) => vec![a, b],
            Self::Select(condition, yes, no) => vec![condition, yes, no],
            Self::List(items) => items.iter().collect(),
        }
    }

    /// The name, if it is one of the prelude's: in `wf`, a macro, or a member of one of its types.
    pub fn prelude_name(&self) -> Option<&str> {
        match self {
            Self::Name(name) if name.starts_with("WF_") => Some(name),
            Self::Name(name) => name.strip_prefix("wf::"),
            Self::Member(_, member) | Self::Scoped(_, member) => Some(member),
            _ => None,
        }
    }

    /// The C++ type of a plain number or truth value.
    pub fn literal_type(&self) -> Option<&'static str> {
        if let Self::Int(_) = self { Some("int") } else { self.as_bool().map(|_| "bool") }
    }

    pub fn mentions_row(&self) -> bool {
        *self == Self::row() || self.parts().into_iter().any(Self::mentions_row)
    }

    /// This address as a line in [`Expr::row`], if it is one.
    pub fn pitched(&self) -> Option<Pitched> {
        let (row_0, pitch) = match self {
            _ if !self.mentions_row() => (self.clone(), Self::Int(0)),
            Self::Name(_) => (Self::Int(0), Self::Int(1)),
            Self::Binary(operator @ (Operator::Add | Operator::Sub), a, b) => {
                let (a, b) = (a.pitched()?, b.pitched()?);
                (Self::binary(*operator, a.row_0, b.row_0), Self::binary(*operator, a.pitch, b.pitch))
            }
            Self::Binary(Operator::Mul, a, factor) if !factor.mentions_row() => {
                let a = a.pitched()?;
                (a.row_0 * &**factor, a.pitch * &**factor)
            }
            Self::Select(condition, yes, no) if !condition.mentions_row() => {
                let (yes, no) = (yes.pitched()?, no.pitched()?);
                (condition.clone().select(yes.row_0, no.row_0), condition.clone().select(yes.pitch, no.pitch))
            }
            _ => return None,
        };
        Some(Pitched { row_0, pitch })
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Name(name) = self { name.parse().ok() } else { None }
    }

    /// Folds what is known, so that addresses read as one would write them.
    fn binary(operator: Operator, a: Self, b: Self) -> Self {
        use {Expr::Int, Operator::*};
        match (operator, a, b) {
            (Add, Int(a), Int(b)) => Int(a + b),
            (Sub, Int(a), Int(b)) => Int(a - b),
            (Mul, Int(a), Int(b)) => Int(a.saturating_mul(b)),
            (Equal, Int(a), Int(b)) => (a == b).into(),
            (Add | Sub, x, Int(0)) | (Add, Int(0), x) | (Mul | Div, x, Int(1)) | (Mul, Int(1), x) => x,
            (Mul, _, Int(0)) | (Mul | Div | Rem, Int(0), _) | (Rem, _, Int(1)) => Int(0),
            (Add, x, Int(negative @ ..0)) => Self::binary(Sub, x, Int(-negative)),
            (And | Or, known, x) | (And | Or, x, known) if known.as_bool().is_some() => {
                if known.as_bool() == Some(operator == And) { x } else { known }
            }
            (_, a, b) => Self::Binary(operator, a.into(), b.into()),
        }
    }
}

macro_rules! arithmetic {
    ($($Trait:ident $method:ident),*) => {$(
        impl<T: Into<Expr>> ops::$Trait<T> for Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                Expr::binary(Operator::$Trait, self, other.into())
            }
        }
        impl<T: Into<Expr>> ops::$Trait<T> for &Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                Expr::binary(Operator::$Trait, self.clone(), other.into())
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div, Rem rem);

macro_rules! conversions {
    ($($Type:ty => $convert:expr),*) => {$(
        impl From<$Type> for Expr {
            fn from(value: $Type) -> Self {
                $convert(value)
            }
        }
    )*};
}
conversions!(
    i64 => Expr::Int,
    i32 => |value: i32| Expr::Int(value.into()),
    usize => |value: usize| Expr::Int(value as i64),
    bool => |value: bool| Expr::Name(value.to_string()),
    &'static str => |name: &str| Expr::Name(name.into()),
    &Expr => Expr::clone
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_evenly_spaced_rows_have_a_pitch() {
        let [a, b, t, row] = ["a", "b", "t", "row"].map(Expr::from);
        let chosen = t.equals(0).select(&a + &row * 8, &b + (&t * 5 + &row) * 8 + 2);
        let row_0 = t.equals(0).select(a.clone(), &b + &t * 5 * 8 + 2);
        assert_eq!(chosen.pitched(), Some(Pitched { row_0, pitch: Expr::Int(8) }));
        assert_eq!((&a + (&t - &row) * 8).pitched().map(|it| it.pitch), Some(Expr::Int(-8)));
        for uneven in
            [&a + &row % 4, &a + &row / 4 * 8, &a + &row * &row, &a + b.at(&row), row.less(1).select(a, b)]
        {
            assert_eq!(uneven.pitched(), None, "{uneven:?}");
        }
    }
}
