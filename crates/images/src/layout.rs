//! Where the store keeps each thing, and how it writes a small file.
//!
//! ```text
//! lock                          held while a name changes, an image is added, or anything is collected
//! layers/NAME/                  a layer, named by the digests of itself and of all the layers beneath it
//! catalogs/OWNER/images/ID      an image's record. A shared lock on it is a lease
//! catalogs/OWNER/names/HASH     a name, and the id that it stands for
//! pins/HASH                     the record that a holder needs
//! staging/NAME/                 work in progress, locked by whoever does it
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{Code, Error};

use crate::digest::ContentDigest;

#[derive(Clone, Debug)]
pub(crate) struct StoreLayout {
    /// It has no symbolic link in it.
    pub root: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PinRecord {
    pub holder: String,
    /// The path of an image's record, from the store's root.
    pub image: PathBuf,
}

pub(crate) fn store_failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let name = quoted(&path.to_string_lossy());
        Error::new(
            Code::Internal,
            format!("the image store could not use {name}: {error}"),
            "check that its disk has space and that this user can write there, or set XDG_DATA_HOME",
        )
    }
}

impl StoreLayout {
    /// Returns `None` if this user has no store.
    pub fn open(path: &Path) -> Result<Option<Self>, Error> {
        use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
        let root = match path.canonicalize() {
            // A service's home is often a file, or a folder that it cannot enter.
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {
                return Ok(None);
            }
            root => root.map_err(store_failure(path))?,
        };
        let found = fs::metadata(&root).map_err(store_failure(path))?;
        if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o077 != 0 {
            let name = root.to_string_lossy();
            return Err(Error::invalid(
                format!(
                    "the image store {} is not private to this user",
                    quoted(&name)
                ),
                format!(
                    "if it is yours, run `chmod 700 {}`; otherwise set XDG_DATA_HOME to a folder of your own",
                    shell_word(&name)
                ),
            ));
        }
        Ok(Some(Self { root }))
    }

    pub fn create(path: &Path) -> Result<Self, Error> {
        make_folders(path).map_err(store_failure(path))?;
        let gone = || store_failure(path)(io::ErrorKind::NotFound.into());
        Self::open(path)?.ok_or_else(gone)
    }

    pub fn layers(&self) -> PathBuf {
        self.root.join("layers")
    }

    pub fn catalogs(&self) -> PathBuf {
        self.root.join("catalogs")
    }

    pub fn staging(&self) -> PathBuf {
        self.root.join("staging")
    }

    /// The lock lasts until the file is dropped.
    pub fn lock(&self) -> io::Result<File> {
        let file = File::create(self.root.join("lock"))?;
        file.lock()?;
        Ok(file)
    }

    fn pin_file(&self, holder: &str) -> PathBuf {
        self.root.join("pins").join(ContentDigest::of(holder).hex())
    }

    pub fn pin(&self, holder: &str, record: &Path) -> io::Result<()> {
        let pin = PinRecord {
            holder: holder.to_owned(),
            image: record
                .strip_prefix(&self.root)
                .map_err(io::Error::other)?
                .to_owned(),
        };
        let _lock = self.lock()?;
        self.write_record(&self.pin_file(holder), &pin)
    }

    pub fn unpin(&self, holder: &str) -> Result<(), Error> {
        let file = self.pin_file(holder);
        if_present(fs::remove_file(&file)).map_err(store_failure(&file))?;
        Ok(())
    }

    /// Each pin, with its record's whole path.
    pub fn pins(&self) -> io::Result<Vec<PinRecord>> {
        let mut pins: Vec<PinRecord> = read_records(&self.root.join("pins"))?;
        for pin in &mut pins {
            pin.image = self.root.join(&pin.image);
        }
        Ok(pins)
    }

    /// Replaces a file whole, and has it on the disk before returning. The caller holds [`Self::lock`].
    pub fn write_record(&self, path: &Path, record: &impl Serialize) -> io::Result<()> {
        let folder = path.parent().expect("a record is in a folder");
        make_folders(folder)?;
        let unfinished = self.root.join("unfinished");
        let mut file = File::create(&unfinished)?;
        file.write_all(&serde_json::to_vec(record)?)?;
        file.sync_all()?;
        fs::rename(unfinished, path)?;
        File::open(folder)?.sync_all()
    }
}

pub(crate) fn make_folders(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
}

pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// A folder that has not been made yet has no entries.
pub(crate) fn entries_of(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match if_present(fs::read_dir(folder))? {
        Some(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
        None => Ok(Vec::new()),
    }
}

/// A damaged record counts as a missing one, so that it stops nothing else, and a new pull replaces it.
pub(crate) fn read_record<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = if_present(fs::read(path))?;
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

pub(crate) fn read_records<T: DeserializeOwned>(folder: &Path) -> io::Result<Vec<T>> {
    let mut records = Vec::new();
    for path in entries_of(folder)? {
        records.extend(read_record(&path)?);
    }
    Ok(records)
}
