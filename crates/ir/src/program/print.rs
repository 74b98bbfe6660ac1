//! The text form of a program.

use std::fmt;

use super::{Loop, Program, Rule, Statement, ValueId, View};
use crate::join;

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for input in self.inputs.values() {
            let kind = if input.is_weight { "weight" } else { "input" };
            writeln!(f, "{kind} {:?} {}", input.name, self.declare(input.value))?;
        }
        for (id, rule) in self.gradient_rules.iter() {
            writeln!(
                f,
                "{id} of {}, given the gradient {} {{",
                join(&rule.parameters, ", "),
                rule.cotangent
            )?;
            self.print_body(f, &rule.body, "  ")?;
            writeln!(f, "}} {}", join(&rule.gradients, ", "))?;
        }
        self.print_body(f, &self.body, "")?;
        self.outputs.values().try_for_each(|output| writeln!(f, "output {:?} {}", output.name, output.value))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "at least {least}"),
            Self::AtMost(most) => write!(f, "at most {most}"),
            Self::MultipleOf(factor) => write!(f, "a multiple of {factor}"),
        }
    }
}

impl Program {
    fn declare(&self, value: ValueId) -> String {
        format!("{value}: {}", self.ty(value).show(&self.sizes))
    }

    fn show_view(&self, view: &View) -> String {
        match view {
            View::Reindex { index, .. } => {
                format!("view [{}] of", join(index.iter().map(|index| index.show(&self.sizes)), ", "))
            }
            View::Stack => "stack".into(),
            View::Join(_) => "join".into(),
            View::Positions(_) => "positions".into(),
        }
    }

    fn print_body(&self, f: &mut fmt::Formatter<'_>, body: &[Statement], indent: &str) -> fmt::Result {
        for statement in body {
            let (result, operation, args): (_, _, &[_]) = match statement {
                Statement::Tensor { result, op, args } => (result, op.to_string(), args),
                Statement::View { result, view, args } => (result, self.show_view(view), args),
                Statement::Lookup { result, list, index, .. } => (result, "look up".into(), &[*list, *index]),
                Statement::ListReduction { result, reduction, args } => (result, reduction.to_string(), args),
                Statement::Loop(looped) => {
                    self.print_loop(f, looped, indent)?;
                    continue;
                }
            };
            let line = format!("{} = {operation} {}", self.declare(*result), join(args, ", "));
            match &self.values[*result].label.name {
                Some(name) => writeln!(f, "{indent}{}  # {name:?}", line.trim_end())?,
                None => writeln!(f, "{indent}{}", line.trim_end())?,
            }
        }
        Ok(())
    }

    fn print_loop(&self, f: &mut fmt::Formatter<'_>, looped: &Loop, indent: &str) -> fmt::Result {
        let kind = match looped.carries[..] {
            _ if looped.is_checkpointed => "checkpointed scan",
            [] => "map",
            _ => "scan",
        };
        let dilation =
            if looped.dilation > 1 { format!(" dilated by {}", looped.dilation) } else { String::new() };
        writeln!(f, "{indent}{kind} over {}{dilation} {{", looped.extent.show(&self.sizes))?;
        for read in &looped.reads {
            writeln!(f, "{indent}  {} = each of {}", self.declare(read.element), read.list)?;
        }
        for carry in &looped.carries {
            writeln!(
                f,
                "{indent}  {} = {} at first, then {}",
                self.declare(carry.current),
                carry.initial,
                carry.next
            )?;
        }
        self.print_body(f, &looped.body, &format!("{indent}  "))?;
        let lasts = looped.carries.iter().map(|carry| format!("{} = last {}", carry.last, carry.next));
        let lists = looped.results.iter().map(|result| format!("{} = all {}", result.list, result.element));
        writeln!(f, "{indent}}} {}", join(lasts.chain(lists), ", "))
    }
}
