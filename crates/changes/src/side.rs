//! One side of a comparison: the host's folders, or the work. Both are addressed by the host's paths, and no
//! link is followed in either.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use shutfast_layers::job::JobAccess;
use shutfast_layers::walk::{self, WalkEntry};

use crate::change::ComparedFile;
use crate::digest;
use crate::errors::about;
use crate::inventory::{FileStamp, MAX_NAMES};

/// Where the folders under review and their work are. All paths are real.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WorkPlaces {
    /// The workspace, and then its repository if that is elsewhere.
    pub folders: Vec<OsString>,
    pub work: WorkPlace,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum WorkPlace {
    /// The files of an upper layer over the one folder.
    Layer(OsString),
    /// Each folder's copy is at its own path beneath this one, so relative paths between the folders still hold.
    Copies(OsString),
}

impl WorkPlaces {
    pub fn workspace(&self) -> &Path {
        Path::new(&self.folders[0])
    }

    pub fn is_overlay(&self) -> bool {
        matches!(self.work, WorkPlace::Layer(_))
    }

    /// Where the work has a path of the host's. `None` if that is not under review.
    pub fn work_path(&self, host: &Path) -> Option<PathBuf> {
        let top = self.folders.iter().find(|top| host.starts_with(top))?;
        let (work, rest) = match &self.work {
            WorkPlace::Layer(files) => (files, host.strip_prefix(top).ok()?),
            WorkPlace::Copies(root) => (root, host.strip_prefix("/").ok()?),
        };
        Some(Path::new(work).iter().chain(rest).collect())
    }

    /// The host's path for one in the copies.
    pub fn original_of(&self, copy: &Path) -> Option<PathBuf> {
        let WorkPlace::Copies(root) = &self.work else {
            return None;
        };
        Some(Path::new("/").join(copy.strip_prefix(root).ok()?))
    }

    /// The text with each path in the copies turned into the host's. `None` if it has no such path.
    pub fn with_originals(&self, text: &str) -> Option<String> {
        let WorkPlace::Copies(root) = &self.work else {
            return None;
        };
        let start = format!("{}/", root.to_str()?);
        text.contains(&start).then(|| text.replace(&start, "/"))
    }

    /// A path as the user is shown it, which is from the workspace if it lies there.
    pub fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(self.workspace()).unwrap_or(path)
    }

    fn work_root(&self) -> &OsStr {
        let (WorkPlace::Layer(root) | WorkPlace::Copies(root)) = &self.work;
        root
    }

    pub fn to_read(&self) -> JobAccess {
        let access = JobAccess::default().read(self.work_root());
        self.folders.iter().fold(access, JobAccess::read)
    }

    pub fn to_write_work(&self) -> JobAccess {
        let access = JobAccess::default().write(self.work_root());
        self.folders.iter().fold(access, JobAccess::read)
    }

    pub fn to_write_host(&self) -> JobAccess {
        let access = JobAccess::default().read(self.work_root());
        self.folders.iter().fold(access, JobAccess::write)
    }
}

pub(crate) struct Side<'a> {
    places: &'a WorkPlaces,
    /// One for each folder under review.
    tops: Vec<OwnedFd>,
    is_work: bool,
}

impl<'a> Side<'a> {
    pub fn host(places: &'a WorkPlaces) -> io::Result<Self> {
        Self::open(places, false)
    }

    pub fn work(places: &'a WorkPlaces) -> io::Result<Self> {
        Self::open(places, true)
    }

    fn open(places: &'a WorkPlaces, is_work: bool) -> io::Result<Self> {
        let mut tops = Vec::new();
        for folder in places.folders.iter().map(Path::new) {
            let work = places.work_path(folder).filter(|_| is_work);
            let path = work.as_deref().unwrap_or(folder);
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let top =
                rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
            tops.push(about(path, top.map_err(io::Error::from))?);
        }
        Ok(Self {
            places,
            tops,
            is_work,
        })
    }

    pub fn tops(&self) -> &[OwnedFd] {
        &self.tops
    }

