//! `openat2`, where a host folder is writable. The filter cannot see whether it would make a setuid file, so the
//! guest opens the file. What it cannot do exactly fails with ENOSYS, after which programs use `openat`.
//! In an image, where packages expect to make setuid files, every such open comes here, and those bits are left out.

use std::os::fd::OwnedFd;

use rustix::event::PollFlags;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::pipe::{PipeFlags, SpliceFlags};
use shutfast_sys::{errno_of, is_ready, keyed, procfs};

use super::caller::CallingThread;
use super::resolve::{PathEnd, is_in_proc, resolve};

const OPEN_HOW_BYTES: usize = 24;
/// The kernel's limit is a page. Before Linux 6.4, rustix reads that size from a file that the guest cannot open.
const MAX_OPEN_HOW_BYTES: usize = 4096;
const PIPEFS_MAGIC: i64 = 0x5049_5045;
const TERMINAL_DEVICE: u64 = libc::makedev(5, 0);

/// The third argument of `openat2`.
#[derive(Clone, Copy)]
pub struct OpenHow {
    pub flags: OFlags,
    pub mode: Mode,
    pub rules: ResolveFlags,
}

impl OpenHow {
    /// Copies it from the caller, and fails as the kernel would if it is not valid.
    pub fn read(caller: &CallingThread, arguments: [u64; 6]) -> Result<Self> {
        let [_, _, address, length, ..] = arguments;
        let length = length as usize;
        if length < OPEN_HOW_BYTES {
            return Err(Errno::INVAL);
        }
        if length > MAX_OPEN_HOW_BYTES {
            return Err(Errno::TOOBIG);
        }
        let bytes = caller.read(address, length)?;
        // A newer kernel may know more fields and flags than this code does.
        if bytes[OPEN_HOW_BYTES..].iter().any(|byte| *byte != 0) {
            return Err(Errno::TOOBIG);
        }
        keyed::check_open_how(&bytes).map_err(|error| errno_of(&error))?;
        let [flags, mode, rules] = [0, 1, 2].map(|at| u64::from_ne_bytes(bytes.as_chunks().0[at]));
        if rules >= 2 * ResolveFlags::CACHED.bits() {
            return Err(Errno::INVAL);
        }
        Ok(Self {
            flags: OFlags::from_bits_retain(flags.try_into().or(Err(Errno::INVAL))?),
            mode: Mode::from_raw_mode(mode as u32),
            rules: ResolveFlags::from_bits_retain(rules),
        })
    }

    /// What an older call's arguments mean. The kernel ignores the bits in them that it does not know.
    fn plain(flags: u64, mode: u64) -> Self {
        Self {
            flags: OFlags::from_bits_retain(flags as u32),
            mode: Mode::from_raw_mode(mode as u32 & 0o7777),
            rules: ResolveFlags::empty(),
        }
    }

    /// Whether a link at the end of the path is followed.
    pub fn follows(&self) -> bool {
        let is_exclusive = self.flags.contains(OFlags::CREATE | OFlags::EXCL);
        !is_exclusive && !self.flags.contains(OFlags::NOFOLLOW)
    }
}

/// An open that may have to wait, as for the other end of a FIFO. The guest never blocks, and tries again instead.
pub(super) struct PendingOpen {
    pub how: OpenHow,
    end: PathEnd,
    umask: Mode,
    /// A FIFO that is open for reading, and has had no writer yet.
    fifo: Option<OwnedFd>,
}

