//! How many iterations a loop can have, and what it reads in each.

use wavefold_dsl::raw::Outcome;

use super::body::{Body, Read};
use super::induction::{Condition, Progression};
use crate::call::Call;
use crate::limits::MOST_GUARDED_TRIPS;
use crate::movement::Windows;
use crate::ops::scan::Ending;
use crate::size::Size;
use crate::value::Value;

const UNBOUNDED: &str =
    "it needs a trip count, or a bound on a counter, that follows from constants and shapes";

/// How often the scan runs a body.
pub(super) struct Trips {
    pub count: Size,
    pub ending: Ending,
}

impl Trips {
    pub fn of(call: &Call, body: &Body, limit: Option<&Value>) -> Outcome<Self> {
        let Condition { ends, is_exact } = &body.condition;
        let known_limit = limit.and_then(|limit| limit.size_at(0));
        let is_counted = *is_exact && known_limit.is_some() == limit.is_some();
        // The condition is tested after an iteration, so it cannot prevent the first.
        let at_least = |least: i64| -> Outcome<Size> {
            let bounds = ends.iter().map(|end| (end + 1).max(&least.into()));
            let mut bounds = bounds.chain(known_limit.iter().map(|limit| limit.max(&0.into())));
            // Exporters write the largest integer for "no limit".
            let count = bounds.try_fold(Size::from(i64::MAX), |count, bound| count.min(&bound?))?;
            if count.is_at_least(i32::MAX.into()) { Err(UNBOUNDED.into()) } else { count.dimension() }
        };
        let begins = call.optional(1);
        if begins.is_some_and(Value::is_zero) {
            return Ok(Self { count: 0.into(), ending: Ending::Counted });
        }
        let Some(margins) =
            begins.map_or(Some(Vec::new()), |begins| call.margins(begins)).filter(|_| is_counted)
        else {
            let count = at_least(1)?;
            if count.is_at_least(MOST_GUARDED_TRIPS + 1) {
                let limit = MOST_GUARDED_TRIPS.ilog2();
                return Err(format!(
                    "it may end early, and its bound of {count} is beyond the limit of 2^{limit}"
                ));
            }
            return Ok(Self { count, ending: Ending::Early });
        };
        // A `while` loop's first condition is the same test of its counter, which keeps the count a plain size.
        let bounds = Vec::from_iter(ends.iter().map(|end| end + 1));
        let is_bound = |margin: &Size| bounds.contains(margin) || known_limit.as_ref() == Some(margin);
        let is_same_test = margins.iter().all(is_bound)
            && bounds.iter().all(|bound| bound.is_at_least(1) || margins.contains(bound));
        let count = match is_same_test {
            true => at_least(0)?,
            false => {
                margins.iter().try_fold(at_least(1)?, |count, margin| count.times(&is_positive(margin)?))?
            }
        };
        Ok(Self { count, ending: Ending::Counted })
    }
}

/// 1 or 0.
fn is_positive(size: &Size) -> Outcome<Size> {
    size.max(&0.into())?.min(&1.into())?.dimension()
}

/// What a read finds in each iteration, along a first axis. None if its positions wrap round or leave the table.
pub(super) fn scanned(call: &Call, read: &Read, count: &Size) -> Outcome<Option<Value>> {
    let &Read { ref table, axis, position: Progression { ref start, stride }, window, .. } = read;
    let (length, size) = (table.size(axis), window.unwrap_or(1));
    let is_from_end = window.is_none() && stride < 0 && start.fixed().is_some_and(|start| start < 0);
    let start = if is_from_end { start + &length } else { start.clone() };
    // The least position that a number of iterations read, and the end of the last.
    let span = |count: &Size| {
        let end = Progression { start: start.clone(), stride }.at(&(count + -1));
        if stride > 0 { (start.clone(), &end + size as i64) } else { (end, &start + size as i64) }
    };
    let ((lowest, reach), (idle_lowest, idle_reach)) = (span(count), span(&0.into()));
    if lowest.is_at_most(-1) || (&length - &reach).is_at_most(-1) || size > 1 && stride < 0 {
        return Ok(None);
    }
    // A loop that does not run may start anywhere, so its count multiplies both sides.
    let starts_within = idle_lowest.is_at_least(0) && (&length - &idle_reach).is_at_least(0);
    let runs = if starts_within { 1.into() } else { count.clone() };
    lowest.times(&runs)?.require_at_least(&0.into())?;
    length.times(&runs)?.require_at_least(&reach.times(&runs)?)?;
    let found = match size {
        1 => call.range(table, axis, &start, count, stride)?.unsqueezed(table.rank()),
        _ => {
            let windows = Windows { start, count: count.clone(), stride, size, dilation: 1 };
            call.listed(table, axis)?.windows(axis, &windows)?.into()
        }
    };
    let found = call.with_axis_moved(&call.with_axis_moved(&found, axis, 0)?, table.rank(), axis + 1)?;
    if window.is_some() { Ok(Some(found)) } else { call.squeezed(&found, axis + 1).map(Some) }
}
