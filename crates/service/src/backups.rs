//! Lets a stopped server's state folder be copied with any tool.
//!
//! Layers mark deleted files with attributes and special files, which many tools leave out. Those files would then be
//! back with no error. So a clean stop lists the marks in a plain file, and the next start puts back what is missing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::XattrFlags;
use rustix::io::Errno;
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_layers::snapshot::{ListMarks, RestoreMarks};

use crate::errors::disk_error;
use crate::state_folder::StateFolder;

/// It is there only from a clean stop to the next start, while no layer changes.
const MARK_LIST: &str = "marks";
/// A file with this attribute, which a copy of the folder may have lost.
const ATTRIBUTE_CHECK: (&str, &str) = ("attribute-check", "user.shutfast.kept");

/// Call this once nothing can write to a layer any more.
pub(crate) fn list_marks(folder: &StateFolder) -> Result<(), Error> {
    let layers = folder.layer_paths()?;
    if layers.is_empty() {
        return Ok(());
    }
    let layers = layers.into_iter().map(Into::into).collect();
    let list = ListMarks::run_confined(&folder.path, layers)?;
    let written = replace_file(&folder.layers.join(MARK_LIST), |mut file| {
        file.write_all(&list)?;
        file.sync_all()
    });
    written.map_err(cannot_write)
}

/// Puts back the marks that a copy has lost, or refuses the copy if they are not listed.
pub(crate) fn restore_marks(folder: &StateFolder) -> Result<(), Error> {
    let path = folder.layers.join(MARK_LIST);
    let list = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return check_attributes(folder),
        list => list.map_err(disk_error("read the state folder"))?,
    };
    RestoreMarks::run_confined(&folder.path, &list)?;
    make_attribute_check(folder).map_err(cannot_write)?;
    fs::remove_file(path).map_err(cannot_write)?;
    folder.flush_names_of_parts()
}

fn check_attributes(folder: &StateFolder) -> Result<(), Error> {
    let (name, attribute) = ATTRIBUTE_CHECK;
    let path = folder.layers.join(name);
    match rustix::fs::getxattr(&path, attribute, &mut [0u8; 0]) {
        Ok(_) => Ok(()),
        Err(Errno::NODATA | Errno::OPNOTSUPP) if !folder.layer_paths()?.is_empty() => {
            Err(Error::invalid(
                "the state folder was copied without its extended attributes, which its snapshots need after a crash",
                format!(
                    "copy it again with `cp -a` or `tar --xattrs`, or remove {} and accept that deleted files may be back",
                    quoted(&path.to_string_lossy())
                ),
            ))
        }
        Err(_) => make_attribute_check(folder).map_err(cannot_write),
    }
}

/// On a file system that takes no attributes, there is then no such file.
fn make_attribute_check(folder: &StateFolder) -> io::Result<()> {
    let (name, attribute) = ATTRIBUTE_CHECK;
    let path = folder.layers.join(name);
    let mut has_attribute = true;
    replace_file(&path, |file| {
        match rustix::fs::fsetxattr(file, attribute, b"", XattrFlags::empty()) {
            Err(Errno::OPNOTSUPP) => has_attribute = false,
            set => set?,
        }
        Ok(())
    })?;
    if !has_attribute {
        fs::remove_file(path)?;
    }
    Ok(())
}

/// The file gets its name only once `fill` has succeeded.
fn replace_file(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let new = path.with_extension("new");
    let mut options = File::options();
    options.create(true).write(true).truncate(true).mode(0o600);
    fill(&options.open(&new)?)?;
    fs::rename(new, path)
}

fn cannot_write(error: io::Error) -> Error {
    disk_error("write to the state folder")(error)
}