impl PendingOpen {
    /// `call` is `openat2`, or one of [`keyed::OPENS`].
    pub fn new(
        caller: &CallingThread,
        call: i64,
        arguments: [u64; 6],
        is_in_image: bool,
    ) -> Result<Self> {
        let [first, second, third, fourth, ..] = arguments;
        let (folder, path, mut how) = match call {
            libc::SYS_openat2 => (first as i32, second, OpenHow::read(caller, arguments)?),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => (libc::AT_FDCWD, first, OpenHow::plain(second, third)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_creat => {
                let flags = libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC;
                (libc::AT_FDCWD, first, OpenHow::plain(flags as u64, second))
            }
            _ => (first as i32, second, OpenHow::plain(third, fourth)),
        };
        if how.mode.intersects(Mode::SUID | Mode::SGID) && !is_in_image {
            return Err(Errno::PERM);
        }
        how.mode -= Mode::SUID | Mode::SGID;
        let path = caller.read_path(path)?;
        if how.flags.contains(OFlags::CREATE) && path.ends_with(b"/") {
            return Err(Errno::ISDIR);
        }
        let mut end = resolve(caller, folder, &path, how.rules, how.follows())?;
        if inspect(&end).is_ok_and(|found| found.st_rdev == TERMINAL_DEVICE)
            && !how.flags.contains(OFlags::PATH)
        {
            end = controlling_terminal(caller)?;
        }
        let mut umask = 0;
        if !how.mode.is_empty() {
            let status = caller.status()?;
            let digits = procfs::field(&status, "Umask:").ok_or(Errno::SRCH)?;
            umask = u32::from_str_radix(digits, 8).or(Err(Errno::SRCH))?;
        }
        Ok(Self {
            how,
            end,
            umask: Mode::from_raw_mode(umask),
            fifo: None,
        })
    }

    /// Returns `None` if the caller would still be waiting.
    pub fn attempt(&mut self) -> Result<Option<OwnedFd>> {
        let flags = self.how.flags;
        let may_wait = !flags.contains(OFlags::NONBLOCK);
        let file = match self.fifo.take().map_or_else(|| self.open(), Ok) {
            // The FIFO has no reader.
            Err(Errno::NXIO) if may_wait && kind_of(&self.end)? == FileType::Fifo => {
                return Ok(None);
            }
            // Another process holds a lease.
            Err(Errno::AGAIN) if may_wait => return Ok(None),
            file => file?,
        };
        let found = rustix::fs::fstat(&file)?;
        // Yama may keep the caller from another process's `mem`, though it lets the guest, their ancestor, in.
        let is_folder = FileType::from_raw_mode(found.st_mode).is_dir();
        if is_in_proc(&file)? && !is_folder && found.st_mode & libc::S_IROTH == 0 {
            return Err(Errno::NOSYS);
        }
        if !may_wait {
            return Ok(Some(file));
        }
        let is_fifo = FileType::from_raw_mode(found.st_mode) == FileType::Fifo;
        let reads_only = !flags.intersects(OFlags::ACCMODE | OFlags::PATH);
        if is_fifo && reads_only && awaits_writer(&file)? {
            self.fifo = Some(file);
            return Ok(None);
        }
        rustix::fs::fcntl_setfl(&file, rustix::fs::fcntl_getfl(&file)? - OFlags::NONBLOCK)?;
        Ok(Some(file))
    }

    fn open(&self) -> Result<OwnedFd> {
        // A terminal must not become the guest's own.
        let extra = OFlags::NONBLOCK | OFlags::NOCTTY;
        if self.how.flags.contains(OFlags::PATH) {
            // A listener cannot hand over a descriptor that has `O_PATH`, so the caller gets one that can also read.
            let file = PathEnd::File(self.end.open(self.how.flags, Mode::empty())?);
            return match kind_of(&file)? {
                FileType::Directory | FileType::RegularFile => {
                    file.open(extra, Mode::empty()).or(Err(Errno::NOSYS))
                }
                _ => Err(Errno::NOSYS),
            };
        }
        let own_umask = rustix::process::umask(self.umask);
        let opened = self.end.open(self.how.flags | extra, self.how.mode);
        rustix::process::umask(own_umask);
        opened
    }
}

fn inspect(end: &PathEnd) -> Result<rustix::fs::Stat> {
    rustix::fs::fstat(end.open(OFlags::PATH, Mode::empty())?)
}

fn kind_of(end: &PathEnd) -> Result<FileType> {
    Ok(FileType::from_raw_mode(inspect(end)?.st_mode))
}

/// What /dev/tty stands for. Every terminal in a sandbox is in its /dev/pts.
fn controlling_terminal(caller: &CallingThread) -> Result<PathEnd> {
    let stat = procfs::read_at(CWD, format!("/proc/{}/stat", caller.id)).or(Err(Errno::NOSYS))?;
    let (_, after_name) = stat.rsplit_once(") ").ok_or(Errno::SRCH)?;
    let device = after_name.split(' ').nth(4).ok_or(Errno::SRCH)?;
    match device.parse().or(Err(Errno::NXIO))? {
        0 => Err(Errno::NXIO),
        device => {
            let path = format!("/dev/pts/{}", libc::minor(device));
            resolve(
                caller,
                libc::AT_FDCWD,
                path.as_bytes(),
                ResolveFlags::empty(),
                false,
            )
        }
    }
}

/// Whether a blocking open of this FIFO for reading would not have returned yet.
fn awaits_writer(fifo: &OwnedFd) -> Result<bool> {
    let is_pipe = rustix::fs::fstatfs(fifo)?.f_type == PIPEFS_MAGIC;
    let has_news = is_ready(fifo, PollFlags::IN, std::time::Duration::ZERO);
    if is_pipe || has_news.map_err(|error| errno_of(&error))? {
        return Ok(false);
    }
    // This takes nothing out of the FIFO, and gives 0 only if it has no writer.
    let (_reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    Ok(rustix::pipe::tee(fifo, writer, 1, SpliceFlags::NONBLOCK) == Ok(0))
}
