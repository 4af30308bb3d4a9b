//! Makes single files in a layer. No call here follows a link, and no file gets a privilege from its archive.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat, Timespec, Timestamps, XattrFlags,
};
use rustix::io::Errno;
use shutfast_layers::marks::OVERLAY_ATTRIBUTES;
use tar::EntryType;

use crate::archive::TarEntry;
use crate::compression::BUFFER_BYTES;

const PAGE_BYTES: usize = 4096;

/// The top folder of a layer. Each method takes a path from there.
pub(super) struct LayerFolder {
    pub path: PathBuf,
    top: OwnedFd,
}

pub(super) fn split(path: &Path) -> (&Path, &OsStr) {
    (
        path.parent().unwrap_or(path),
        path.file_name().unwrap_or_default(),
    )
}

pub(super) fn kind_of(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

pub(super) fn modified_time(status: &Stat) -> Timespec {
    Timespec {
        tv_sec: status.st_mtime,
        tv_nsec: status.st_mtime_nsec as _,
    }
}

impl LayerFolder {
    pub fn new(path: impl Into<PathBuf>) -> io::Result<Self> {
        let path = path.into();
        let top = File::open(&path)?.into();
        Ok(Self { path, top })
    }

    pub fn open(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() {
            Path::new(".")
        } else {
            path
        };
        let mode = if flags.contains(OFlags::CREATE) {
            Mode::RUSR | Mode::WUSR
        } else {
            Mode::empty()
        };
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(rustix::fs::openat2(
            &self.top,
            path,
            flags | OFlags::CLOEXEC,
            mode,
            resolve,
        )?)
    }

    /// The folder that holds `path`, and its name there.
    pub fn place<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = split(path);
        Ok((self.open(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }

    pub fn status(&self, path: &Path) -> io::Result<Option<Stat>> {
        let (parent, name) = self.place(path)?;
        match rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            status => Ok(Some(status?)),
        }
    }

    pub fn read_link(&self, path: &Path) -> io::Result<Vec<u8>> {
        let (parent, name) = self.place(path)?;
        Ok(rustix::fs::readlinkat(parent, name, Vec::new())?.into_bytes())
    }

    pub fn remove(&self, path: &Path, status: &Stat) -> io::Result<()> {
        let (parent, name) = self.place(path)?;
        if kind_of(status).is_dir() {
            return fs::remove_dir_all(self.path.join(path));
        }
        Ok(rustix::fs::unlinkat(parent, name, AtFlags::empty())?)
    }

    /// Makes a regular file, a symbolic link or a FIFO.
    pub fn make(&self, path: &Path, entry: &TarEntry, content: &mut dyn Read) -> io::Result<()> {
        if entry.kind == EntryType::Regular {
            let file = File::from(self.open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
            for (offset, length) in &entry.extents {
                write_extent(&file, *offset, *length, content)?;
            }
            file.set_len(entry.size)?;
            set_attributes(&file, entry)?;
            return set_mode_and_time(&file, entry.mode, entry.modified);
        }
        let (parent, name) = self.place(path)?;
        if entry.kind == EntryType::Symlink {
            rustix::fs::symlinkat(&entry.link[..], &parent, name)?;
        } else {
            rustix::fs::mknodat(&parent, name, FileType::Fifo, plain_mode(entry.mode), 0)?;
        }
        Ok(rustix::fs::utimensat(
            &parent,
            name,
            &times(entry.modified),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Describes a file that is not a folder as an archive would, and opens its content.
    pub fn describe(&self, path: &Path, status: &Stat) -> io::Result<(TarEntry, Box<dyn Read>)> {
        let mut entry = TarEntry {
            kind: EntryType::Fifo,
            path: Vec::new(),
            link: Vec::new(),
            mode: status.st_mode,
            modified: modified_time(status),
            attributes: Vec::new(),
            size: 0,
            extents: Vec::new(),
        };
        if kind_of(status).is_symlink() {
            entry.kind = EntryType::Symlink;
            entry.link = self.read_link(path)?;
        }
        if !kind_of(status).is_file() {
            return Ok((entry, Box::new(io::empty())));
        }
        entry.kind = EntryType::Regular;
        entry.size = status.st_size as u64;
        entry.extents.push((0, entry.size));
        Ok((
            entry,
            Box::new(File::from(self.open(path, OFlags::RDONLY)?)),
        ))
    }
}

/// A stretch of zeros is left as a hole.
fn write_extent(
    file: &File,
    mut offset: u64,
    length: u64,
    content: &mut dyn Read,
) -> io::Result<()> {
    let end = offset + length;
    let mut buffer = vec![0; length.min(BUFFER_BYTES as u64) as usize];
    while offset < end {
        buffer.truncate((end - offset).min(BUFFER_BYTES as u64) as usize);
        content.read_exact(&mut buffer)?;
        let is_zeros = |page: &[u8]| page == &[0; PAGE_BYTES][..page.len()];
        if !buffer.chunks(PAGE_BYTES).all(is_zeros) {
            file.write_all_at(&buffer, offset)?;
        }
        offset += buffer.len() as u64;
    }
    Ok(())
}

/// Only `user.*` is kept, so there are no capabilities, labels or access lists.
pub(super) fn set_attributes(file: &File, entry: &TarEntry) -> io::Result<()> {
    for (name, value) in &entry.attributes {
        if name.starts_with(b"user.") && !name.starts_with(OVERLAY_ATTRIBUTES) {
            rustix::fs::fsetxattr(file, &name[..], value, XattrFlags::empty())?;
        }
    }
    Ok(())
}

pub(super) fn set_mode_and_time(file: &File, mode: u32, modified: Timespec) -> io::Result<()> {
    rustix::fs::fchmod(file, plain_mode(mode))?;
    Ok(rustix::fs::futimens(file, &times(modified))?)
}

/// Leaves out setuid and setgid.
fn plain_mode(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & 0o1777)
}

fn times(modified: Timespec) -> Timestamps {
    Timestamps {
        last_access: modified,
        last_modification: modified,
    }
}
