//! Kernels as CUDA C++.

use std::fmt::{self, Display, Formatter};

use wavefold_ir::join;

use super::expr::{Expr, Operator};
use super::kernel::{Blocks, Kernel, Statement};

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let parameters = self.parameters.iter().map(|(_, ty, name)| format!("\n    {ty} {name}"));
        let Blocks { threads, together, .. } = self.blocks;
        writeln!(f, "// {}", self.about)?;
        write!(f, "extern \"C\" __global__ void __launch_bounds__({threads}, {together}) ")?;
        write!(f, "{}({}) ", self.name, join(parameters, ","))?;
        block(f, &self.body, 0)?;
        writeln!(f)
    }
}

fn block(f: &mut Formatter<'_>, body: &[Statement], depth: usize) -> fmt::Result {
    writeln!(f, "{{")?;
    for (position, inner) in body.iter().enumerate() {
        if position > 0 && matches!(inner, Statement::Comment(_)) {
            writeln!(f)?;
        }
        write!(f, "{:1$}", "", 2 * depth + 2)?;
        statement(f, inner, depth + 1)?;
        writeln!(f)?;
    }
    write!(f, "{:1$}}}", "", 2 * depth)
}

fn statement(f: &mut Formatter<'_>, this: &Statement, depth: usize) -> fmt::Result {
    match this {
        Statement::Comment(text) => write!(f, "// {text}"),
        Statement::Alias { name, ty } => write!(f, "using {name} = {ty};"),
        Statement::Let { ty, name, value, is_mutable } => {
            write!(f, "{}{ty} {name} = {value};", if *is_mutable { "" } else { "const " })
        }
        Statement::Assign(target, value) => write!(f, "{target} = {value};"),
        Statement::Do(effect) => write!(f, "{effect};"),
        Statement::Return => write!(f, "return;"),
        Statement::If { condition, then, otherwise } => {
            write!(f, "if ({condition}) ")?;
            match (&then[..], &otherwise[..]) {
                ([single @ (Statement::Return | Statement::Do(_))], []) => statement(f, single, depth),
                (_, []) => block(f, then, depth),
                (_, rest) => {
                    block(f, then, depth)?;
                    write!(f, " else ")?;
                    if let [chained @ Statement::If { .. }] = rest {
                        statement(f, chained, depth)
                    } else {
                        block(f, rest, depth)
                    }
                }
            }
        }
        Statement::For { ty, name, range: [from, to, by], body } => {
            write!(f, "#pragma unroll 1\n{:1$}", "", 2 * depth)?;
            write!(f, "for ({ty} {name} = {from}; {name} < {to}; {name} += {by}) ")?;
            block(f, body, depth)
        }
    }
}

impl Operator {
    /// The symbol, and how loosely it binds.
    fn syntax(self) -> (&'static str, u8) {
        match self {
            Self::Mul => ("*", 1),
            Self::Div => ("/", 1),
            Self::Rem => ("%", 1),
            Self::Add => ("+", 2),
            Self::Sub => ("-", 2),
            Self::Less => ("<", 3),
            Self::AtLeast => (">=", 3),
            Self::Equal => ("==", 4),
            Self::And => ("&&", 5),
            Self::Or => ("||", 6),
        }
    }
}

impl Expr {
    /// The expression, in parentheses if it binds more loosely than `allowed`.
    fn within(&self, allowed: u8) -> String {
        let looseness = match self {
            Self::Binary(operator, ..) => operator.syntax().1,
            Self::Select(..) => 7,
            _ => 0,
        };
        if looseness > allowed { format!("({self})") } else { self.to_string() }
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) if value.is_finite() => write!(f, "{value:?}f"),
            Self::Float(value) => write!(f, "__uint_as_float({:#x})", value.to_bits()),
            Self::Name(name) => f.write_str(name),
            Self::Call(function, args) => write!(f, "{function}({})", join(args, ", ")),
            Self::Template(name, parameters) => write!(f, "{name}<{}>", join(parameters, ", ")),
            Self::Member(object, member) => write!(f, "{}.{member}", object.within(0)),
            Self::Scoped(scope, member) => write!(f, "{scope}::{member}"),
            Self::Index(array, index) => write!(f, "{}[{index}]", array.within(0)),
            Self::Binary(operator, a, b) => {
                let (symbol, looseness) = operator.syntax();
                write!(f, "{} {symbol} {}", a.within(looseness), b.within(looseness - 1))
            }
            Self::Select(condition, yes, no) => {
                write!(f, "{} ? {} : {no}", condition.within(6), yes.within(6))
            }
            Self::List(items) => write!(f, "{{{}}}", join(items, ", ")),
            Self::OfRow(result) => write!(f, "[&](wf::Index row) {{ return {result}; }}"),
        }
    }
}
