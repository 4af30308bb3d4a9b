//! Shares a millisecond or two of work among the cores.

use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, Builder};
use std::time::{Duration, Instant};

use rustix::thread::{Pid, gettid, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Past this, a launch that still finds a second thread refuses.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Calls `work` on up to `max_threads` threads at once, this one included. Each call must take tasks until none is left.
///
/// When this returns the other threads are gone, so a process that had one thread can still fork.
pub(crate) fn on_several_cores(max_threads: usize, work: impl Fn() + Sync) {
    let cores = sched_getaffinity(None).map_or(1, |allowed| allowed.count() as usize);
    let mut started = Vec::new();
    thread::scope(|scope| {
        for _ in 1..max_threads.min(cores) {
            let (send_id, id) = mpsc::channel();
            let (release, released) = mpsc::channel::<()>();
            let work = &work;
            let spawned = Builder::new().spawn_scoped(scope, move || {
                if send_id.send(gettid()).is_ok() {
                    // Nothing is sent: this waits until `release` is dropped.
                    released.iter().for_each(drop);
                    work();
                }
            });
            // Without another thread, this one does the rest of the work.
            if spawned.is_err() {
                break;
            }
            let Ok(id) = id.recv() else {
                break;
            };
            started.push(id);
            let has_moved = keep_off_this_core(id).is_ok();
            drop(release);
            if !has_moved {
                break;
            }
        }
        work();
    });
    let deadline = Instant::now() + EXIT_TIMEOUT;
    for id in started {
        // The kernel lists a thread for a moment after it has been joined.
        while Path::new(&format!("/proc/self/task/{}", id.as_raw_pid())).exists()
            && Instant::now() < deadline
        {
            thread::yield_now();
        }
    }
}

/// A scheduler that packs tasks, as in many virtual machines, would leave so short a thread behind its parent.
fn keep_off_this_core(thread: Pid) -> rustix::io::Result<()> {
    let mut others = sched_getaffinity(None)?;
    others.unset(sched_getcpu());
    sched_setaffinity(Some(thread), &others)
}
