//! Starting a guest's children and reaping them.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};

use crate::process::{close_all_but, exit, fork, vfork};
use crate::result::{check, errno_of};
use crate::signals;

const EXEC_FAILED: i32 = 127;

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
    /// Returns once the program is running, or with the reason that it could not be started.
    pub fn spawn(&self) -> io::Result<Pid> {
        let argv = null_terminated(self.argv);
        let env = null_terminated(self.env);
        let no_signals = signals::set_of(&[]);
        // The child shares our memory, so it reports a failure through this.
        let mut failure = None;
        let mut body = || {
            if let Err(errno) = prepare_child(self.stdio, self.terminal, self.folder, self.tag) {
                failure = Some(errno);
                return EXEC_FAILED;
            }
            signals::restore_default(libc::SIGPIPE);
            // SAFETY: the set is initialised, and both lists end in null and outlive the call.
            unsafe {
                libc::sigprocmask(libc::SIG_SETMASK, &no_signals, std::ptr::null_mut());
                libc::execve(self.path.as_ptr(), argv.as_ptr(), env.as_ptr());
            }
            failure = Errno::from_io_error(&io::Error::last_os_error());
            EXEC_FAILED
        };
        // SAFETY: the body makes system calls only.
        let pid = unsafe { vfork(0, &mut body) }?;
        if let Some(errno) = failure {
            rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
            return Err(errno.into());
        }
        Ok(pid)
    }
}

fn null_terminated(words: &[CString]) -> Vec<*const libc::c_char> {
    let mut pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    pointers.push(std::ptr::null());
    pointers
}

/// This runs in the child of a `vfork`, so it must not allocate.
fn prepare_child(
    stdio: [BorrowedFd; 3],
    terminal: bool,
    folder: &CStr,
    tag: u64,
) -> Result<(), Errno> {
    rustix::process::setsid()?;
    rustix::stdio::dup2_stdin(stdio[0])?;
    rustix::stdio::dup2_stdout(stdio[1])?;
    rustix::stdio::dup2_stderr(stdio[2])?;
    if terminal {
        rustix::process::ioctl_tiocsctty(stdio[0])?;
    }
    rustix::process::chdir(folder)?;
    let limit = Rlimit {
        current: Some(tag),
        maximum: Some(tag),
    };
    rustix::process::setrlimit(tag_resource(), limit)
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
        prepare_child(stdio, false, c"/", tag)?;
        // SAFETY: this fork exits below, so the frames that own other descriptors never run again,
        // and nothing else in it uses the standard three.
        unsafe {
            close_all_but(rustix::stdio::stderr())?;
            io::Result::Ok([0, 1, 2].map(|descriptor| File::from_raw_fd(descriptor)))
        }
    };
    let status = match prepare() {
        // Unwinding would return into the parent's loop.
        Ok(files) => catch_unwind(AssertUnwindSafe(|| work(files))).unwrap_or(libc::EIO),
        Err(error) => errno_of(&error).raw_os_error(),
    };
    exit(status)
}

/// The resource whose limit holds a process's tag. Linux passes it to children, never enforces it, and lets no
/// one raise it. It is `RLIMIT_LOCKS`, except under gVisor, where only `RLIMIT_RSS` can be set.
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
    hard_limit_of(pid, tag_resource())
}

pub fn hard_limit_of(pid: Pid, resource: Resource) -> io::Result<u64> {
    Ok(limits_of(pid, resource)?.rlim_max)
}

pub fn soft_limit_of(pid: Pid, resource: Resource) -> io::Result<u64> {
    Ok(limits_of(pid, resource)?.rlim_cur)
}

fn limits_of(pid: Pid, resource: Resource) -> io::Result<libc::rlimit64> {
    let mut limit = libc::rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the call sets nothing and fills `limit`.
    check(unsafe {
        libc::prlimit64(
            pid.as_raw_pid(),
            resource as _,
            std::ptr::null(),
            &mut limit,
        )
    })?;
    Ok(limit)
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
    let Some(pid) = peek_ended_child()? else {
        return Ok(None);
    };
    // Without confinement a child may have become another user, whose limits cannot be read.
    let tag = tag_of(pid).unwrap_or(u64::MAX);
    let mut status = 0;
    // SAFETY: all zeroes is a valid `rusage`.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the call only fills `status` and `usage`.
    check(unsafe { libc::wait4(pid.as_raw_pid(), &mut status, libc::__WALL, &mut usage) })?;
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Ok(Some(Reaped {
        pid,
        tag,
        status: ExitStatusExt::from_raw(status),
        cpu: duration(usage.ru_utime) + duration(usage.ru_stime),
        peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
        written_bytes: usage.ru_oublock as u64 * 512,
    }))
}

/// Finds a child that has ended, and leaves it unreaped so that its tag can still be read.
fn peek_ended_child() -> io::Result<Option<Pid>> {
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeroes is a valid `siginfo_t`.
    let mut ended: libc::siginfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: the call only fills `ended`.
    match check(unsafe { libc::waitid(libc::P_ALL, 0, &mut ended, options) }) {
        // SAFETY: `waitid` fills the field for a child's id, or leaves it zero.
        Ok(_) => Ok(Pid::from_raw(unsafe { ended.si_pid() })),
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => Ok(None),
        Err(error) => Err(error),
    }
}
