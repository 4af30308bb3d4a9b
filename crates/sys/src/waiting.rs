//! Waiting for one descriptor.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

/// Whether `file` has one of `events`, or has hung up, within `timeout`. A signal does not end the wait,
/// though it fails even a `poll` that was not to wait at all.
pub fn is_ready(file: impl AsFd, events: PollFlags, timeout: Duration) -> io::Result<bool> {
    let began = Instant::now();
    let ready = rustix::io::retry_on_intr(|| {
        // A timeout that is too long to convert becomes no timeout.
        let left = Timespec::try_from(timeout.saturating_sub(began.elapsed()));
        rustix::event::poll(&mut [PollFd::new(&file, events)], left.as_ref().ok())
    });
    Ok(ready? > 0)
}

#[test]
fn test_a_handled_signal_does_not_end_the_wait() {
    use std::os::unix::thread::JoinHandleExt;

    extern "C" fn nothing(_: libc::c_int) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGURG, nothing as *const () as libc::sighandler_t) };
    let (reader, _writer) = io::pipe().unwrap();
    let waiting =
        std::thread::spawn(move || is_ready(reader, PollFlags::IN, Duration::from_millis(200)));
    while !waiting.is_finished() {
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_kill(waiting.as_pthread_t(), libc::SIGURG) };
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(!waiting.join().unwrap().unwrap());
}
