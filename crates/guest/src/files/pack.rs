//! Packs a folder as a tar archive. Links are stored as links; sockets, FIFOs and devices are left out.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use tar::{Builder, EntryType, Header};

use super::open::{ignore_not_found, open_regular, refuse_procfs};

/// The name under which each file that has several names was first stored, by device and inode.
type FirstNames = HashMap<(u64, u64), PathBuf>;

pub(super) fn pack(folder: &Path, output: &mut impl Write) -> io::Result<()> {
    if !fs::metadata(folder)?.is_dir() {
        return Err(Errno::NOTDIR.into());
    }
    // A builder that is dropped writes the archive's end, which would make a failure look whole.
    let mut archive = std::mem::ManuallyDrop::new(Builder::new(output));
    add_contents(&mut archive, folder, Path::new(""), &mut FirstNames::new())?;
    archive.finish()
}

fn add_contents(
    archive: &mut Builder<impl Write>,
    folder: &Path,
    name: &Path,
    first_names: &mut FirstNames,
) -> io::Result<()> {
    refuse_procfs(&File::open(folder)?)?;
    let mut children = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<io::Result<Vec<_>>>()?;
    children.sort();
    children.iter().try_for_each(|child| {
        ignore_not_found(add(
            archive,
            &folder.join(child),
            &name.join(child),
            first_names,
        ))
    })
}

fn add(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    first_names: &mut FirstNames,
) -> io::Result<()> {
    let found = fs::symlink_metadata(path)?;
    let mut header = Header::new_gnu();
    header.set_metadata(&found);
    header.set_mode(header.mode()? & 0o777);
    let named =
        |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", name.display()));
    if found.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if found.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
        add_contents(archive, path, name, first_names)
    } else if let Some(first) = first_names.get(&(found.dev(), found.ino())) {
        header.set_entry_type(EntryType::Link);
        header.set_size(0);
        archive.append_link(&mut header, name, first)
    } else if found.is_file() {
        // The contents have exactly the length in the header, even if the file is being written.
        let contents = open_regular(path)
            .map_err(named)?
            .chain(io::repeat(0))
            .take(found.len());
        if found.nlink() > 1 {
            first_names.insert((found.dev(), found.ino()), name.into());
        }
        archive.append_data(&mut header, name, contents)
    } else {
        Ok(())
    }
}
