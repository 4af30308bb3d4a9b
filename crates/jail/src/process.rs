//! Starting, finding and reaping processes: the unsafe parts of being a guest.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, Signal, WaitOptions};

use crate::{MemfdRequests, ProcessTable, Terminals, is_ready, signals, sys, write_counter};

/// The guest's main function. It returns an exit status.
pub type Guest = fn(UnixStream, GuestContext) -> i32;

/// What a guest needs to know of the place it runs in.
pub struct GuestContext {
    /// No workload can hide from it.
    pub processes: ProcessTable,
    pub terminals: Terminals,
    /// One for each filter in the sandbox that asks.
    pub memfd_requests: Vec<MemfdRequests>,
    pub warm_child: Option<crate::warm::WarmChild>,
    /// Nothing stops a workload that is started as /proc/self/exe from reaching shutfast's binary.
    pub own_binary_exposed: bool,
    /// Where the host cannot read them itself.
    pub memory_kills: Option<crate::container::MemoryKills>,
    /// Where the host cannot listen for the proxy itself.
    pub proxy_listener: Option<std::net::TcpListener>,
}

impl GuestContext {
    pub(crate) fn new(processes: ProcessTable) -> Self {
        Self {
            processes,
            terminals: Terminals { warden: None },
            memfd_requests: Vec::new(),
            warm_child: None,
            own_binary_exposed: false,
            memory_kills: None,
            proxy_listener: None,
        }
    }
}

/// A child that is killed and reaped when dropped.
pub struct Child(Pid);

impl Child {
    pub(crate) fn own(pid: Pid) -> Self {
        Self(pid)
    }

    pub(crate) fn id(&self) -> Pid {
        self.0
    }

    /// Waits a while for it to end by itself, and says whether it did.
    pub fn ends_within(&self, timeout: Duration) -> io::Result<bool> {
        let handle = rustix::process::pidfd_open(self.0, PidfdFlags::empty())?;
        is_ready(handle, PollFlags::IN, timeout)
    }

    pub fn kill(&self) -> io::Result<()> {
        Ok(rustix::process::kill_process(self.0, Signal::KILL)?)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let reap = || {
            rustix::io::retry_on_intr(|| {
                rustix::process::waitpid(Some(self.0), WaitOptions::empty())
            })
        };
        if let Err(error) = self.kill().and_then(|()| Ok(reap()?)) {
            eprintln!(
                "shutfast: could not end process {}: {error}",
                self.0.as_raw_pid()
            );
        }
    }
}

/// In a fresh fork that never returns to its caller: keeps nothing of the parent's but `channel`.
pub(crate) fn leave_caller(channel: &UnixStream) -> io::Result<()> {
    // SAFETY: a fork has one thread, and this one never returns to the frames that own the descriptors.
    unsafe {
        sys::wipe_environment();
        sys::close_all_but(channel.as_fd())?;
    }
    let nothing = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stdout(&nothing)?;
    rustix::stdio::dup2_stderr(&nothing)?;
    let open: Vec<i32> = ids_in(rustix::fs::CWD, "/proc/self/fd")?;
    // The standard three, the channel, /dev/null and the listing itself.
    if open.len() > 6 {
        return Err(io::Error::other(
            "the kernel reported success but left files open",
        ));
    }
    // A signal that the caller ignored would stay ignored in every workload.
    (1..=libc::SIGSYS)
        .filter(|signal| *signal != libc::SIGPIPE)
        .for_each(signals::restore_default);
    rustix::process::setsid()?;
    Ok(())
}

/// A file in /proc.
pub fn read_in(base: BorrowedFd, path: &str) -> io::Result<String> {
    sys::read_at(base, path)
}

/// The numbers among the names in a folder of /proc.
pub(crate) fn ids_in(base: BorrowedFd, folder: &str) -> io::Result<Vec<i32>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut ids = Vec::new();
    for entry in Dir::new(rustix::fs::openat(base, folder, flags, Mode::empty())?)? {
        ids.extend(entry?.file_name().to_string_lossy().parse::<i32>());
    }
    Ok(ids)
}

/// A program to start in a session of its own.
pub struct Program<'a> {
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

impl Program<'_> {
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
        let pid = unsafe { sys::vfork(0, &mut body) }?;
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
    if let Some(pid) = sys::fork(0, None)? {
        return Ok(pid);
    }
    let prepare = || {
        Program {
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
            sys::close_all_but(rustix::stdio::stderr())?;
            io::Result::Ok([0, 1, 2].map(|descriptor| File::from_raw_fd(descriptor)))
        }
    };
    // Unwinding would return into the parent's loop.
    let work = |files| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(files))).unwrap_or(libc::EIO)
    };
    sys::exit(prepare().map_or_else(|error| sys::errno(&error).raw_os_error(), work))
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
    sys::check(unsafe {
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
}

/// Reaps one child, if any has ended.
pub fn reap() -> io::Result<Option<Reaped>> {
    // SAFETY: all zeroes is valid for both structures, which the calls only fill.
    unsafe {
        let mut ended: libc::siginfo_t = std::mem::zeroed();
        let peek = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        match sys::check(libc::waitid(libc::P_ALL, 0, &mut ended, peek)) {
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(None),
            result => result?,
        };
        let Some(pid) = Pid::from_raw(ended.si_pid()) else {
            return Ok(None);
        };
        // Without confinement a child may have become another user, whose limits cannot be read.
        let tag = tag_of(pid).unwrap_or(u64::MAX);
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        sys::check(libc::wait4(
            pid.as_raw_pid(),
            &mut status,
            libc::__WALL,
            &mut usage,
        ))?;
        write_counter::publish(usage.ru_oublock as u64 * 512)?;
        let time =
            |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        Ok(Some(Reaped {
            pid,
            tag,
            status: std::os::unix::process::ExitStatusExt::from_raw(status),
            cpu: time(usage.ru_utime) + time(usage.ru_stime),
            peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
        }))
    }
}

/// For a short-lived process: a heap for each thread costs more to make than it saves.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it sets a number in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}
