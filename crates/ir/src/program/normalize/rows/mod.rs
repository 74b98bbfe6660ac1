//! Makes a cell's values plain rows wherever their shapes were only spelling.
//!
//! ```text
//! carry s: [2, n]                               carry h: [n], c: [n]
//! g = reshape(matmul(s[0], U), [n, 4])    =>    g = matmul(h, U with its columns in another order)
//! i = g[.., 0]                                  i = g[0..n]
//! next s = stack(h', c')                        next h = h', next c = c'
//! ```
//!
//! A view is then no operation: it only says which elements its users *demand* of its source. Each other value gets a
//! *division*: the order in which its elements are computed, so that all demands are slices, and the *parts* that are
//! computed apart. Those make demands on its arguments in turn, until they reach weights, inputs or a join.
//!
//! Tensors with several rows that mean something, such as a matrix of state, *stay* as they are.

mod demands;
mod division;
mod recipe;
mod shapes;
mod write;

use self::demands::Divisions;
use self::shapes::Shapes;
use super::Ends;
use super::editor::Editor;
use crate::Op;
use crate::program::{Loop, Statement};

/// How often the analysis may start again after it has found values that must stay.
const MOST_ATTEMPTS: usize = 6;

pub(super) fn rewrite(editor: &mut Editor, looped: &mut Loop, ends: &mut Ends) {
    let is_spelled = |statement: &Statement| {
        matches!(statement, Statement::Tensor { result, op, .. } if !editor.is_weight(*result)
            && (matches!(op, Op::Rearrange(_) | Op::Concat) || editor.shape(*result).0.len() > 1))
    };
    if !looped.body.iter().any(is_spelled) {
        return;
    }
    let mut shapes = Shapes::new(editor, looped);
    for _ in 0..MOST_ATTEMPTS {
        match Divisions::new(editor, looped, &shapes) {
            Ok(divisions) => return write::write(editor, looped, &shapes, &divisions, ends),
            Err(failed) => shapes.keep(editor, looped, failed),
        }
    }
}
