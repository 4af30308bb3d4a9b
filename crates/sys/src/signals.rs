//! Signals as something to read, so that no handler runs at an awkward moment.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::Signal;

use crate::result::{check, new_descriptor};

/// A signalfd, which is readable while one of its signals is pending.
pub struct Signals(OwnedFd);

impl Signals {
    /// Blocks `signals` in this thread and in those that it starts from now on.
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let set = set_of(signals);
        // SAFETY: the set is initialised, and signalfd returns a new descriptor.
        unsafe {
            check(libc::sigprocmask(
                libc::SIG_BLOCK,
                &set,
                std::ptr::null_mut(),
            ))?;
            new_descriptor(libc::signalfd(-1, &set, libc::SFD_CLOEXEC)).map(Self)
        }
    }

    /// Waits for the next signal's number.
    pub fn wait(&self) -> io::Result<i32> {
        let mut details = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut details))?;
        Ok(i32::from_ne_bytes(
            *details.first_chunk().expect("the number comes first"),
        ))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether the caller had this signal ignored, as `nohup` does for SIGHUP.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub(crate) fn set_of(signals: &[Signal]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set, and every `Signal` is a valid number.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        set.assume_init()
    }
}

/// Gives a signal its default action.
pub fn restore_default(signal: i32) {
    // SAFETY: no handler is installed. It fails only for signals that cannot be changed at all.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Has the kernel reap this process's children as they end.
pub fn leave_no_zombies() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Undoes what the caller of shutfast ignored, which would stay ignored in every workload. SIGPIPE is left
/// ignored, as Rust has it, until a program is started.
pub fn restore_defaults() {
    for signal in 1..=libc::SIGSYS {
        if signal != libc::SIGPIPE {
            restore_default(signal);
        }
    }
}

/// Has the kernel end this process in so many seconds, unless this is called again first. Zero means never.
pub fn end_process_after(seconds: u32) {
    // SAFETY: the call takes a number.
    unsafe { libc::alarm(seconds) };
}
