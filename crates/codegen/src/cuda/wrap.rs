//! Breaks long lines of generated code and of its comments.

const WIDTH: usize = 120;
/// A break any sooner would leave a line nearly empty.
const SHORTEST_PART: usize = 24;
const CONTINUATION_INDENT: usize = 4;

/// A statement at an indent, broken between arguments where the fewest brackets are open.
pub(super) fn code(statement: &str, indent: usize) -> String {
    let (breaks, mut text, mut start) = (breaks(statement), String::new(), 0);
    loop {
        let indent = indent + if start > 0 { CONTINUATION_INDENT } else { 0 };
        let end = start + WIDTH.saturating_sub(indent);
        let possible = || breaks.iter().filter(|(at, _)| *at >= start + SHORTEST_PART);
        let fitting = possible().filter(|(at, _)| *at <= end).rev().min_by_key(|(_, depth)| depth);
        let at = fitting.or(possible().next()).filter(|_| statement.len() > end);
        let at = at.map_or(statement.len(), |&(at, _)| at);
        text += &format!("{:indent$}{}\n", "", statement[start..at].trim_end());
        if at == statement.len() {
            return text;
        }
        start = at;
    }
}

/// Where a new line may start, and how many brackets are open there. Comparisons have spaces, and templates none.
fn breaks(statement: &str) -> Vec<(usize, usize)> {
    let (mut breaks, mut depth) = (Vec::new(), 0usize);
    for (at, pair) in (1..).zip(statement.as_bytes().windows(2)) {
        match *pair {
            [b',' | b'?', b' '] => breaks.push((at + 1, depth)),
            [b' ', b'<' | b'>'] => {}
            [before, b'(' | b'[' | b'{' | b'<'] => {
                breaks.extend((before == b'>').then_some((at + 1, depth)));
                depth += 1;
            }
            [_, b')' | b']' | b'}' | b'>'] => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    breaks
}

/// Some sentences as comment lines at an indent.
pub(super) fn comment(text: &str, indent: usize) -> String {
    let (start, mut lines) = (format!("{:indent$}//", ""), Vec::<String>::new());
    for word in text.split_whitespace() {
        if lines.last().is_none_or(|line| line.len() + word.len() >= WIDTH) {
            lines.push(start.clone());
        }
        lines.last_mut().expect("one was there or has been added").extend([" ", word]);
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_call_breaks_between_its_outermost_arguments() {
        let [a, b] = ["a", "b"].map(|letter| format!("inner<{0}, {0}>(x < 1, y)", letter.repeat(30)));
        assert_eq!(code(&format!("outer({a}, {b});"), 2), format!("  outer({a},\n      {b});\n"));
        assert_eq!(code("f(x, y);", 2), "  f(x, y);\n");
        assert_eq!(code(&"x".repeat(200), 0), "x".repeat(200) + "\n");
    }
}
