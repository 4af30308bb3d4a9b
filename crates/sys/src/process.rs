//! Making and ending processes.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions};

use crate::result::check;
use crate::waiting::is_ready;
use crate::{procfs, signals};

/// The exit status with which Rust ends a program that panics.
const PANIC_STATUS: i32 = 101;

/// The `clone` flags that share neither memory nor descriptors, and so are safe.
const NAMESPACE_FLAGS: c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWCGROUP;
/// A detached fork has the standard three, its channel, /dev/null, and the listing that counts them.
const MAX_DETACHED_FILES: usize = 6;

/// The main function of a detached fork, which returns the exit status. It is given the channel to its parent,
/// and the result of letting go of everything else. It must do no work if that is an error.
pub type DetachedMain = fn(UnixStream, io::Result<()>) -> i32;

/// A child that is killed and reaped when dropped.
pub struct Child(Pid);

impl Child {
    /// Takes charge of a child of this process.
    pub fn own(pid: Pid) -> Self {
        Self(pid)
    }

    pub fn id(&self) -> Pid {
        self.0
    }

    /// Waits a while for it to end by itself, and says whether it did.
    pub fn ends_within(&self, timeout: Duration) -> io::Result<bool> {
        let handle = rustix::process::pidfd_open(self.0, PidfdFlags::empty())?;
        is_ready(handle, PollFlags::IN, timeout)
    }

    fn kill_and_reap(&self) -> io::Result<()> {
        self.kill()?;
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(self.0), WaitOptions::empty()))?;
        Ok(())
    }

    pub fn kill(&self) -> io::Result<()> {
        Ok(rustix::process::kill_process(self.0, Signal::KILL)?)
    }

    /// Kills it and waits until it has ended. It keeps its id until it is dropped.
    pub fn kill_and_wait(&self) -> io::Result<()> {
        self.kill()?;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(self.0), options))?;
        Ok(())
    }

    /// For a child that may never finish ending. It stays a zombie for as long as this process lives.
    pub fn kill_without_reaping(self) {
        self.report(self.kill());
        std::mem::forget(self);
    }

    fn report(&self, ended: io::Result<()>) {
        if let Err(error) = ended {
            let pid = self.0.as_raw_pid();
            eprintln!("shutfast: could not end process {pid}: {error}");
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.report(self.kill_and_reap());
    }
}

/// Forks a process that has one thread. Returns the child's id in the parent, and `None` in the child.
///
/// `flags` may hold namespace flags and `CLONE_PARENT`. With `cgroup`, the child starts in that cgroup v2
/// folder, which needs `clone3`.
pub fn fork(flags: c_int, cgroup: Option<BorrowedFd>) -> io::Result<Option<Pid>> {
    if flags & !(NAMESPACE_FLAGS | libc::CLONE_PARENT) != 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    if !has_one_thread()? {
        return Err(io::Error::other("the launcher has more than one thread"));
    }
    let ids_before = distinguishing_ids();
    let pid = match cgroup {
        Some(cgroup) => {
            const CLONE_INTO_CGROUP: u64 = 1 << 33;
            // In `struct clone_args` the flags come first, the exit signal fifth and the cgroup last.
            let mut args = [0u64; 11];
            args[0] = flags as u64 | CLONE_INTO_CGROUP;
            // A sibling takes its exit signal from the caller.
            if flags & libc::CLONE_PARENT == 0 {
                args[4] = libc::SIGCHLD as u64;
            }
            args[10] = cgroup.as_raw_fd() as u64;
            // SAFETY: the flags share no memory, and with one thread no lock is held in the child's copy.
            check(unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) })?
        }
        None => {
            // SAFETY: the flags share no memory, and with one thread no lock is held in the child's copy.
            check(unsafe { libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD, 0, 0, 0, 0) })?
        }
    };
    // A seccomp filter can make the call return 0 without making it.
    if pid == 0 && distinguishing_ids() == ids_before {
        return Err(io::Error::other(
            "the kernel reported success but made no process",
        ));
    }
    Ok(Pid::from_raw(pid as i32))
}

/// Ids that differ between a process and its fork. A container's first process and a new PID namespace's are
/// both 1 and have no parent, so only their names in /proc tell them apart.
fn distinguishing_ids() -> (Pid, Option<Pid>, Option<std::path::PathBuf>) {
    let own = rustix::process::getpid();
    let in_proc = own.is_init().then(|| std::fs::read_link("/proc/self").ok());
    (own, rustix::process::getppid(), in_proc.flatten())
}

pub fn has_one_thread() -> io::Result<bool> {
    // The task folder has two links, and one more for each thread. Under gVisor the threads must be listed.
    Ok(rustix::fs::stat("/proc/self/task")?.st_nlink == 3
        || std::fs::read_dir("/proc/self/task")?.count() == 1)
}

