//! Starting a guest's children and reaping them.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};

use crate::process::{close_all_but, exit, fork, vfork};
use crate::result::{check, errno_of};
use crate::signals;

/// A program to start in a session of its own.
pub struct ExecSpec<'a> {
    pub path: &'a CStr,
    pub argv: &'a [CString],
    pub env: &'a [CString],
    pub folder: &'a CStr,
    pub stdio: [BorrowedFd<'a>; 3],
    /// Standard input is a terminal, to become the controlling one.
    pub terminal: bool,
    /// Inherited by every descendant; see [`tag_of`].
    pub tag: u64,
}

impl ExecSpec<'_> {
    pub fn spawn(&self) -> io::Result<Pid> {
        let pointers = |words: &[CString]| -> Vec<_> {
            words
                .iter()
                .map(|word| word.as_ptr())
                .chain([std::ptr::null()])
                .collect()
        };
        let (argv, env, no_signals) = (
            pointers(self.argv),
            pointers(self.env),
            signals::set_of(&[]),
        );
        let mut failure = None;
        let mut body = || {
            failure = self.prepare().err().or_else(|| {
                signals::restore_default(libc::SIGPIPE);
                // SAFETY: the set is initialised, and both lists end in null and outlive the call.
                unsafe {
                    libc::sigprocmask(libc::SIG_SETMASK, &no_signals, std::ptr::null_mut());
                    libc::execve(self.path.as_ptr(), argv.as_ptr(), env.as_ptr());
                }
                Errno::from_io_error(&io::Error::last_os_error())
            });
            127
        };
        // SAFETY: the body makes system calls only.
        let pid = unsafe { vfork(0, &mut body) }?;
        match failure {
            None => Ok(pid),
            Some(errno) => {
                rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
                Err(errno.into())
            }
        }
    }

    fn prepare(&self) -> Result<(), Errno> {
        rustix::process::setsid()?;
        rustix::stdio::dup2_stdin(self.stdio[0])?;
        rustix::stdio::dup2_stdout(self.stdio[1])?;
        rustix::stdio::dup2_stderr(self.stdio[2])?;
        if self.terminal {
            rustix::process::ioctl_tiocsctty(self.stdio[0])?;
        }
        rustix::process::chdir(self.folder)?;
        rustix::process::setrlimit(
            tag_resource(),
            Rlimit {
                current: Some(self.tag),
                maximum: Some(self.tag),
            },
        )
    }
}

/// Runs `work` in a fork that has `stdio` and no other descriptor. Its result is the exit status.
pub fn fork_helper(
    stdio: [BorrowedFd; 3],
    tag: u64,
    work: impl FnOnce([File; 3]) -> i32,
) -> io::Result<Pid> {
    if let Some(pid) = fork(0, None)? {
        return Ok(pid);
    }
    let prepare = || {
        ExecSpec {
            path: c"",
            argv: &[],
            env: &[],
            folder: c"/",
            stdio,
            terminal: false,
            tag,
        }
        .prepare()?;
        // SAFETY: this fork exits below, so the frames that own other descriptors never run again,
        // and nothing else in it uses the standard three.
        unsafe {
            close_all_but(rustix::stdio::stderr())?;
            io::Result::Ok([0, 1, 2].map(|descriptor| File::from_raw_fd(descriptor)))
        }
    };
    // Unwinding would return into the parent's loop.
    let work = |files| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(files))).unwrap_or(libc::EIO)
    };
    exit(prepare().map_or_else(|error| errno_of(&error).raw_os_error(), work))
}

/// A limit that Linux inherits, never enforces, and lets no one raise. gVisor lets only the second be set.
pub fn tag_resource() -> Resource {
    static CHOSEN: OnceLock<Resource> = OnceLock::new();
    let can_be_set = |resource| {
        rustix::process::setrlimit(resource, rustix::process::getrlimit(resource)).is_ok()
    };
    *CHOSEN.get_or_init(|| {
        if can_be_set(Resource::Locks) {
            Resource::Locks
        } else {
            Resource::Rss
        }
    })
}

/// Which run a process descends from: its hard limit on [`tag_resource`].
pub fn tag_of(pid: Pid) -> io::Result<u64> {
    let mut limit = libc::rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the call sets nothing and fills `limit`.
    check(unsafe {
        libc::prlimit64(
            pid.as_raw_pid(),
            tag_resource() as _,
            std::ptr::null(),
            &mut limit,
        )
    })?;
    Ok(limit.rlim_max)
}

/// A child that has ended, with what it and the children that it waited for used.
pub struct Reaped {
    pub pid: Pid,
    pub tag: u64,
    pub status: std::process::ExitStatus,
    pub cpu: Duration,
    pub peak_memory_bytes: u64,
    /// What they wrote to file systems that have a block device.
    pub written_bytes: u64,
}

/// Reaps one child, if any has ended.
pub fn reap() -> io::Result<Option<Reaped>> {
    // SAFETY: all zeroes is valid for both structures, which the calls only fill.
    unsafe {
        let mut ended: libc::siginfo_t = std::mem::zeroed();
        let peek = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        match check(libc::waitid(libc::P_ALL, 0, &mut ended, peek)) {
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(None),
            result => result?,
        };
        let Some(pid) = Pid::from_raw(ended.si_pid()) else {
            return Ok(None);
        };
        // Without confinement a child may have become another user, whose limits cannot be read.
        let tag = tag_of(pid).unwrap_or(u64::MAX);
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        check(libc::wait4(
            pid.as_raw_pid(),
            &mut status,
            libc::__WALL,
            &mut usage,
        ))?;
        let time =
            |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        Ok(Some(Reaped {
            pid,
            tag,
            status: std::os::unix::process::ExitStatusExt::from_raw(status),
            cpu: time(usage.ru_utime) + time(usage.ru_stime),
            peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
            written_bytes: usage.ru_oublock as u64 * 512,
        }))
    }
}
