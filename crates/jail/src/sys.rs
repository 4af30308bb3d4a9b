//! System calls that rustix does not wrap, or wraps as unsafe.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::process::Pid;

pub(crate) fn check(result: impl Into<c_long>) -> io::Result<c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

pub(crate) fn errno(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

/// Reads a small kernel file from its start, whatever was read before.
pub(crate) fn reread(file: BorrowedFd) -> io::Result<String> {
    let mut text = Vec::new();
    let mut block = [0; 4096];
    loop {
        match rustix::io::pread(file, &mut block, text.len() as u64)? {
            0 => return Ok(String::from_utf8_lossy(&text).into_owned()),
            count => text.extend_from_slice(&block[..count]),
        }
    }
}

pub(crate) fn read_at(folder: BorrowedFd, path: impl AsRef<Path>) -> io::Result<String> {
    let file = rustix::fs::openat(
        folder,
        path.as_ref(),
        OFlags::RDONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    reread(std::os::fd::AsFd::as_fd(&file))
}

/// A process that has just ended uses nothing.
pub(crate) fn gone_is_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
            Ok(T::default())
        }
        result => result,
    }
}

pub(crate) fn clock_nanoseconds(clock: libc::clockid_t) -> i128 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call only fills `time`. It fails only for a clock that does not exist.
    unsafe { libc::clock_gettime(clock, &mut time) };
    i128::from(time.tv_sec) * 1_000_000_000 + i128::from(time.tv_nsec)
}

/// Writes a kernel control file, which takes its value in one call.
pub(crate) fn write_at(folder: BorrowedFd, path: impl AsRef<Path>, value: &str) -> io::Result<()> {
    let file = rustix::fs::openat(
        folder,
        path.as_ref(),
        OFlags::WRONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    rustix::io::write(file, value.as_bytes())?;
    Ok(())
}

/// The value after `key` in a kernel file of `key value` lines.
pub(crate) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let value = |line: &'a str| {
        line.strip_prefix(key)
            .filter(|rest| rest.starts_with([' ', '\t']))
    };
    text.lines().find_map(value).map(str::trim)
}

pub(crate) fn number(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.split_whitespace().next()?.parse().ok()
}

/// Whether two processes use one address space. `None` where the kernel or a filter does not answer.
pub(crate) fn share_memory(one: i32, other: i32) -> Option<bool> {
    const KCMP_VM: c_int = 1;
    // SAFETY: the call takes only numbers.
    let order =
        check(unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0usize, 0usize) });
    order.ok().map(|order| order == 0)
}

/// Forks with `clone` flags. Returns the child's id in the parent and `None` in the child.
/// With `cgroup`, the child is born in that cgroup v2 folder, which needs `clone3`.
pub(crate) fn fork(flags: c_int, cgroup: Option<BorrowedFd>) -> io::Result<Option<Pid>> {
    // The task folder has two links, and one more for each thread. Under gVisor they must be counted.
    if rustix::fs::stat("/proc/self/task")?.st_nlink != 3
        && std::fs::read_dir("/proc/self/task")?.count() != 1
    {
        return Err(io::Error::other("the launcher has more than one thread"));
    }
    let family = || (rustix::process::getpid(), rustix::process::getppid());
    let before = family();
    let pid = match cgroup {
        Some(cgroup) => {
            const CLONE_INTO_CGROUP: u64 = 1 << 33;
            // `struct clone_args`: flags first, the exit signal fifth, the cgroup last.
            let mut args = [0u64; 11];
            args[0] = flags as u64 | CLONE_INTO_CGROUP;
            args[4] = if flags & libc::CLONE_PARENT == 0 {
                libc::SIGCHLD as u64
            } else {
                0
            };
            args[10] = cgroup.as_raw_fd() as u64;
            // SAFETY: no memory is shared, and with one thread no lock is held in the child's copy.
            check(unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) })?
        }
        None => {
            // SAFETY: as above.
            check(unsafe { libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD, 0, 0, 0, 0) })?
        }
    };
    if pid == 0 && family() == before {
        return Err(io::Error::other(
            "the kernel reported success but made no process",
        ));
    }
    Ok(Pid::from_raw(pid as i32))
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

pub(crate) fn exit(status: c_int) -> ! {
    // SAFETY: ends the process without running the parent's exit handlers a second time.
    unsafe { libc::_exit(status) }
}

pub(crate) fn unshare(namespace: c_int) -> io::Result<()> {
    // SAFETY: callers pass namespace flags only, which leave the descriptor table alone.
    check(unsafe { libc::unshare(namespace) }).map(drop)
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
pub(crate) unsafe fn wipe_environment() {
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

/// Sets mount attributes and makes the mount private, so that nothing propagates in or out.
pub(crate) fn restrict_mount(
    folder: BorrowedFd,
    path: &CStr,
    attributes: u64,
    recursive: bool,
    idmap: Option<BorrowedFd>,
) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: attributes | idmap.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: idmap.map_or(0, |namespace| namespace.as_raw_fd() as u64),
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (folder, size) = (folder.as_raw_fd(), size_of_val(&change));
    // SAFETY: the path and the structure are valid for the call, and the size is the structure's.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            folder,
            path.as_ptr(),
            flags,
            &change,
            size,
        )
    })
    .map(drop)
}

/// Empties the bounding set, whichever capabilities this kernel knows.
pub(crate) fn drop_bounding_set() -> io::Result<()> {
    for capability in 0..64 as libc::c_ulong {
        // SAFETY: this prctl takes only numbers.
        match check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && capability > 0 => break,
            result => result?,
        };
    }
    Ok(())
}

/// The kernel's Landlock ABI, or `None` where Landlock is not built in or is switched off.
pub(crate) fn landlock_abi() -> io::Result<Option<u32>> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory.
    match check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, ASK_VERSION) }) {
        Ok(0) => Err(io::Error::other("the kernel gave no version")),
        Ok(abi) => Ok(Some(abi as u32)),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EOPNOTSUPP)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

pub(crate) fn landlock_restrict(ruleset: BorrowedFd) -> io::Result<()> {
    // SAFETY: the call takes numbers.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
        .map(drop)
}

/// Sets the ids with which this thread opens files, and returns those that it had.
pub(crate) fn swap_file_ids((uid, gid): (Uid, Gid)) -> io::Result<(Uid, Gid)> {
    // SAFETY: the calls take numbers. Each returns the id that it found, and never an error.
    let swap = || unsafe {
        (
            libc::setfsuid(uid.as_raw()) as u32,
            libc::setfsgid(gid.as_raw()) as u32,
        )
    };
    let (before, after) = (swap(), swap());
    if after != (uid.as_raw(), gid.as_raw()) {
        return Err(Errno::PERM.into());
    }
    Ok((Uid::from_raw(before.0), Gid::from_raw(before.1)))
}

/// Takes ownership of the descriptor that a call returned.
///
/// # Safety
/// `result` must come straight from a call that makes a new descriptor.
pub(crate) unsafe fn new_descriptor(result: impl Into<c_long>) -> io::Result<OwnedFd> {
    match check(result)? {
        // Standard input is always open, so 0 is a filter's pretence of success.
        0 => Err(Errno::BADF.into()),
        // SAFETY: the caller vouches that nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as c_int) }),
    }
}
