//! Identifiers made from users' text, which must never become code.

use std::collections::{HashMap, HashSet};

const LONGEST_NAME: usize = 40;

/// Lower-case words that mean something to the compiler or the printer.
const RESERVED: &str = "alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t \
    char16_t char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit \
    continue decltype default defined delete do double dynamic_cast else enum explicit export extern false float for \
    friend goto if inline int linux long mutable namespace new noexcept not not_eq nth nullptr offsetof operator or or_eq \
    private protected public register reinterpret_cast requires restrict return row short signed sizeof static \
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename typeof \
    uint4 union unix unsigned using va_arg va_copy va_end va_start virtual void volatile wchar_t wf while xor xor_eq";

/// The text as lower-case ASCII words joined by underscores, so it is no macro and no built-in variable.
pub(crate) fn identifier(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name = words.collect::<Vec<_>>().join("_").to_ascii_lowercase();
    name.truncate(LONGEST_NAME);
    let name = name.trim_end_matches('_');
    if name.starts_with(|c: char| c.is_ascii_alphabetic()) { name.into() } else { format!("v{name}") }
}

/// The names of one kernel. That of a variable is free again once its block has ended.
#[derive(Clone, Debug, Default)]
pub(crate) struct Names {
    /// The variables of the open blocks, in the order of their declarations.
    declared: Vec<String>,
    /// Those and the parameters.
    in_scope: HashSet<String>,
    ever_used: HashSet<String>,
    /// For each stem, how many of its numbered names are known to be in scope, and to have been used.
    in_scope_counts: HashMap<String, usize>,
    ever_used_counts: HashMap<String, usize>,
}

impl Names {
    pub fn variable(&mut self, hint: &str) -> String {
        let name = first_free(hint, &self.in_scope, &mut self.in_scope_counts);
        let name = self.take(name);
        self.declared.push_mut(name).clone()
    }

    /// A parameter is in scope everywhere, also in the blocks that have ended.
    pub fn parameter(&mut self, hint: &str) -> String {
        let name = first_free(hint, &self.ever_used, &mut self.ever_used_counts);
        self.take(name)
    }

    fn take(&mut self, name: String) -> String {
        self.in_scope.insert(name.clone());
        self.ever_used.insert(name.clone());
        name
    }

    pub fn into_all(self) -> HashSet<String> {
        self.ever_used
    }

    /// What [`end_block`](Self::end_block) returns to.
    pub fn begin_block(&self) -> usize {
        self.declared.len()
    }

    pub fn end_block(&mut self, outer: usize) {
        self.declared.drain(outer..).for_each(|name| _ = self.in_scope.remove(&name));
        self.in_scope_counts.clear();
    }
}

fn first_free(hint: &str, taken: &HashSet<String>, counts: &mut HashMap<String, usize>) -> String {
    let stem = identifier(hint);
    let count = counts.entry(stem.clone()).or_default();
    loop {
        *count += 1;
        let name = if *count == 1 { stem.clone() } else { format!("{stem}_{count}") };
        if !taken.contains(&name) && RESERVED.split_whitespace().all(|word| word != name) {
            return name;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_gives_a_distinct_harmless_name() {
        let mut names = Names::default();
        let texts = [
            "forget gate",
            "Forget-Gate",
            "for",
            "__syncthreads()",
            "*/ x; /*",
            "2nd",
            "門",
            "",
            "threadIdx",
        ];
        let expected =
            ["forget_gate", "forget_gate_2", "for_2", "syncthreads", "x", "v2nd", "v", "v_2", "threadidx"];
        assert_eq!(texts.map(|text| names.variable(text)), expected);
    }

    #[test]
    fn a_name_is_reused_only_where_nothing_else_can_have_it() {
        let mut names = Names::default();
        let outer = names.begin_block();
        assert_eq!([names.variable("t"), names.variable("x")], ["t", "x"]);
        names.end_block(outer);
        assert_eq!([names.variable("t"), names.parameter("x"), names.variable("x_2")], ["t", "x_2", "x_2_2"]);
    }
}
