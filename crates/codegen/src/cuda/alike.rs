//! Finds the kernels that differ only in their names and comments, as those of repeated layers do.

use std::collections::HashMap;

use wavefold_ir::Arena;

use super::kernel::{Kernel, KernelId};
use super::prelude::Prelude;
use super::print::Printer;

/// For each kernel, the first that has the same code.
pub(crate) fn first_alike(prelude: &Prelude, kernels: &Arena<KernelId, Kernel>) -> Arena<KernelId, KernelId> {
    let prelude = prelude.excerpt(&Vec::from_iter(kernels.values()));
    let (printer, mut firsts) = (Printer { prelude: &prelude }, HashMap::new());
    let each = kernels.iter().map(|(id, kernel)| {
        let is_own = |word: &str| word == kernel.name || kernel.names.contains(word);
        *firsts.entry(anonymous(&printer.kernel(kernel), is_own)).or_insert(id)
    });
    each.collect()
}

/// The code without comments and line breaks, and with a number for each name of its own.
fn anonymous(code: &str, is_own: impl Fn(&str) -> bool) -> String {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let (mut result, mut numbers) = (String::new(), HashMap::new());
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    for piece in lines.flat_map(|line| line.split_inclusive(|c| !is_in_word(c))) {
        let word = piece.trim_end_matches(|c| !is_in_word(c));
        // A variable may be called like a member or a function of the prelude.
        if is_own(word) && !result.ends_with('.') && !result.ends_with("::") {
            let next = numbers.len();
            result += &format!("${} ", numbers.entry(word).or_insert(next));
        } else if !word.is_empty() {
            result += &format!("{word} ");
        }
        result += piece[word.len()..].trim();
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kernels_own_names_and_its_layout_are_ignored() {
        let of =
            |code| anonymous(code, |word| ["a", "b", "x", "exp", "tanh", "load", "store"].contains(&word));
        assert_eq!(of("// One.\nf(a, b) { a = b - a; }"), of("// Two.\nf(x,\n    a) {\n  x = a - x;\n}"));
        for (one, other) in [
            ("f(a, b) { a = b - a; }", "f(a, b) { a = a - b; }"),
            ("exp = wf::exp(a);", "tanh = wf::tanh(a);"),
            ("load = a.load(b);", "store = a.store(b);"),
            ("a = b * 12;", "a = b * 1 2;"),
        ] {
            assert_ne!(of(one), of(other));
        }
    }
}