/// Forks as [`fork`] does. The child lets go of all that it inherited but `channel`, runs `main` and exits.
pub fn fork_detached(
    flags: c_int,
    cgroup: Option<BorrowedFd>,
    channel: UnixStream,
    main: DetachedMain,
) -> io::Result<Pid> {
    if let Some(child) = fork(flags, cgroup)? {
        return Ok(child);
    }
    // SAFETY: this is a fresh fork. It exits below, even after a panic, and `main` captures nothing.
    let detached = unsafe { detach(&channel) };
    let status = catch_unwind(AssertUnwindSafe(|| main(channel, detached)));
    exit(status.unwrap_or(PANIC_STATUS))
}

/// Keeps nothing of the parent's but `channel`: no environment, descriptor, ignored signal or session.
///
/// # Safety
/// The caller must be a fresh fork that never returns to the frames which own the other descriptors.
unsafe fn detach(channel: &UnixStream) -> io::Result<()> {
    // SAFETY: a fork has one thread, and this one never returns to the frames that own the descriptors.
    unsafe {
        wipe_environment();
        close_all_but(channel.as_fd())?;
    }
    let nothing = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stdout(&nothing)?;
    rustix::stdio::dup2_stderr(&nothing)?;
    let open: Vec<i32> = procfs::ids_in(rustix::fs::CWD, "/proc/self/fd")?;
    if open.len() > MAX_DETACHED_FILES {
        return Err(io::Error::other(
            "the kernel reported success but left files open",
        ));
    }
    signals::restore_defaults();
    rustix::process::setsid()?;
    Ok(())
}

/// Closes every descriptor above the standard three but `keep`.
///
/// # Safety
/// No value that owns another descriptor may be used or dropped afterwards.
pub(crate) unsafe fn close_all_but(keep: BorrowedFd) -> io::Result<()> {
    let keep = keep.as_raw_fd() as u32;
    // gVisor refuses an end above this one.
    for (first, last) in [
        (3, keep.saturating_sub(1)),
        (keep.max(2) + 1, i32::MAX as u32),
    ] {
        if first <= last {
            // SAFETY: the caller gives up these descriptors.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })?;
        }
    }
    Ok(())
}

/// Overwrites the environment that a fork copied, so that no secret stays in the sandbox's memory.
///
/// # Safety
/// The process must have one thread.
unsafe fn wipe_environment() {
    unsafe extern "C" {
        static mut environ: *mut *mut libc::c_char;
    }
    // SAFETY: `environ` is a null-ended list of writable C strings, and no other thread reads it.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            libc::explicit_bzero((*entry).cast(), libc::strlen(*entry));
            entry = entry.add(1);
        }
        environ = std::ptr::null_mut();
    }
}

/// Runs `body` in a child that shares our memory while we wait for it to exec or exit.
///
/// # Safety
/// `body` must not allocate, unwind or take a lock.
pub(crate) unsafe fn vfork(flags: c_int, mut body: &mut dyn FnMut() -> c_int) -> io::Result<Pid> {
    extern "C" fn start(body: *mut c_void) -> c_int {
        // SAFETY: this is the pointer passed below, and the parent that owns it is suspended.
        unsafe { (*body.cast::<&mut dyn FnMut() -> c_int>())() }
    }
    let mut stack = Vec::<u128>::with_capacity(4096);
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = flags | libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the stack is aligned, and it and `body` outlive the child's use of them (CLONE_VFORK).
    let pid = check(unsafe { libc::clone(start, top.cast(), flags, (&raw mut body).cast()) })?;
    Pid::from_raw(pid as i32).ok_or_else(|| io::Error::other("the kernel made no process"))
}

/// Makes a user namespace, held by a child that has already exited. The caller must reap the child.
pub fn new_user_namespace() -> io::Result<Pid> {
    // SAFETY: the body does nothing.
    unsafe { vfork(libc::CLONE_NEWUSER | libc::CLONE_FILES, &mut || 0) }
}

/// Ends the process at once, without the exit handlers that a fork copied from its parent.
pub fn exit(status: c_int) -> ! {
    // SAFETY: the call takes a number, and does not return.
    unsafe { libc::_exit(status) }
}

/// Moves the caller into new namespaces. It does not allocate, so the child of a `vfork` may call it.
pub fn unshare(namespaces: c_int) -> io::Result<()> {
    if namespaces & !NAMESPACE_FLAGS != 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: namespace flags leave the descriptor table alone.
    check(unsafe { libc::unshare(namespaces) })?;
    Ok(())
}

/// Whether two processes use one address space. Returns `None` where the kernel or a filter does not answer.
pub fn shares_address_space(one: i32, other: i32) -> Option<bool> {
    const KCMP_VM: c_int = 1;
    // SAFETY: the call takes only numbers.
    match unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0usize, 0usize) } {
        -1 => None,
        order => Some(order == 0),
    }
}

/// Has all threads use one heap. In a short-lived process, a heap for each costs more than it saves.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it sets a number in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_that_share_memory_or_descriptors_are_refused() {
        for flag in [libc::CLONE_VM, libc::CLONE_FILES] {
            assert_eq!(
                fork(flag, None).unwrap_err().kind(),
                io::ErrorKind::InvalidInput
            );
            assert_eq!(
                unshare(flag).unwrap_err().kind(),
                io::ErrorKind::InvalidInput
            );
        }
    }
}
