//! Finds the scans that are linear in a matrix of state, and gives each such state a scan of its own.
//!
//! ```text
//! scan over t:                                 map over t:   g = softplus(x)
//!   S = S * exp(softplus(x))                   scan over t:  S, o = matrix step(S, q, k, v, g, beta)
//!   S = S + outer(k, beta * (v - k @ S))  =>   map over t:   y = o * gate
//!   y = (q @ S) * gate
//! ```
//!
//! The new scan is one [operation](wavefold_ir::MatrixStep), whatever the spelling was. It is made before
//! differentiation, so its adjoint is one operation too, and all other work is differentiated like any. The chunked
//! generator runs both. The planner sees the result as an alternative to the program as it was written.
//!
//! | Module | Does |
//! |---|---|
//! | `editor` | answers questions about a loop's body, and adds statements to it |
//! | `update` | puts all that touches the state into the tile IR, and tells its axes apart |
//! | `products` | multiplies and divides the values that the state does not affect |
//! | `algebra` | says what happens to the state in a step, as a list of scalings and writes |
//! | `sub_steps` | cuts that list into steps of the general form |
//! | `operands` | computes their operands, and what the cell wanted from their readings |
//! | `fission` | makes loops of the work before the state, the state, and the work after it |
//! | `rows` | says which work a kernel can do as it loads or stores a head's row |
//! | `absorb` | moves such work back into the state's nest, after lowering |
//! | `alternatives` | attaches the schedules to that of the program as it was written |
//! | `reasons` | tells users why a matrix got no such schedule |

mod absorb;
mod algebra;
mod alternatives;
mod editor;
mod fission;
mod operands;
mod products;
mod reasons;
pub(crate) mod rows;
mod sub_steps;
mod update;

pub use alternatives::with_alternatives;
pub(crate) use reasons::reason_against_chunks;
use wavefold_ir::program::{Loop, Program, Statement};
use wavefold_ir::{Extent, Verify};

use self::editor::Editor;
use self::update::Update;
use crate::context::FEWEST_STEPS;

/// Longer bodies are left alone, which bounds the depth of the searches through them.
const MOST_STATEMENTS: usize = 1024;

/// The same function with a scan of its own for each linear matrix state. None if it has no such state.
pub fn separate_matrix_states(program: &Program) -> Option<Program> {
    (!program.is_gradient).then_some(())?;
    let mut separated = Program { body: Vec::new(), ..program.clone() };
    let mut found = 0;
    separated.body = in_body(&mut separated, &program.body, &mut found);
    (found > 0).then(|| separated.verified_after("separate_matrix_states"))
}

fn in_body(program: &mut Program, body: &[Statement], found: &mut usize) -> Vec<Statement> {
    let mut statements = Vec::new();
    for statement in body {
        let Statement::Loop(looped) = statement else {
            statements.push(statement.clone());
            continue;
        };
        match (0..looped.carries.len()).find_map(|carry| separate(program, looped, carry)) {
            Some(parts) => {
                *found += 1;
                // The other carries may be matrix states too.
                statements.extend(in_body(program, &parts, found));
            }
            None => {
                let body = in_body(program, &looped.body, found);
                statements.push(Statement::Loop(Loop { body, ..looped.clone() }));
            }
        }
    }
    statements
}

/// What replaces a loop, if this one of its carries is a linear matrix state.
fn separate(program: &mut Program, looped: &Loop, carry: usize) -> Option<Vec<Statement>> {
    let is_flat = |it: &Statement| matches!(it, Statement::Tensor { .. } | Statement::Lookup { .. });
    let is_plain = looped.dilation == 1
        && !looped.is_checkpointed
        && !looped.is_matrix_scan()
        && !matches!(looped.extent, Extent::Fixed(..FEWEST_STEPS))
        && looped.body.len() <= MOST_STATEMENTS
        && looped.body.iter().all(is_flat)
        && looped.carries.iter().all(|it| program.ty(it.current).lists.is_empty());
    (is_plain && update::may_be_matrix(program.ty(looped.carries[carry].current))).then_some(())?;

    let mut editor = Editor::new(program, looped, carry);
    let update = Update::new(&editor)?;
    let separated = update.roles().into_iter().find_map(|roles| {
        let history = algebra::History::of(&mut editor, &update, &roles)?;
        let steps = sub_steps::SubSteps::new(&mut editor, &history, &update.wanted)?;
        Some(operands::Separated::new(&mut editor, &update, &roles, &steps))
    })?;
    Some(fission::split(editor, &separated))
}
