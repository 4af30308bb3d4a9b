//! Sends a tree through a pipe with what tar would lose: holes, attributes, FIFOs and times to the nanosecond.
//!
//! After [`TREE_MAGIC`] come records, each with its length. Owners and set-id bits are not sent.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Stat, Timespec, Timestamps, UTIME_OMIT, XattrFlags,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::file_copy::{attributes, next_data};
use crate::walk::{self, as_path, kind};

/// No tar or gzip file starts like this.
pub const TREE_MAGIC: &[u8] = b"\0shutfast tree 1";
const DATA_BYTES: u64 = 1 << 16;
const MAX_RECORD_BYTES: usize = 1 << 17;

#[derive(Serialize, Deserialize)]
enum TreeRecord {
    /// Its entries and attributes follow, up to an `End`. The top folder has only those.
    Folder(CString),
    /// With its size. Its data and attributes follow, up to an `End`.
    File(CString, u64),
    Data(u64, #[serde(with = "serde_bytes")] Vec<u8>),
    Attribute(Vec<u8>, Vec<u8>),
    End(ModeAndTime),
    Symlink(CString, CString, ModeAndTime),
    Fifo(CString, ModeAndTime),
    /// Another name for the file that has this folder and name.
    Link(CString, OsString, CString),
}

#[derive(Serialize, Deserialize)]
struct ModeAndTime {
    mode: u32,
    seconds: i64,
    nanoseconds: i64,
}

impl ModeAndTime {
    fn of(status: &Stat) -> Self {
        Self {
            mode: status.st_mode,
            seconds: status.st_mtime as _,
            nanoseconds: status.st_mtime_nsec as _,
        }
    }

    fn mode(&self) -> Mode {
        Mode::from_raw_mode(self.mode) - (Mode::SUID | Mode::SGID)
    }

    fn times(&self) -> Timestamps {
        let at = |tv_sec, tv_nsec| Timespec { tv_sec, tv_nsec };
        Timestamps {
            last_access: at(0, UTIME_OMIT),
            last_modification: at(self.seconds, self.nanoseconds as _),
        }
    }
}

/// Sends all that `top` holds, apart from sockets and devices. No link is followed.
pub fn write_tree(top: impl AsFd, output: &mut dyn Write) -> io::Result<()> {
    output.write_all(TREE_MAGIC)?;
    let mut writer = TreeWriter {
        output,
        first_names: HashMap::new(),
    };
    writer.write_folder(top.as_fd(), Path::new(""))
}

struct TreeWriter<'a> {
    output: &'a mut dyn Write,
    /// The folder and name under which each file that has several names was sent, by device and inode.
    first_names: HashMap<(u64, u64), (OsString, CString)>,
}

impl TreeWriter<'_> {
    fn write_folder(&mut self, folder: BorrowedFd, path: &Path) -> io::Result<()> {
        walk::check_depth(path.iter().count())?;
        for name in walk::names(folder)? {
            // An entry is opened before anything of it is sent, so one that has just gone can be left out.
            match self.write_entry(folder, &name, path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
                    let message = format!("{}: {error}", path.join(as_path(&name)).display());
                    return Err(io::Error::new(error.kind(), message));
                }
                written => written?,
            }
        }
        self.end(folder)
    }

    fn write_entry(&mut self, folder: BorrowedFd, name: &CStr, path: &Path) -> io::Result<()> {
        let status = walk::status(folder, name)?.ok_or(io::ErrorKind::NotFound)?;
        let identity = (status.st_dev, status.st_ino);
        if let Some((at, first)) = self.first_names.get(&identity).cloned() {
            return self.send(&TreeRecord::Link(name.into(), at, first));
        }
        let metadata = ModeAndTime::of(&status);
        match kind(&status) {
            FileType::Directory => {
                let inner = walk::open_folder(folder, name)?;
                self.send(&TreeRecord::Folder(name.into()))?;
                return match self.write_folder(inner.as_fd(), &path.join(as_path(name))) {
                    // It was removed before it could be listed.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        self.send(&TreeRecord::End(metadata))
                    }
                    written => written,
                };
            }
            FileType::RegularFile => {
                let file = File::from(walk::open_file(folder, name)?);
                self.write_file(&file, name, status.st_size as u64)?;
            }
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
                self.send(&TreeRecord::Symlink(name.into(), target, metadata))?;
            }
            FileType::Fifo => self.send(&TreeRecord::Fifo(name.into(), metadata))?,
            _ => return Ok(()),
        }
        if status.st_nlink > 1 {
            self.first_names
                .insert(identity, (path.into(), name.into()));
        }
        Ok(())
    }

    fn write_file(&mut self, file: &File, name: &CStr, size: u64) -> io::Result<()> {
        self.send(&TreeRecord::File(name.into(), size))?;
        let mut offset = 0;
        while let Some(data) = next_data(file, offset, size)? {
            let mut bytes = vec![0; (data.end - data.start).min(DATA_BYTES) as usize];
            let count = file.read_at(&mut bytes, data.start)?;
            if count == 0 {
                break;
            }
            bytes.truncate(count);
            self.send(&TreeRecord::Data(data.start, bytes))?;
            offset = data.start + count as u64;
        }
        self.end(file.as_fd())
    }

    fn end(&mut self, opened: BorrowedFd) -> io::Result<()> {
        for (name, value) in attributes(opened)? {
            self.send(&TreeRecord::Attribute(name, value))?;
        }
        let status = rustix::fs::fstat(opened)?;
        self.send(&TreeRecord::End(ModeAndTime::of(&status)))
    }

    fn send(&mut self, record: &TreeRecord) -> io::Result<()> {
        let bytes = postcard::to_stdvec(record).map_err(io::Error::other)?;
        self.output.write_all(&(bytes.len() as u32).to_le_bytes())?;
        self.output.write_all(&bytes)
    }
}

