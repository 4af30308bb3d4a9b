//! Works through many sandboxes, so that one which is slow holds up none of the others.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// How long items wait before one more thread starts on them. Quick work thus takes few threads.
const NEW_THREAD_DELAY: Duration = Duration::from_millis(10);

/// Returns when `work` has been done for every item.
pub(crate) fn sweep<T: Send>(items: Vec<T>, work: impl Fn(T) + Sync) {
    if items.len() <= 1 {
        return items.into_iter().for_each(work);
    }
    let queue = Mutex::new(VecDeque::from(items));
    let taken = Condvar::new();
    let take = || {
        let item = queue.lock().pop_front();
        taken.notify_one();
        item
    };
    let drain = || {
        while let Some(item) = take() {
            work(item);
        }
    };
    thread::scope(|scope| {
        while !queue.lock().is_empty() {
            if thread::Builder::new().spawn_scoped(scope, drain).is_err() {
                // Stopping sandboxes is what gives threads back, so it must go on without a new one.
                return drain();
            }
            let is_waiting = |queue: &mut VecDeque<T>| !queue.is_empty();
            taken.wait_while_for(&mut queue.lock(), is_waiting, NEW_THREAD_DELAY);
        }
    });
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn no_item_waits_for_an_earlier_one_to_end() {
        let all_begun = Barrier::new(5);
        let done = Mutex::new(0);
        sweep(vec![1, 2, 3, 4, 5], |number| {
            all_begun.wait();
            *done.lock() += number;
        });
        assert_eq!(done.into_inner(), 15);
    }
}
