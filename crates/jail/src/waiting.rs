//! Waiting for one descriptor.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

/// Whether `file` has one of `events`, or has hung up, within `patience`. A signal does not end the wait,
/// though it fails even a `poll` that was not to wait at all.
pub fn is_ready(file: impl AsFd, events: PollFlags, patience: Duration) -> io::Result<bool> {
    let began = Instant::now();
    let ready = rustix::io::retry_on_intr(|| {
        // Too long to count is for ever.
        let left = Timespec::try_from(patience.saturating_sub(began.elapsed()));
        rustix::event::poll(&mut [PollFd::new(&file, events)], left.as_ref().ok())
    });
    Ok(ready? > 0)
}
