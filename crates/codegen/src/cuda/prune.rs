//! Removes the constants that a generator named in case they were needed.

use std::collections::HashSet;

use super::expr::Expr;
use super::kernel::Statement;

pub(crate) fn remove_unused_constants(body: &mut Vec<Statement>) {
    prune(body, &mut HashSet::new());
}

/// Walks backwards, so that `used` holds every name that a later statement mentions and none has declared.
fn prune(body: &mut Vec<Statement>, used: &mut HashSet<String>) {
    body.reverse();
    body.retain_mut(|statement| {
        let mentioned = match statement {
            Statement::Let { name, is_mutable: false, .. } if !used.contains(name) => return false,
            Statement::Let { name, value, .. } => {
                used.remove(name);
                vec![&*value]
            }
            Statement::Do(value) => vec![&*value],
            Statement::Assign(target, value) => vec![&*target, value],
            Statement::If { condition, then, otherwise } => {
                prune(then, used);
                prune(otherwise, used);
                vec![&*condition]
            }
            Statement::For { name, range, body, .. } => {
                prune(body, used);
                used.remove(name);
                range.iter().collect()
            }
            Statement::Loop { head, body } => {
                prune(body, used);
                vec![&*head]
            }
            Statement::Callback { args, body, .. } => {
                prune(body, used);
                args.iter().collect()
            }
            Statement::Comment(_) | Statement::Array { .. } | Statement::Alias { .. } | Statement::Return => {
                Vec::new()
            }
        };
        mentioned.into_iter().for_each(|expr| note(expr, used));
        true
    });
    body.reverse();
}

fn note(expr: &Expr, used: &mut HashSet<String>) {
    if let Expr::Name(name) = expr {
        used.insert(name.clone());
    }
    expr.parts().into_iter().for_each(|part| note(part, used));
}
