//! Each of our variants against cuDNN's best, over many shapes.

use wavefold::Strategy;

use crate::common::tables::{self, mean};
use crate::row::{Outcome, Series};
use crate::shapes::{DEEPEST, Entry};

/// The header and a row for each figure. Each variant that was compared with cuDNN has a column.
pub fn cells<'o>(outcomes: impl Iterator<Item = &'o Outcome> + Clone) -> Vec<Vec<String>> {
    let labels = ["Variant", "Mean in the depth tables", &format!("Mean at depth {DEEPEST}"), "Worst"];
    let mut rows = labels.map(|label| vec![label.to_owned()]).to_vec();
    for column in Strategy::ALL.iter().filter_map(|&strategy| column(outcomes.clone(), strategy)) {
        rows.iter_mut().zip(column).for_each(|(row, cell)| row.push(cell));
    }
    rows
}

fn column<'o>(outcomes: impl Iterator<Item = &'o Outcome>, strategy: Strategy) -> Option<[String; 4]> {
    let speed_up =
        |outcome: &Outcome| Some((outcome.entry, outcome.speed_up(outcome.row(Series::Ours(strategy))?)?));
    let all: Vec<_> = outcomes.filter_map(speed_up).collect();
    let by_depth: Vec<_> = all.iter().copied().filter(|(entry, _)| entry.table.is_depth()).collect();
    let deepest: Vec<_> =
        by_depth.iter().copied().filter(|(entry, _)| entry.shape.depth == DEEPEST).collect();
    let worst = tables::worst(&all, |entry: &Entry| entry.shape.to_string());
    (!all.is_empty()).then(|| [strategy.to_string(), mean(&by_depth), mean(&deepest), worst])
}