    /// The top of the folder under review that holds `path`, and the rest of the path.
    pub fn top_of<'p>(&self, path: &'p Path) -> io::Result<(&OwnedFd, &'p Path)> {
        let mut tops = self.places.folders.iter().zip(&self.tops);
        let found = tops.find_map(|(top, opened)| Some((opened, path.strip_prefix(top).ok()?)));
        found.ok_or(io::ErrorKind::InvalidInput.into())
    }

    pub fn folder(&self, path: &Path) -> io::Result<OwnedFd> {
        let (top, rest) = self.top_of(path)?;
        walk::open_beneath(top, rest)
    }

    /// The folder that holds `path`, and the name in it.
    pub fn entry<'p>(&self, path: &'p Path) -> io::Result<(OwnedFd, &'p OsStr)> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        Ok((self.folder(parent)?, name))
    }

    /// `None` if there is no such file, or if a name on the way is not a folder.
    pub fn stamp(&self, path: &Path) -> io::Result<Option<FileStamp>> {
        let (folder, name) = match self.entry(path) {
            Err(error) if is_absent(&error) => return Ok(None),
            entry => about(path, entry)?,
        };
        let status = about(path, walk::status(folder, name))?;
        Ok(status.as_ref().map(FileStamp::of))
    }

    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let (folder, name) = self.entry(path)?;
        let file = File::from(walk::open_file(folder, name)?);
        if !file.metadata()?.is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(file)
    }

    /// `None` if the file is larger than `max_bytes`, is gone, or may not be read.
    pub fn read_small(&self, path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
        let file = match self.open_file(path) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let mut content = Vec::new();
        file.take(max_bytes + 1).read_to_end(&mut content)?;
        Ok((content.len() as u64 <= max_bytes).then_some(content))
    }

    /// A link that leads into a copy is read as one that leads to the original.
    pub fn read_link(&self, path: &Path) -> io::Result<Vec<u8>> {
        let (folder, name) = self.entry(path)?;
        let target = rustix::fs::readlinkat(folder, name, Vec::new())?.into_bytes();
        let original = self.places.original_of(OsStr::from_bytes(&target).as_ref());
        Ok(match original.filter(|_| self.is_work) {
            Some(original) => original.into_os_string().into_vec(),
            None => target,
        })
    }

    /// Reads the file that has this stamp.
    pub fn state(&self, path: &Path, stamp: FileStamp) -> io::Result<ComparedFile> {
        let digest = match stamp.kind() {
            FileType::RegularFile => self
                .open_file(path)
                .and_then(|file| digest::of_file(path, &file)),
            FileType::Symlink => self
                .read_link(path)
                .map(|target| digest::of_bytes(path, &target)),
            _ => Ok([0; 32]),
        };
        Ok(ComparedFile {
            stamp,
            digest: Some(about(path, digest)?),
        })
    }

    /// Whether the path now has this kind, mode and content.
    pub fn holds(&self, path: &Path, wanted: &ComparedFile) -> io::Result<bool> {
        let Some(stamp) = self.stamp(path)? else {
            return Ok(false);
        };
        let may_match = stamp.size == wanted.stamp.size
            || stamp.kind() != FileType::RegularFile
            || digest::may_be_git_index(path);
        if !may_match || stamp.kind() != wanted.kind() || wanted.digest.is_none() {
            return Ok(false);
        }
        Ok(self.state(path, stamp)?.is_same_as(wanted))
    }

    /// Visits every entry with its host path. `visit` says whether to go into a folder.
    pub fn walk(
        &self,
        mut visit: impl FnMut(&Path, &WalkEntry) -> io::Result<bool>,
    ) -> io::Result<()> {
        let folders = &self.places.folders;
        let mut count = 0;
        for (top, opened) in folders.iter().zip(&self.tops) {
            walk::walk(opened, &mut |entry| {
                count += 1;
                if count > MAX_NAMES {
                    let message = format!("there are more than {MAX_NAMES} files and folders");
                    return Err(io::Error::new(io::ErrorKind::QuotaExceeded, message));
                }
                let path = Path::new(top).join(entry.path);
                // A worktree may lie in its own repository's folder.
                if folders.iter().any(|other| other == path.as_os_str()) {
                    return Ok(false);
                }
                about(&path, visit(&path, entry))
            })?;
        }
        Ok(())
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
    )
}
