//! The archives that tenants upload for the builds of their templates. To the server they are only bytes.
//!
//! Each tenant has a folder of them, which is a cache: a file's time of modification is its last use.

use std::cmp::Reverse;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use shutfast_api::{Code, Error, Size, Time};
use shutfast_store::{Token, digest, new_id};

use crate::errors::{disk_error, log_if_failed};
use crate::quota::Quotas;
use crate::settings::CurrentSettings;
use crate::state_folder::create_folder;

/// It is longer than a build may take.
const RETENTION: Duration = Duration::from_secs(3 * 3600);
const MAX_UPLOADS: usize = 1000;
/// A tenant's uploads together may take this many times the `disk` limit of its first profile.
const DISK_LIMITS_KEPT: u64 = 4;
/// What uploads must leave of the disk, as workloads must, so that the audit log can still be written.
const DISK_RESERVE: Size = Size(256 << 20);
const PARTIAL: &str = "partial";

/// The uploads of all tenants.
pub struct Uploads {
    pub(crate) folder: PathBuf,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) quotas: Arc<Quotas>,
}

impl Uploads {
    /// Returns `None` if the tenant has no upload of this name. This counts as a use.
    pub fn open(&self, who: &Token, name: &str) -> Result<Option<File>, Error> {
        let file = match File::open(self.folder_of(who).join(digest(name))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(cannot_keep)?,
        };
        file.set_modified(SystemTime::now()).map_err(cannot_keep)?;
        Ok(Some(file))
    }

    /// Stores all of the chunks or none, and drops the uploads that have gone unused longest to make room.
    pub fn store(
        &self,
        who: &Token,
        name: &str,
        next_chunk: &mut dyn FnMut() -> Result<Option<Vec<u8>>, Error>,
    ) -> Result<(), Error> {
        let _permit = self.quotas.begin_file_call(who)?;
        let profile = self.settings.get().profile(&who.tenant, None)?;
        let max_size = profile.policy.limits.disk;
        let folder = self.folder_of(who);
        create_folder(&folder, 0o700).map_err(cannot_keep)?;
        let partial = folder.join(new_id(PARTIAL)?);
        if let Err(error) = receive(&partial, max_size, next_chunk) {
            log_if_failed(remove(&partial));
            return Err(error);
        }
        fs::rename(partial, folder.join(digest(name))).map_err(cannot_keep)?;
        make_room(&folder, max_size.0.saturating_mul(DISK_LIMITS_KEPT))
    }

    pub(crate) fn expire(&self) -> Result<(), Error> {
        let oldest_kept = Time::now().0 / 1000 - RETENTION.as_secs() as i64;
        for (folder, _) in entries(&self.folder)? {
            for (path, status) in entries(&folder)? {
                if status.mtime() < oldest_kept {
                    remove(&path)?;
                }
            }
        }
        Ok(())
    }

    fn folder_of(&self, who: &Token) -> PathBuf {
        self.folder.join(digest(&who.tenant))
    }
}

fn receive(
    path: &Path,
    max_size: Size,
    next_chunk: &mut dyn FnMut() -> Result<Option<Vec<u8>>, Error>,
) -> Result<(), Error> {
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600);
    let mut file = options.open(path).map_err(cannot_keep)?;
    let mut size = 0;
    while let Some(chunk) = next_chunk()? {
        size += chunk.len() as u64;
        if size > max_size.0 {
            return Err(Error::new(
                Code::TooLarge,
                format!("the upload is over the `disk` limit of {max_size}"),
                "copy less, or have the operator raise the limit in your first profile",
            ));
        }
        check_reserve(&file, chunk.len() as u64)?;
        file.write_all(&chunk).map_err(cannot_keep)?;
    }
    // Otherwise a power cut could leave a part of it under its final name.
    file.sync_all().map_err(cannot_keep)
}

fn check_reserve(file: &File, more_bytes: u64) -> Result<(), Error> {
    let disk = rustix::fs::fstatvfs(file).map_err(|errno| cannot_keep(errno.into()))?;
    if disk.f_bavail.saturating_mul(disk.f_frsize) >= DISK_RESERVE.0 + more_bytes {
        return Ok(());
    }
    Err(Error::unavailable(
        format!("the upload would leave less than {DISK_RESERVE} of the state folder's disk"),
        "have the operator make room there",
    ))
}

fn make_room(folder: &Path, max_bytes: u64) -> Result<(), Error> {
    let mut uploads = entries(folder)?;
    uploads.retain(|(path, _)| {
        let name = path.file_name().unwrap_or_default();
        !name.to_string_lossy().starts_with(PARTIAL)
    });
    uploads.sort_by_key(|(_, status)| Reverse((status.mtime(), status.mtime_nsec())));
    let mut total = 0;
    for (index, (path, status)) in uploads.iter().enumerate() {
        total += status.len();
        if index >= MAX_UPLOADS || total > max_bytes {
            remove(path)?;
        }
    }
    Ok(())
}

/// A folder that is missing has none.
fn entries(folder: &Path) -> Result<Vec<(PathBuf, Metadata)>, Error> {
    let mut found = Vec::new();
    for entry in unless_gone(fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry.map_err(cannot_keep)?;
        if let Some(status) = unless_gone(entry.metadata())? {
            found.push((entry.path(), status));
        }
    }
    Ok(found)
}

fn remove(path: &Path) -> Result<(), Error> {
    unless_gone(fs::remove_file(path)).map(drop)
}

/// Another thread may be removing the same files.
fn unless_gone<T>(result: io::Result<T>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(cannot_keep),
    }
}

fn cannot_keep(error: io::Error) -> Error {
    disk_error("keep an upload")(error)
}
