//! Reads a file of the prelude as a list of declarations, so that a plan can take just those that it calls.
//!
//! This is no C++ parser. It relies on how these files are written: each starts with a comment and a blank line, each
//! declaration starts on a line of its own below its comment, and each function is marked `WF`.

/// A file, without its opening comment.
pub(super) struct File<'t> {
    pub heading: Vec<&'t str>,
    pub declarations: Vec<Declaration<'t>>,
}

/// A type, function, constant or macro, or a member of a struct.
pub(super) struct Declaration<'t> {
    pub follows_blank_line: bool,
    /// With its comment. Of a struct with `members`, only those up to its opening brace.
    pub lines: Vec<&'t str>,
    pub trigger: Trigger<'t>,
    pub members: Vec<Self>,
}

/// What makes a declaration necessary.
#[derive(Debug, PartialEq)]
pub(super) enum Trigger<'t> {
    /// It is an operator or a field, which is used without being named.
    Always,
    Called(&'t str),
    /// Any of these names.
    Mentioned(Vec<&'t str>),
}

/// One parameter of a template.
pub(super) struct TemplateParameter<'t> {
    /// `class`, `int`, `bool` or an enum.
    pub kind: &'t str,
    pub name: &'t str,
}

impl<'t> File<'t> {
    pub fn read(text: &'t str) -> Self {
        let lines = Vec::from_iter(text.lines());
        let (heading, rest) = lines.split_at(lines.iter().position(|line| line.is_empty()).unwrap_or(0));
        Self { heading: heading.into(), declarations: declarations(rest, false) }
    }
}

fn declarations<'t>(mut lines: &[&'t str], are_members: bool) -> Vec<Declaration<'t>> {
    let mut found = Vec::new();
    while let Some(start) = lines.iter().position(|line| !line.is_empty()) {
        let own;
        (own, lines) = lines[start..].split_at(length(&lines[start..]));
        let opening = own.iter().position(|line| line.contains("struct ") && line.ends_with('{'));
        let opening = opening.filter(|_| !are_members && own.ends_with(&["};"]));
        let head = opening.map_or(own, |opening| &own[..=opening]);
        found.push(Declaration {
            follows_blank_line: start > 0,
            lines: head.into(),
            trigger: trigger(head, are_members),
            members: opening.map(|_| declarations(&own[head.len()..own.len() - 1], true)).unwrap_or_default(),
        });
    }
    found
}

/// The lines of the first declaration.
fn length(lines: &[&str]) -> usize {
    let (mut depth, mut is_macro) = (0, false);
    let ends = |line: &&str| {
        let code = without_comment(line).trim_end();
        is_macro |= depth == 0 && (code.starts_with("#define") || code.starts_with("WF_"));
        depth += code.matches(['{', '(']).count() as i32 - code.matches(['}', ')']).count() as i32;
        if is_macro { !code.ends_with('\\') } else { depth == 0 && code.ends_with([';', '}']) }
    };
    lines.iter().position(ends).map_or(lines.len(), |last| last + 1)
}

fn trigger<'t>(lines: &[&'t str], is_member: bool) -> Trigger<'t> {
    let is_template_head =
        |code: &str| code.trim_start().starts_with("template") && code.ends_with(['>', ',']);
    let mut code = lines.iter().map(|line| without_comment(line)).filter(|code| !code.trim().is_empty());
    let first =
        code.find(|&code| !is_template_head(code) && !code.trim_start().starts_with("class ")).unwrap_or("");
    let after = |keyword: &str| Some(first.split_once(keyword)?.1);
    let first_name = |text: &'t str| Trigger::Mentioned(Vec::from_iter(words(text).take(1)));
    let last_name_before = |text: &'t str, end: &str| words(text.split_once(end)?.0).last();
    if first.split('{').next().is_some_and(|head| head.contains("operator")) {
        Trigger::Always
    } else if let Some(name) = after("#define ") {
        first_name(name)
    } else if first.starts_with("WF_") {
        // A macro defines the function that it is given first, or one for that type.
        first_name(after("(").unwrap_or(""))
    } else if let Some(rest) = after("struct ").or(after("using ")).filter(|_| !is_member) {
        first_name(rest)
    } else if let Some(name) = after("WF ").and_then(|rest| last_name_before(rest, "(")) {
        // A constructor has its struct's name, and a capital.
        if name.starts_with(char::is_uppercase) { Trigger::Always } else { Trigger::Called(name) }
    } else if is_member {
        Trigger::Always
    } else if let Some(rest) = after("enum ") {
        Trigger::Mentioned(words(rest).collect())
    } else {
        Trigger::Mentioned(Vec::from_iter(last_name_before(first, "=").or(last_name_before(first, "[]"))))
    }
}

impl<'t> Declaration<'t> {
    pub fn is_named(&self, name: &str) -> bool {
        match &self.trigger {
            Trigger::Always => false,
            Trigger::Called(own) => *own == name,
            Trigger::Mentioned(own) => own.contains(&name),
        }
    }

    /// Empty unless it is a template.
    pub fn template_parameters(&self) -> Vec<TemplateParameter<'t>> {
        let code = self.lines.iter().map(|line| without_comment(line).trim()).filter(|code| !code.is_empty());
        let list = code.take(1).filter_map(|first| first.strip_prefix("template <")).next().unwrap_or("");
        // Only types have defaults with brackets, and nothing that is labelled follows them.
        let parameters = list.split(['<', '>']).next().unwrap_or("").split(',').filter_map(|parameter| {
            let mut parts = words(parameter);
            Some(TemplateParameter { kind: parts.next()?, name: parts.next()? })
        });
        parameters.collect()
    }
}

pub(super) fn without_comment(line: &str) -> &str {
    line.split_once("//").map_or(line, |(code, _)| code)
}

pub(super) fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter| !is_in_word(letter)).filter(|word| !word.is_empty())
}
