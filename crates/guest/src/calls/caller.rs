//! The thread that waits in a call: its memory, its descriptors and its state.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags};
use shutfast_sys::{errno_of, keyed, procfs};

use super::opener::TaskFile;

pub struct CallingThread<'a> {
    pub id: Pid,
    memory: OwnedFd,
    source: FileSource<'a>,
}

enum FileSource<'a> {
    Proc(OwnedFd),
    Opener(&'a UnixStream),
}

impl FileSource<'_> {
    fn open(&self, task: Pid, file: TaskFile) -> Result<OwnedFd> {
        let opened = match self {
            Self::Proc(proc) => file.open(proc.as_fd(), task.as_raw_pid()),
            Self::Opener(opener) => file.ask_for(opener, task.as_raw_pid()),
        };
        opened.map_err(|error| errno_of(&error))
    }
}

impl<'a> CallingThread<'a> {
    /// Returns `None` if its memory is out of reach: it is undumpable, or Yama forbids all tracing.
    pub fn reach(id: Pid, opener: Option<&'a UnixStream>) -> Option<Self> {
        let source = match opener {
            Some(opener) => FileSource::Opener(opener),
            None => FileSource::Proc(procfs::open("/proc", OFlags::PATH).ok()?),
        };
        let memory = source.open(id, TaskFile::Memory).ok()?;
        Some(Self { id, memory, source })
    }

    /// For a thread whose memory was opened before it became undumpable. Its descriptors are out of reach.
    pub fn with_memory(id: Pid, memory: OwnedFd) -> Option<Self> {
        let source = FileSource::Proc(procfs::open("/proc", OFlags::PATH).ok()?);
        Some(Self { id, memory, source })
    }

    /// Gives fewer bytes if the memory ends sooner.
    fn read_up_to(&self, address: u64, max: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; max];
        let count = rustix::io::pread(&self.memory, &mut bytes, address).or(Err(Errno::FAULT))?;
        bytes.truncate(count);
        Ok(bytes)
    }

    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let bytes = self.read_up_to(address, length)?;
        if bytes.len() < length {
            return Err(Errno::FAULT);
        }
        Ok(bytes)
    }

    /// Reads a string, which with its NUL takes at most `max` bytes.
    pub(super) fn read_string(&self, address: u64, max: usize) -> Result<Vec<u8>> {
        let bytes = self.read_up_to(address, max)?;
        match CStr::from_bytes_until_nul(&bytes) {
            Ok(string) => Ok(string.to_bytes().into()),
            Err(_) if bytes.len() < max => Err(Errno::FAULT),
            Err(_) => Err(Errno::NAMETOOLONG),
        }
    }

    pub fn read_path(&self, address: u64) -> Result<Vec<u8>> {
        const USUAL_BYTES: usize = 256;
        match self.read_string(address, USUAL_BYTES) {
            Err(Errno::NAMETOOLONG) => self.read_string(address, libc::PATH_MAX as usize),
            read => read,
        }
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        match rustix::io::pwrite(&self.memory, bytes, address) {
            Ok(count) if count == bytes.len() => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }

    /// Opens, with `O_PATH`, the file behind a descriptor or `AT_FDCWD`.
    pub fn descriptor(&self, number: i32) -> Result<OwnedFd> {
        let file = match number {
            libc::AT_FDCWD => TaskFile::WorkingFolder,
            _ => TaskFile::Descriptor(number),
        };
        match self.source.open(self.id, file) {
            Err(Errno::NOENT) => Err(Errno::BADF),
            opened => opened,
        }
    }

    /// The open file itself. The host is not asked, since it could not tell whose pidfd it was sent.
    pub(super) fn copy_descriptor(&self, number: i32) -> Result<OwnedFd> {
        let pidfd = rustix::process::pidfd_open(self.process()?, PidfdFlags::empty())?;
        keyed::copy_descriptor(pidfd.as_fd(), number).map_err(|error| errno_of(&error))
    }

    /// The text of its `status` in /proc.
    pub fn status(&self) -> Result<String> {
        let file = self.source.open(self.id, TaskFile::Status)?;
        procfs::reread(file.as_fd()).map_err(|error| errno_of(&error))
    }

    pub fn process(&self) -> Result<Pid> {
        let id = procfs::number(&self.status()?, "Tgid:").ok_or(Errno::SRCH)?;
        Pid::from_raw(id as i32).ok_or(Errno::SRCH)
    }
}
