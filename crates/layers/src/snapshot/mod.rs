//! The confined jobs that make the layers of snapshots, and that merge them.

mod delta;
mod index;
mod mark_list;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, CWD};
use serde::{Deserialize, Serialize};
use shutfast_api::{Code, Error};

use self::delta::{DeltaRequest, write_delta};
use self::index::{TreeIndex, keeps_change_times};
pub use self::mark_list::{ListMarks, RestoreMarks};
use crate::copy::{Marks, copy_tree};
use crate::job::{Job, JobAccess, run_confined};
use crate::measure::{hidden_bytes, stored_bytes};
use crate::walk::{self, kind};

/// Up to this much is flushed file by file. More is left to one flush of the whole file system, which is quicker
/// for many files, but also waits for what everyone else has written.
const MAX_FILES_FLUSHED_ALONE: usize = 256;

/// Copies what has changed in a tree to a new layer, and puts that on the disk.
#[derive(Serialize, Deserialize)]
pub struct SaveLayer {
    pub source: OsString,
    /// `Keep` if the source is an upper layer, and `Drop` if it is a plain folder.
    pub marks: Marks,
    /// Whether the files of the source's owner become the caller's. A back end may have lent them to another user.
    pub takes_ownership: bool,
    /// A file that describes the source as `lower` has it, or is empty if `lower` has nothing of the source.
    /// The job brings it up to date.
    pub index: OsString,
    /// The layers that the new one will lie on, topmost first.
    pub lower: Vec<OsString>,
    /// An empty folder.
    pub target: OsString,
    pub max_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SavedLayer {
    pub bytes: u64,
    /// See [`hidden_bytes`].
    pub hidden_bytes: u64,
    /// False if the file system cannot tell what changes from now on.
    pub has_index: bool,
}

impl SaveLayer {
    pub fn run_confined(&self) -> Result<SavedLayer, Error> {
        let access = JobAccess::default().read(&self.source).write(&self.index);
        let access = self.lower.iter().fold(access, JobAccess::read);
        run_confined(self, &access.write(&self.target))
    }

    fn save(&self) -> io::Result<SavedLayer> {
        let source = walk::open_folder(CWD, &self.source)?;
        let target = walk::open_folder(CWD, &self.target)?;
        let earlier = match fs::read(&self.index)?.as_slice() {
            [] => TreeIndex::default(),
            bytes => postcard::from_bytes(bytes).map_err(io::Error::other)?,
        };
        let request = DeltaRequest {
            source: source.as_fd(),
            target: target.as_fd(),
            marks: self.marks,
            takes_ownership: self.takes_ownership,
            max_bytes: self.max_bytes,
        };
        let index = write_delta(&request, earlier)?;
        walk::unlock(&target)?;
        flush(&target)?;
        // Only the running server trusts an index, so it need not be flushed. What is left of a longer one is not read.
        let index = postcard::to_stdvec(&index).map_err(io::Error::other)?;
        let mut file = File::options().write(true).open(&self.index)?;
        file.write_all(&index)?;
        Ok(SavedLayer {
            bytes: stored_bytes(&target)?,
            hidden_bytes: hidden_bytes(Path::new(&self.target), &self.lower)?,
            has_index: keeps_change_times(&source)?,
        })
    }
}

impl Job for SaveLayer {
    const NAME: &str = "save-layer";
    type Output = SavedLayer;

    fn run(self) -> Result<SavedLayer, Error> {
        self.save().map_err(explain)
    }
}

/// Copies layers into one folder. Its output is the bytes that the folder then holds.
#[derive(Serialize, Deserialize)]
pub struct MergeLayers {
    layers: Vec<OsString>,
    target: OsString,
    marks: Marks,
    flushes: bool,
}

impl MergeLayers {
    /// Makes one layer that acts as `layers` do, the first on top, and puts it on the disk.
    pub fn into_layer(layers: &[PathBuf], target: &Path, marks: Marks) -> Result<u64, Error> {
        Self::run_confined(layers, target, marks, true)
    }

    /// Makes a plain folder of what `layers` show. `flushes` says whether to put it on the disk.
    pub fn into_folder(layers: &[PathBuf], target: &Path, flushes: bool) -> Result<u64, Error> {
        Self::run_confined(layers, target, Marks::Apply, flushes)
    }

    fn run_confined(
        layers: &[PathBuf],
        target: &Path,
        marks: Marks,
        flushes: bool,
    ) -> Result<u64, Error> {
        let job = Self {
            layers: layers.iter().map(OsString::from).collect(),
            target: target.into(),
            marks,
            flushes,
        };
        let access = layers.iter().fold(JobAccess::default(), JobAccess::read);
        run_confined(&job, &access.write(target))
    }

    fn merge(&self) -> io::Result<u64> {
        let target = walk::open_folder(CWD, &self.target)?;
        for layer in self.layers.iter().rev() {
            copy_tree(walk::open_folder(CWD, layer)?, &target, self.marks)?;
        }
        if self.flushes {
            flush(&target)?;
        }
        stored_bytes(&target)
    }
}

impl Job for MergeLayers {
    const NAME: &str = "merge-layers";
    type Output = u64;

    fn run(self) -> Result<u64, Error> {
        self.merge().map_err(explain)
    }
}

fn flush(layer: &OwnedFd) -> io::Result<()> {
    let mut files = Vec::new();
    walk::walk(layer, &mut |entry| {
        // The other kinds hold no data, and are flushed with their folder.
        let has_data = kind(entry.status).is_file() || kind(entry.status).is_dir();
        if has_data && files.len() <= MAX_FILES_FLUSHED_ALONE {
            files.push(walk::open_file(entry.parent, entry.name)?);
        }
        Ok(files.len() <= MAX_FILES_FLUSHED_ALONE)
    })?;
    if files.len() > MAX_FILES_FLUSHED_ALONE {
        return Ok(rustix::fs::syncfs(layer)?);
    }
    // This starts every write at once, so that the flushes share a commit of the journal.
    for file in &files {
        rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?;
    }
    for file in files {
        rustix::fs::fsync(file)?;
    }
    Ok(rustix::fs::fsync(layer)?)
}

/// The error for a snapshot that could not be restored under its sandbox's disk limit.
pub fn over_disk_limit() -> Error {
    let message = "the snapshot would be over the disk limit";
    Error::new(Code::TooLarge, message, "delete files")
}

fn explain(error: io::Error) -> Error {
    let (code, remedy) = match error.kind() {
        io::ErrorKind::FileTooLarge => return over_disk_limit(),
        io::ErrorKind::InvalidData => (Code::TooLarge, "delete the deepest folders"),
        io::ErrorKind::PermissionDenied => (
            Code::InvalidRequest,
            "make every file and folder readable, as with `chmod -R u+rX .`",
        ),
        _ => (
            Code::Internal,
            "the operator must check the state folder's disk",
        ),
    };
    Error::new(code, format!("could not copy the files: {error}"), remedy)
}
