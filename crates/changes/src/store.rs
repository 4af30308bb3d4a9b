//! The folder in which a user's sets of changes are kept, and the files of one set.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use shutfast_api::Error;

use crate::errors::{about, failed_to};

pub(crate) const ID_PREFIX: &str = "chg_";

/// The folder's real path. It is made if it is missing.
pub(crate) fn open() -> Result<PathBuf, Error> {
    let folder = shutfast_protect::changes_folder().ok_or_else(|| {
        Error::invalid(
            "there is no home folder in which to keep changes",
            "set XDG_STATE_HOME to a folder of your own",
        )
    })?;
    let made = make_folders(&folder).and_then(|()| folder.canonicalize());
    about(&folder, made).map_err(|error| Error {
        remedy: "set XDG_STATE_HOME to a folder that you can write".into(),
        ..failed_to("make the folder for changes")(error)
    })
}

pub(crate) fn make_folders(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub(crate) fn is_id(text: &str) -> bool {
    let digits = text.strip_prefix(ID_PREFIX).unwrap_or_default();
    digits.len() == 24 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) fn ids(store: &Path) -> io::Result<Vec<String>> {
    let mut ids = Vec::new();
    for entry in fs::read_dir(store)? {
        ids.extend(entry?.file_name().into_string().ok().filter(|it| is_id(it)));
    }
    Ok(ids)
}

/// Writes a value so that a reader finds all of it or none. If `is_durable`, that holds after a power cut too.
pub(crate) fn write_value(path: &Path, value: &impl Serialize, is_durable: bool) -> io::Result<()> {
    let draft = path.with_extension("draft");
    let mut file = File::create(&draft)?;
    file.write_all(&postcard::to_stdvec(value).map_err(io::Error::other)?)?;
    if is_durable {
        file.sync_all()?;
    }
    fs::rename(draft, path)?;
    if is_durable && let Some(folder) = path.parent() {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}

pub(crate) fn read_value<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => about(path, bytes)?,
    };
    let value = postcard::from_bytes(&bytes).map_err(|_| io::Error::other("it is damaged"));
    about(path, value).map(Some)
}

pub(crate) fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
