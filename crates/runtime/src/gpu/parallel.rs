//! Work on the host that is worth several threads: planning and compiling.

use std::num::NonZero;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// The result for each item, in their order. They are begun in that order too.
pub(super) fn in_parallel<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        Vec::from_iter(turns.map_while(|at| Some((at, work(items.get(at)?)))))
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(items.len());
    let mut results = thread::scope(|scope| {
        let threads = Vec::from_iter((0..threads).map(|_| scope.spawn(take_turns)));
        let joined =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        Vec::from_iter(joined.flatten())
    });
    results.sort_by_key(|&(at, _)| at);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_item_gives_one_result_in_its_place() {
        let items = Vec::from_iter(0..100);
        assert_eq!(super::in_parallel(&items, |item| item * 2), Vec::from_iter((0..200).step_by(2)));
    }
}
