//! The normal form: rewrites a program so that cells with equal mathematics look alike, however they were spelled.
//!
//! It comes before differentiation, so a backward pass is made from it too. Each pass takes one loop, and leaves alone
//! what is normal already. A *weight* is here any value that is made of weights and constants alone. Work on weights
//! stays where the passes put it, for later ones to move out of the call.

mod activations;
mod contractions;
mod editor;
mod fission;
mod flow;
mod gates;
mod guards;
mod heads;
mod interchange;
mod matrices;
mod operands;
mod rows;
mod selection;
mod stacks;

use self::editor::Editor;
use self::fission::Stacked;
use super::{Loop, Program, Statement};
use crate::Verify;

/// What takes the initial values of a loop's carries apart, and what puts their last values together.
#[derive(Default)]
struct Ends {
    before: Vec<Statement>,
    after: Vec<Statement>,
}

/// The same function in normal form. Its inputs and outputs keep their ids and types.
pub fn normalize(program: &Program) -> Program {
    // A gradient was made from the normal form, and has chosen what to save.
    if program.is_gradient {
        return program.clone();
    }
    let mut program = program.clone();
    let body = std::mem::take(&mut program.body);
    let mut editor = Editor::new(program);
    let body = interchange::batches_outermost(&mut editor, body);
    let stacked = Stacked::new(&editor.program, &body);
    let body = normalize_body(&mut editor, &stacked, body);
    Program { body, ..editor.program }.verified_after("normalize")
}

fn normalize_body(editor: &mut Editor, stacked: &Stacked, body: Vec<Statement>) -> Vec<Statement> {
    let mut normal = Vec::new();
    for statement in body {
        editor.note(&statement);
        match statement {
            Statement::Loop(looped) => normal.extend(normalize_loop(editor, stacked, looped)),
            other => normal.push(other),
        }
    }
    normal
}

fn normalize_loop(editor: &mut Editor, stacked: &Stacked, mut looped: Loop) -> Vec<Statement> {
    if looped.is_matrix_scan() {
        return vec![Statement::Loop(looped)];
    }
    looped.body = normalize_body(editor, stacked, std::mem::take(&mut looped.body));
    contractions::as_matmuls(editor, &mut looped);
    editor.rewrite(&mut looped, matrices::factor);
    let carries_tensors = looped.carries.iter().all(|carry| editor.ty(carry.current).lists.is_empty());
    if looped.carries.is_empty() || !carries_tensors {
        editor.rewrite(&mut looped, activations::by_name);
        return vec![Statement::Loop(looped)];
    }
    let mut ends = Ends::default();
    editor.rewrite(&mut looped, heads::as_blocks);
    stacks::unstack(editor, &mut looped, &mut ends);
    rows::rewrite(editor, &mut looped, &mut ends);
    editor.rewrite(&mut looped, activations::by_name);
    operands::distribute(editor, &mut looped);
    operands::merge_chains(editor, &mut looped);
    let mut loops = fission::split(editor, stacked, looped);
    loops.iter_mut().for_each(|looped| gates::join(editor, looped));
    ends.before.into_iter().chain(loops.into_iter().map(Statement::Loop)).chain(ends.after).collect()
}
