//! A benchmark's page of Markdown, which several runs fill, each with the sections that it measured.
//! `benches/torch/pages.py` keeps the pages of the Python benchmarks by the same rules.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};

const HEADING: &str = "\n## ";

pub struct Page {
    pub path: PathBuf,
    /// The title, and all else before the first section.
    pub introduction: &'static str,
}

impl Page {
    /// Replaces the section under this heading, or adds it at the end, and says whether it did.
    /// A section never gives way to one with fewer rows, such as a filter leaves.
    pub fn update(&self, heading: &str, body: &str) -> Result<bool> {
        let path = self.path.display();
        let text = match std::fs::read_to_string(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text.with_context(|| format!("cannot read {path}"))?,
        };
        let new = format!("{heading}\n\n{body}");
        let mut sections: Vec<_> = text.split(HEADING).skip(1).collect();
        match sections.iter_mut().find(|section| section.lines().next() == Some(heading)) {
            Some(old) if count_rows(old) > count_rows(&new) => {
                eprintln!(
                    "{path} keeps \"{heading}\", which has more rows; delete that section to replace it"
                );
                return Ok(false);
            }
            Some(old) => *old = &new,
            None => sections.push(&new),
        }
        sections.insert(0, self.introduction);
        std::fs::write(&self.path, sections.join(HEADING)).with_context(|| format!("cannot write {path}"))?;
        Ok(true)
    }
}

fn count_rows(section: &str) -> usize {
    section.lines().filter(|line| line.starts_with('|')).count()
}
