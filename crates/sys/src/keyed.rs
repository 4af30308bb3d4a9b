//! The calls that a guest makes while it answers a workload's.
//!
//! The guest is under the same filter as its workloads, so these calls would be passed back to it. They carry a
//! random key in their sixth argument, which the kernel ignores and the filter lets pass. The key is in the memory
//! of undumpable processes only, and an `exec` wipes it.

use std::ffi::{CStr, c_int, c_long};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::Pid;
use rustix::rand::GetRandomFlags;

use crate::result::{check, new_descriptor};

const CALLS: [i64; 8] = [
    libc::SYS_fallocate,
    libc::SYS_fchmodat,
    libc::SYS_landlock_restrict_self,
    libc::SYS_openat2,
    libc::SYS_pidfd_getfd,
    libc::SYS_sched_setaffinity,
    libc::SYS_setsockopt,
    libc::SYS_sysinfo,
];
/// The calls that are answered with [`chmod`].
pub const CHMODS: &[i64] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    crate::seccomp::FCHMODAT2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
];
/// The calls that can create a file, and have its mode as an argument.
pub const OPENS: &[i64] = &[
    libc::SYS_openat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_open,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_creat,
];
/// The calls that are answered with [`rename`].
#[cfg(target_arch = "x86_64")]
pub const RENAMES: &[i64] = &[libc::SYS_rename, libc::SYS_renameat, libc::SYS_renameat2];
/// The `libc` crate lacks the number of `renameat` here.
#[cfg(target_arch = "aarch64")]
pub const RENAMES: &[i64] = &[38, libc::SYS_renameat2];
pub const KEY_ARGUMENT: u32 = 5;

static KEY: AtomicU64 = AtomicU64::new(0);

/// Every call that this module makes. Only the guest of an overlay renames.
pub fn calls(renames: bool) -> impl Iterator<Item = i64> {
    CALLS
        .into_iter()
        .chain(renames.then_some(libc::SYS_renameat2))
}

/// Gives this process a new key, and returns it for the filter.
pub fn draw_key() -> io::Result<u64> {
    let mut bytes = [0; 8];
    if rustix::rand::getrandom(&mut bytes, GetRandomFlags::empty())? != bytes.len() {
        return Err(io::Error::other("the kernel gave too few random bytes"));
    }
    let key = u64::from_ne_bytes(bytes);
    KEY.store(key, Ordering::Relaxed);
    Ok(key)
}

/// # Safety
/// `arguments` must be what the call takes.
unsafe fn call(number: c_long, arguments: [usize; 5]) -> c_long {
    let [a, b, c, d, e] = arguments;
    // SAFETY: the caller's promise. None of these calls has a sixth argument.
    unsafe { libc::syscall(number, a, b, c, d, e, KEY.load(Ordering::Relaxed)) }
}

/// `path` is absolute.
pub fn chmod(path: &CStr, mode: u32) -> io::Result<()> {
    let arguments = [0, path.as_ptr() as usize, mode as usize, 0, 0];
    // SAFETY: the call reads the string.
    check(unsafe { call(libc::SYS_fchmodat, arguments) }).map(drop)
}

/// Each side is a folder and a name in it.
pub fn rename(
    from: (BorrowedFd, &CStr),
    to: (BorrowedFd, &CStr),
    flags: rustix::fs::RenameFlags,
) -> io::Result<()> {
    let arguments = [
        from.0.as_raw_fd() as usize,
        from.1.as_ptr() as usize,
        to.0.as_raw_fd() as usize,
        to.1.as_ptr() as usize,
        flags.bits() as usize,
    ];
    // SAFETY: the call reads the two strings.
    check(unsafe { call(libc::SYS_renameat2, arguments) }).map(drop)
}

pub fn fallocate(file: BorrowedFd, mode: c_int, offset: u64, length: u64) -> io::Result<()> {
    let file = file.as_raw_fd() as usize;
    let arguments = [file, mode as usize, offset as usize, length as usize, 0];
    // SAFETY: the call takes numbers.
    check(unsafe { call(libc::SYS_fallocate, arguments) }).map(drop)
}

/// Puts the calling thread under a Landlock ruleset, for good.
pub fn restrict_self(ruleset: BorrowedFd) -> io::Result<()> {
    let arguments = [ruleset.as_raw_fd() as usize, 0, 0, 0, 0];
    // SAFETY: the call takes numbers.
    check(unsafe { call(libc::SYS_landlock_restrict_self, arguments) }).map(drop)
}

/// Has the kernel check the bytes of a `struct open_how`, and opens nothing.
pub fn check_open_how(how: &[u8]) -> io::Result<()> {
    let (path, address) = (c"".as_ptr() as usize, how.as_ptr() as usize);
    // SAFETY: the call reads the string and the slice. It checks the slice, and then fails on the path or on
    // the descriptor.
    match check(unsafe { call(libc::SYS_openat2, [usize::MAX, path, address, how.len(), 0]) }) {
        Err(error) if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EBADF)) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// Copies a descriptor of the process that `pidfd` stands for.
pub fn copy_descriptor(pidfd: BorrowedFd, number: c_int) -> io::Result<OwnedFd> {
    let arguments = [pidfd.as_raw_fd() as usize, number as usize, 0, 0, 0];
    // SAFETY: the call takes numbers, and makes a new descriptor.
    unsafe { new_descriptor(call(libc::SYS_pidfd_getfd, arguments)) }
}

pub fn set_affinity(task: Pid, mask: &[u8]) -> io::Result<()> {
    let task = task.as_raw_pid() as usize;
    let arguments = [task, mask.len(), mask.as_ptr() as usize, 0, 0];
    // SAFETY: the call reads the slice.
    check(unsafe { call(libc::SYS_sched_setaffinity, arguments) }).map(drop)
}

/// Sets an option of the level `SOL_SOCKET` whose value is a number.
pub fn set_socket_option(socket: BorrowedFd, option: c_int, value: u32) -> io::Result<()> {
    let arguments = [
        socket.as_raw_fd() as usize,
        libc::SOL_SOCKET as usize,
        option as usize,
        &raw const value as usize,
        size_of_val(&value),
    ];
    // SAFETY: the call reads `value`.
    check(unsafe { call(libc::SYS_setsockopt, arguments) }).map(drop)
}

/// The bytes of the host's `struct sysinfo`.
pub fn sysinfo() -> io::Result<[u8; size_of::<libc::sysinfo>()]> {
    let mut bytes = [0; size_of::<libc::sysinfo>()];
    // SAFETY: the call fills that many bytes.
    check(unsafe { call(libc::SYS_sysinfo, [bytes.as_mut_ptr() as usize, 0, 0, 0, 0]) })?;
    Ok(bytes)
}
