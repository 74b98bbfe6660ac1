//! Text as HTML, and generated CUDA as HTML whose tokens have classes.

const KEYWORDS: &str = "alignas asm auto bool break case char const constexpr continue default do double else enum \
    extern false float for if inline int long namespace nullptr operator reinterpret_cast return short sizeof static \
    static_assert static_cast struct switch template true typename union unsigned using void volatile while";
const BUILT_INS: [&str; 4] = ["threadIdx", "blockIdx", "blockDim", "gridDim"];

/// Any text, as it must be written between tags or within an attribute's double quotes.
pub(super) fn escape(text: &str) -> String {
    let mut html = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '&' => html.push_str("&amp;"),
            '<' => html.push_str("&lt;"),
            '>' => html.push_str("&gt;"),
            '"' => html.push_str("&quot;"),
            _ if letter.is_control() && letter != '\n' => html.extend(letter.escape_default()),
            _ => html.push(letter),
        }
    }
    html
}

pub(super) fn highlight(mut source: &str) -> String {
    let mut html = String::new();
    while !source.is_empty() {
        let (length, class) = first_token(source);
        let (token, rest) = source.split_at(length);
        html += &match class {
            Some(class) => format!("<i class=\"{class}\">{}</i>", escape(token)),
            None => escape(token),
        };
        source = rest;
    }
    html
}

/// The length, which is not 0, and the class of the token that starts `source`.
fn first_token(source: &str) -> (usize, Option<&'static str>) {
    let until = |is_past: &dyn Fn(char) -> bool| source.find(is_past).unwrap_or(source.len());
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    match source.as_bytes() {
        [b'/', b'/', ..] => (until(&|letter| letter == '\n'), Some("comment")),
        [b'/', b'*', ..] => (source.find("*/").map_or(source.len(), |end| end + 2), Some("comment")),
        [b'#', ..] => (until(&|letter| letter == '\n'), Some("special")),
        [b'"', rest @ ..] => {
            let mut is_escaped = false;
            let end = rest.iter().position(|&byte| {
                let ends = byte == b'\n' || (byte == b'"' && !is_escaped);
                is_escaped = byte == b'\\' && !is_escaped;
                ends
            });
            (end.map_or(source.len(), |end| end + 2), Some("string"))
        }
        [b'0'..=b'9', ..] => (until(&|letter| !is_in_word(letter) && letter != '.'), Some("number")),
        _ => match &source[..until(&|letter| !is_in_word(letter))] {
            "" => (source.ceil_char_boundary(1), None),
            word if KEYWORDS.split(' ').any(|keyword| keyword == word) => (word.len(), Some("keyword")),
            word if word.starts_with("__") || BUILT_INS.contains(&word) => (word.len(), Some("special")),
            word => (word.len(), None),
        },
    }
}