/// Fills the empty folder `top` from what follows [`TREE_MAGIC`]. Nothing is written outside it.
pub fn read_tree(input: &mut dyn Read, top: impl AsFd) -> io::Result<()> {
    let top = top.as_fd();
    if !walk::names(top)?.is_empty() {
        return Err(io::Error::other("it can only fill an empty folder"));
    }
    let mut reader = TreeReader { input, top };
    let metadata = reader.read_folder(top, 0)?;
    // The top folder may be a mount that the caller can write to, and does not own.
    match finish(top, &metadata) {
        Err(Errno::PERM) => Ok(()),
        finished => Ok(finished?),
    }
}

struct TreeReader<'a> {
    input: &'a mut dyn Read,
    top: BorrowedFd<'a>,
}

impl TreeReader<'_> {
    fn read_folder(&mut self, folder: BorrowedFd, depth: usize) -> io::Result<ModeAndTime> {
        walk::check_depth(depth)?;
        let no_follow = AtFlags::SYMLINK_NOFOLLOW;
        loop {
            match self.receive()? {
                TreeRecord::Folder(name) => {
                    rustix::fs::mkdirat(folder, checked(&name)?, Mode::RWXU)?;
                    let inner = walk::open_folder(folder, &name)?;
                    let metadata = self.read_folder(inner.as_fd(), depth + 1)?;
                    finish(inner.as_fd(), &metadata)?;
                }
                TreeRecord::File(name, size) => {
                    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                    let mode = Mode::RUSR | Mode::WUSR;
                    let file = rustix::fs::openat(folder, checked(&name)?, flags, mode)?;
                    self.read_file(&file.into(), size)?;
                }
                TreeRecord::Symlink(name, target, metadata) => {
                    rustix::fs::symlinkat(target, folder, checked(&name)?)?;
                    rustix::fs::utimensat(folder, &name, &metadata.times(), no_follow)?;
                }
                TreeRecord::Fifo(name, metadata) => {
                    rustix::fs::mknodat(folder, checked(&name)?, FileType::Fifo, Mode::RUSR, 0)?;
                    finish(walk::open_file(folder, &name)?.as_fd(), &metadata)?;
                }
                TreeRecord::Link(name, at, first) => {
                    let at = walk::open_beneath(self.top, Path::new(&at))?;
                    let (first, name) = (checked(&first)?, checked(&name)?);
                    rustix::fs::linkat(at, first, folder, name, AtFlags::empty())?;
                }
                TreeRecord::Attribute(name, value) => set_attribute(folder, &name, &value)?,
                TreeRecord::End(metadata) => return Ok(metadata),
                TreeRecord::Data(..) => return Err(damaged()),
            }
        }
    }

    fn read_file(&mut self, file: &File, size: u64) -> io::Result<()> {
        file.set_len(size)?;
        loop {
            match self.receive()? {
                TreeRecord::Data(offset, bytes) => file.write_all_at(&bytes, offset)?,
                TreeRecord::Attribute(name, value) => set_attribute(file.as_fd(), &name, &value)?,
                TreeRecord::End(metadata) => return Ok(finish(file.as_fd(), &metadata)?),
                _ => return Err(damaged()),
            }
        }
    }

    fn receive(&mut self) -> io::Result<TreeRecord> {
        let mut length = [0; 4];
        self.input.read_exact(&mut length).map_err(|_| damaged())?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_RECORD_BYTES {
            return Err(damaged());
        }
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes).map_err(|_| damaged())?;
        postcard::from_bytes(&bytes).map_err(|_| damaged())
    }
}

fn set_attribute(opened: BorrowedFd, name: &[u8], value: &[u8]) -> io::Result<()> {
    match rustix::fs::fsetxattr(opened, name, value, XattrFlags::empty()) {
        // No program there could have read it.
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn finish(opened: BorrowedFd, metadata: &ModeAndTime) -> rustix::io::Result<()> {
    rustix::fs::fchmod(opened, metadata.mode())?;
    rustix::fs::futimens(opened, &metadata.times())
}

fn checked(name: &CStr) -> io::Result<&CStr> {
    if name.to_bytes().contains(&b'/') || [c".", c".."].contains(&name) {
        return Err(damaged());
    }
    Ok(name)
}

fn damaged() -> io::Error {
    io::Error::other("it is not a whole archive")
}
