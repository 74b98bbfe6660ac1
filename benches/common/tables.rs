//! Tables as Markdown and CSV, and the figures in them.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result};

pub fn ms(ms: f64) -> String {
    if ms == 0.0 { "0".into() } else { format!("{ms:.4}") }
}

pub fn error(error: Option<f64>) -> String {
    error.map(|error| format!("{error:.1e}")).unwrap_or_default()
}

pub fn speed_up(factor: Option<f64>) -> String {
    factor.map(|factor| format!("{factor:.2}")).unwrap_or_default()
}

/// The geometric mean, with the number of rows, since a filter or a failure may have left some out.
pub fn mean<T>(speed_ups: &[(T, f64)]) -> String {
    let logarithms: f64 = speed_ups.iter().map(|(_, factor)| factor.ln()).sum();
    match speed_ups.len() {
        0 => String::new(),
        count => format!("{:.2} (n = {count})", (logarithms / count as f64).exp()),
    }
}

pub fn worst<T>(speed_ups: &[(T, f64)], name: impl Fn(&T) -> String) -> String {
    let least = speed_ups.iter().min_by(|(_, a), (_, b)| a.total_cmp(b));
    least.map(|(entry, factor)| format!("{factor:.2} at {}", name(entry))).unwrap_or_default()
}

/// A sentence about named speed-ups. Empty if there are none.
pub fn mean_and_worst(speed_ups: &[(impl Display, f64)]) -> String {
    if speed_ups.is_empty() {
        return String::new();
    }
    let worst = worst(speed_ups, ToString::to_string);
    format!("The mean speed-up is {}, and the worst is {worst}.", mean(speed_ups))
}

/// A table under its title and the conditions that it was measured in.
pub fn section(title: &str, conditions: &str, rows: &[Vec<String>]) -> String {
    format!("### {title}\n\n{conditions}.\n\n{}", markdown(rows))
}

/// The same for a table of means.
pub fn summary(title: &str, conditions: &str, rows: &[Vec<String>]) -> String {
    section(title, &format!("{conditions}. Means are geometric"), rows)
}

/// A table to follow the summary, from each shape's untuned time over its tuned time. Empty if none was tuned.
pub fn tuning(conditions: &str, ratios: &[(String, f64)]) -> String {
    let Some((name, largest)) = ratios.iter().max_by(|(_, a), (_, b)| a.total_cmp(b)) else {
        return String::new();
    };
    let rows = [vec!["Mean".into(), "Largest".into()], vec![mean(ratios), format!("{largest:.2} at {name}")]];
    format!("\n{}", summary("Untuned time over tuned time", conditions, &rows))
}

/// Leaves out each column that has only its header, such as a variant that was not timed.
pub fn without_empty_columns(rows: &[Vec<String>]) -> Vec<Vec<String>> {
    let is_filled = |&column: &usize| rows[1..].iter().any(|row| !row[column].is_empty());
    let filled: Vec<_> = (0..rows[0].len()).filter(is_filled).collect();
    rows.iter().map(|row| filled.iter().map(|&column| row[column].clone()).collect()).collect()
}

pub fn markdown(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).fold(3, usize::max);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let rule: Vec<_> = widths.iter().map(|&width| "-".repeat(width)).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    [&rows[0], &rule].into_iter().chain(&rows[1..]).map(line).collect()
}

/// Every cell is a number or one of this program's own labels, none of which needs quoting.
pub fn csv(rows: &[Vec<String>]) -> String {
    rows.iter().map(|row| row.join(",") + "\n").collect()
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
