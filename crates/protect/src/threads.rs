//! Threads for work that takes only a millisecond or two.

use std::io;
use std::thread::{Builder, Scope, ScopedJoinHandle};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Starts `work` on another core than the caller's, if there is one. A scheduler that packs tasks, as in many
/// virtual machines, would leave so short a thread waiting behind its parent.
pub fn spawn_beside<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    let here = sched_getcpu();
    let thread = Builder::new().spawn_scoped(scope, move || {
        // With no other core this fails, and the work is done here all the same.
        let _has_moved = leave_core(here).is_ok();
        work()
    })?;
    // The thread must run once to move itself.
    std::thread::yield_now();
    Ok(thread)
}

fn leave_core(core: usize) -> rustix::io::Result<()> {
    let mut others = sched_getaffinity(None)?;
    others.unset(core);
    sched_setaffinity(None, &others)
}
