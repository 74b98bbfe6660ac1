//! How many iterations a loop can have, and what it reads in each.

use wavefold_dsl::raw::{self, Outcome};
use wavefold_ir::DType;

use super::body::{Body, Read, Role};
use super::induction::{Condition, Progression};
use crate::call::Call;
use crate::limits::MOST_GUARDED_TRIPS;
use crate::movement::Windows;
use crate::ops::constants::scalar;
use crate::ops::scan::Ending;
use crate::size::Size;
use crate::term::Term;
use crate::value::Value;

const UNBOUNDED: &str =
    "it needs a trip count, or a bound on a counter, that follows from constants and shapes";

/// How often the scan runs a body.
pub(super) struct Trips {
    pub count: Size,
    pub ending: Ending,
    /// Whether the first condition may be false, in which case the scan's last states are not the loop's.
    pub may_skip: bool,
}

impl Trips {
    pub fn of(call: &Call, body: &Body, limit: Option<&Value>, begins: &Value) -> Outcome<Self> {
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
        if begins.is_zero() {
            return Ok(Self { count: 0.into(), ending: Ending::Counted, may_skip: false });
        }
        if !is_counted {
            let count = at_least(1)?;
            if count.is_at_least(MOST_GUARDED_TRIPS + 1) {
                let limit = MOST_GUARDED_TRIPS.ilog2();
                return Err(format!(
                    "it may end early, and its bound of {count} is beyond the limit of 2^{limit}"
                ));
            }
            return Ok(Self { count, ending: Ending::Early, may_skip: false });
        }
        if begins.uniform().is_some() {
            return Ok(Self { count: at_least(1)?, ending: Ending::Counted, may_skip: false });
        }
        // A `while` loop's first condition is the same test of its counter. Each call checks that.
        let (count, once_begun) = (at_least(0)?, at_least(1)?);
        let collects =
            !body.results.is_empty() || body.states.iter().any(|it| matches!(it.role, Role::Collector));
        let agrees =
            call.elementwise(&[begins, &scalar(count.clone()), &scalar(once_begun)], DType::Bool, |x| {
                x[0].select(x[1].equals(x[2]), if collects { x[1].equals(0.0) } else { Term::from(1.0) })
            })?;
        let complaint = "a loop's first condition does not agree with the bound of its counter";
        raw::as_mask(call.whole(&agrees)?).assert(complaint);
        Ok(Self { count, ending: Ending::Counted, may_skip: !collects })
    }
}

/// What a read finds in each iteration, along a first axis. None if its positions wrap round or leave the table.
pub(super) fn scanned(call: &Call, read: &Read, count: &Size) -> Outcome<Option<Value>> {
    let &Read { ref table, axis, position: Progression { ref start, stride }, window, .. } = read;
    let (length, size) = (table.size(axis), window.unwrap_or(1));
    let is_from_end = window.is_none() && stride < 0 && start.fixed().is_some_and(|start| start < 0);
    let start = if is_from_end { start + &length } else { start.clone() };
    let end = Progression { start: start.clone(), stride }.at(&(count + -1));
    let (lowest, highest) = if stride > 0 { (&start, &end) } else { (&end, &start) };
    let reach = highest + size as i64;
    if lowest.is_at_most(-1) || (&length - &reach).is_at_most(-1) || size > 1 && stride < 0 {
        return Ok(None);
    }
    lowest.require_at_least(&0.into())?;
    length.require_at_least(&reach)?;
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
