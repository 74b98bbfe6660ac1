//! Carries the tensors of a stack apart, if the cell only ever takes them out of it.
//!
//! ```text
//! carry s: [2, n, n]                        carry a: [n, n], b: [n, n]
//! next s = stack(f(s[0]), g(s[1]))    =>    next a = f(a), next b = g(b)
//! ```
//!
//! They keep their shapes. Those that can be plain rows are parted by the `rows` pass, in more cases than this.

use std::collections::HashMap;
use std::ops::Range;

use super::Ends;
use super::editor::Editor;
use super::flow::use_counts;
use super::selection::Selection;
use crate::program::{Carry, Loop, Statement, ValueId};
use crate::{Op, Shape};

/// One tensor of a stack.
struct Member {
    range: Range<usize>,
    carry: Carry,
}

pub(super) fn unstack(editor: &mut Editor, looped: &mut Loop, ends: &mut Ends) {
    let (uses, mut views) = (use_counts(looped), HashMap::<_, Vec<_>>::new());
    for (source, selection) in
        looped.body.iter().flat_map(Statement::results).filter_map(|it| editor.as_view(it))
    {
        views.entry(source).or_default().push(selection);
    }
    let mut stacks = HashMap::new();
    for old in std::mem::take(&mut looped.carries) {
        let only_views = views.get(&old.current).filter(|views| uses.get(&old.current) == Some(&views.len()));
        let Some(parts) = only_views.and_then(|views| parts(editor, &old, views)) else {
            looped.carries.push(old);
            continue;
        };
        editor.work_on(old.current);
        let members = Vec::from_iter(parts.into_iter().map(|(range, next)| {
            let initial =
                editor.take(old.initial, Selection::range(range.clone()), &editor.shape(next).clone());
            let [current, last] = [(); 2].map(|()| editor.define_like(next));
            Member { range, carry: Carry { initial, current, next, last } }
        }));
        ends.before.extend(editor.finish());
        let as_row = |member: &Member| editor.reshape(member.carry.last, &Shape(vec![member.range.len()]));
        let rows = Vec::from_iter(members.iter().map(as_row));
        let joined = editor.concat(&rows);
        editor.define_by_reshape(old.last, joined);
        ends.after.splice(0..0, editor.finish());
        looped.carries.extend(members.iter().map(|member| member.carry));
        stacks.insert(old.current, members);
    }
    if stacks.is_empty() {
        return;
    }
    editor.rewrite(looped, |editor, operation| {
        let (source, selection) = editor.as_view(operation.result)?;
        let Member { range, carry } = stacks.get(&source)?.iter().find(|it| holds(&it.range, &selection))?;
        let within = Selection::new(selection.start() - range.start, selection.runs().iter().copied());
        Some(editor.take(carry.current, within, &editor.shape(operation.result).clone()))
    });
}

/// Where each tensor of a carry lies and what it becomes, if some are matrices and each view takes from just one.
fn parts(editor: &Editor, carry: &Carry, views: &[Selection]) -> Option<Vec<(Range<usize>, ValueId)>> {
    let join = editor.without_reshapes(carry.next);
    let args = editor.args_of(join, &Op::Concat).filter(|_| editor.shape(join).rows() == 1)?;
    let parts = Vec::from_iter(args.iter().scan(0, |end, &arg| {
        let start = std::mem::replace(end, *end + editor.elements(arg));
        Some((start..*end, editor.without_reshapes(arg)))
    }));
    let has_matrix =
        parts.iter().any(|&(_, part)| editor.shape(part).rows().min(editor.shape(part).width()) > 1);
    let are_apart = views.iter().all(|view| parts.iter().any(|(range, _)| holds(range, view)));
    (has_matrix && are_apart).then_some(parts)
}

fn holds(range: &Range<usize>, selection: &Selection) -> bool {
    range.contains(&selection.start()) && range.contains(&selection.layout().position(selection.len() - 1))
}
