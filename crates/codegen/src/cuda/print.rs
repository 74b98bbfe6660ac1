//! Kernels as CUDA C++.

use wavefold_ir::join;

use super::expr::{Expr, Operator};
use super::kernel::{Blocks, Kernel, Statement};
use super::prelude::Excerpt;
use super::wrap;

const INDENT: usize = 2;

pub(super) struct Printer<'p> {
    /// Has the names of templates' parameters.
    pub prelude: &'p Excerpt<'p>,
}

impl Printer<'_> {
    pub fn kernel(&self, kernel: &Kernel) -> String {
        let parameters = join(kernel.parameters.iter().map(|(_, ty, name)| format!("{ty} {name}")), ", ");
        let Kernel { name, blocks: Blocks { threads, together, .. }, .. } = kernel;
        [
            wrap::comment(&kernel.about, 0),
            wrap::comment(&kernel.ownership, 0),
            format!("extern \"C\" __global__ void __launch_bounds__({threads}, {together})\n"),
            wrap::code(&format!("{name}({parameters}) {{"), 0),
            self.block(&kernel.body, INDENT),
            "}\n".into(),
        ]
        .concat()
    }

    fn block(&self, body: &[Statement], indent: usize) -> String {
        let statements = body.iter().enumerate().map(|(position, statement)| {
            let gap = if position > 0 && matches!(statement, Statement::Comment(_)) { "\n" } else { "" };
            format!("{gap}{}", self.statement("", statement, indent))
        });
        statements.collect()
    }

    /// `before` starts its first line.
    fn statement(&self, before: &str, statement: &Statement, indent: usize) -> String {
        let line = |text: String| wrap::code(&format!("{before}{text}"), indent);
        let (inside, close) = (|body| self.block(body, indent + INDENT), wrap::code("}", indent));
        match statement {
            Statement::Comment(text) => wrap::comment(text, indent),
            Statement::Alias { name, ty } => line(format!("using {name} = {};", self.expr(ty))),
            Statement::Let { ty, name, value, is_mutable } => {
                let constness = if *is_mutable { "" } else { "const " };
                line(format!("{constness}{} {name} = {};", self.expr(ty), self.expr(value)))
            }
            Statement::Array { ty, name, lengths } => {
                let lengths = join(lengths.iter().map(|length| format!("[{length}]")), "");
                line(format!("{} {name}{lengths};", self.expr(ty)))
            }
            Statement::Loop { head, body } => match &body[..] {
                [inner @ Statement::Loop { .. }] => {
                    self.statement(&format!("{before}{} ", self.expr(head)), inner, indent)
                }
                [single @ (Statement::Assign(..) | Statement::Do(_))] => {
                    let joined = self.statement(&format!("{before}{} ", self.expr(head)), single, indent);
                    if joined.lines().count() == 1 { joined } else { line(self.expr(head)) + &inside(body) }
                }
                _ => [line(format!("{} {{", self.expr(head))), inside(body), close].concat(),
            },
            Statement::Callback { function, args, parameter, attribute, body } => {
                let args = join(args.iter().map(|arg| self.expr(arg) + ", "), "");
                let head =
                    format!("{}({args}[&](int {parameter}) {} {{", self.expr(function), self.expr(attribute));
                [line(head), inside(body), wrap::code("});", indent)].concat()
            }
            Statement::Assign(target, value) => {
                line(format!("{} = {};", self.expr(target), self.expr(value)))
            }
            Statement::Do(effect) => line(format!("{};", self.expr(effect))),
            Statement::Return => line("return;".into()),
            Statement::If { condition, then, otherwise } => {
                let test = format!("if ({}) ", self.expr(condition));
                let rest = match (&then[..], &otherwise[..]) {
                    ([single @ (Statement::Return | Statement::Do(_))], []) if before.is_empty() => {
                        return self.statement(&test, single, indent);
                    }
                    (_, []) => close,
                    (_, [chained @ Statement::If { .. }]) => self.statement("} else ", chained, indent),
                    (_, rest) => [wrap::code("} else {", indent), inside(rest), close].concat(),
                };
                [line(test + "{"), inside(then), rest].concat()
            }
            Statement::For { ty, name, range, unrolled, body } => {
                let [from, to, by] = range;
                let goes_on = Expr::Name(name.clone()).less(to);
                let [ty, from, goes_on, by] = [ty, from, &goes_on, by].map(|expr| self.expr(expr));
                let head = format!("for ({ty} {name} = {from}; {goes_on}; {name} += {by}) {{");
                [line(format!("#pragma unroll {unrolled}")), line(head), inside(body), close].concat()
            }
        }
    }

    fn expr(&self, expr: &Expr) -> String {
        let list = |items: &[Expr]| join(items.iter().map(|item| self.expr(item)), ", ");
        match expr {
            Expr::Int(value) => value.to_string(),
            Expr::Float(value) if value.is_finite() => format!("{value:?}f"),
            Expr::Float(value) => format!("__uint_as_float({:#x})", value.to_bits()),
            Expr::Name(name) => name.clone(),
            Expr::Call(function, args) => format!("{}({})", self.expr(function), list(args)),
            Expr::Template(template, args) => {
                format!("{}<{}>", self.expr(template), self.labelled(template, args))
            }
            Expr::Member(object, member) => format!("{}.{member}", self.within(object, 0)),
            Expr::Scoped(scope, member) => format!("{}::{member}", self.expr(scope)),
            Expr::Index(array, index) => format!("{}[{}]", self.within(array, 0), self.expr(index)),
            Expr::Binary(operator, a, b) => {
                let (symbol, looseness) = operator.syntax();
                format!("{} {symbol} {}", self.within(a, looseness), self.within(b, looseness - 1))
            }
            Expr::Select(condition, yes, no) => {
                format!("{} ? {} : {}", self.within(condition, 6), self.within(yes, 6), self.expr(no))
            }
            Expr::List(items) => format!("{{{}}}", list(items)),
            Expr::Lambda(name, result) => format!("[&](int {name}) {{ return {}; }}", self.expr(result)),
            Expr::OfRow(result) => format!("[&](wf::Index row) {{ return {}; }}", self.expr(result)),
        }
    }

    /// The arguments of a template, each literal after the name of its parameter.
    fn labelled(&self, template: &Expr, args: &[Expr]) -> String {
        let labels = self.prelude.labels(template, args).unwrap_or_default();
        let args = args.iter().enumerate().map(|(position, arg)| {
            match arg.literal_type().and(labels.get(position)) {
                Some(label) => format!("/*{label}=*/{}", self.expr(arg)),
                None => self.expr(arg),
            }
        });
        join(args, ", ")
    }

    /// The expression, in parentheses if it binds more loosely than `allowed`.
    fn within(&self, expr: &Expr, allowed: u8) -> String {
        let looseness = match expr {
            Expr::Binary(operator, ..) => operator.syntax().1,
            Expr::Select(..) => 7,
            _ => 0,
        };
        if looseness > allowed { format!("({})", self.expr(expr)) } else { self.expr(expr) }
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
