//! Unpacks a tar archive into a staging folder, and moves its files into place once it has proved whole.

use std::collections::HashSet;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use shutfast_layers::stream::{TREE_MAGIC, read_tree};
use tar::{Archive, Entry, EntryType};

use super::archive_input::ArchiveInput;
use super::open::ignore_not_found;
use super::write;

/// A name this long may have been cut short to fit a tar header.
const FULL_NAME_BYTES: usize = 99;
const VOLUME_LABEL: u8 = b'V';

/// Prints the staging folder's path first, so that the host can remove it if this process is killed.
pub(super) fn unpack(folder: &Path, input: fs::File, output: &mut impl Write) -> io::Result<()> {
    let mut start = Vec::new();
    let mut first_bytes = (&input).take(TREE_MAGIC.len() as u64);
    first_bytes.read_to_end(&mut start)?;
    if start == TREE_MAGIC {
        return read_tree(&mut io::BufReader::new(input), fs::File::open(folder)?);
    }
    let input = ArchiveInput::new(io::Cursor::new(start).chain(input))?;
    fs::create_dir_all(folder)?;
    let folder = folder.canonicalize()?;
    // A folder such as `/` cannot be written, though the folders that the archive names in it can.
    let is_writable = rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK).is_ok();
    let parent = if is_writable {
        folder.clone()
    } else {
        std::env::current_dir()?
    };
    let staging = write::temporary_name_in(&parent);
    output.write_all(staging.as_os_str().as_bytes())?;
    output.flush()?;
    fs::create_dir(&staging)?;
    let unpacked = unpack_through(&staging, &folder, &input);
    let removed = fs::remove_dir_all(&staging);
    unpacked.and(removed)
}

fn unpack_through(staging: &Path, folder: &Path, input: &ArchiveInput) -> io::Result<()> {
    let damaged = |error| io::Error::other(format!("it is not a whole tar archive ({error})"));
    let mut archive = Archive::new(input);
    let mut folder_entries = Vec::new();
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        match entry.header().entry_type() {
            EntryType::Fifo | EntryType::Char | EntryType::Block | EntryType::XGlobalHeader => {}
            kind if kind.as_byte() == VOLUME_LABEL => {}
            EntryType::Directory => folder_entries.push((checked_name(&mut entry)?, entry)),
            _ => stage(entry, staging)?,
        }
    }
    input.finish().map_err(damaged)?;

    let listed_folders = folder_entries
        .iter()
        .map(|(name, _)| folder.join(name))
        .collect();
    let merge = Merge {
        top: folder,
        listed_folders,
    };
    merge.check(staging, folder)?;
    merge.move_contents(staging, folder)?;

    // Folders get their modes last, and the deepest first: a folder's mode may forbid filling it.
    folder_entries.sort_by(|a, b| b.0.cmp(&a.0));
    for (_, mut entry) in folder_entries {
        entry.unpack_in(folder)?;
    }
    Ok(())
}

/// The entry's path beneath the folder. An entry that the tar parser would misread is refused.
fn checked_name(entry: &mut Entry<impl Read>) -> io::Result<PathBuf> {
    let path = entry.path()?.into_owned();
    let refuse =
        |fault: &str| io::Error::other(format!("the archive's entry {} {fault}", path.display()));
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(refuse("leads out of the folder"));
    }
    let mut has_unread_record = false;
    if let Some(records) = entry.pax_extensions()? {
        for record in records {
            match record {
                Ok(record) if record.key_bytes().starts_with(b"GNU.sparse.") => {
                    return Err(refuse(
                        "is a pax sparse file; pack it with --format=gnu, or not as sparse",
                    ));
                }
                Ok(_) => {}
                Err(_) => has_unread_record = true,
            }
        }
    }
    // The parser skips a pax record that holds a line break, and falls back on the header's shortened name.
    let header = entry.header();
    let is_doubtful = |used: &[u8], in_header: &[u8]| {
        used == in_header && (used.len() >= FULL_NAME_BYTES || used.contains(&b'\n'))
    };
    let link_names = entry.link_name_bytes().zip(header.link_name_bytes());
    let has_doubtful_name = is_doubtful(&entry.path_bytes(), &header.path_bytes())
        || link_names.is_some_and(|(used, in_header)| is_doubtful(&used, &in_header));
    if has_unread_record && has_doubtful_name {
        return Err(refuse(
            "has a pax name that cannot be read; pack it with --format=gnu",
        ));
    }
    Ok(path
        .components()
        .filter(|part| matches!(part, Component::Normal(_)))
        .collect())
}

fn stage(mut entry: Entry<impl Read>, staging: &Path) -> io::Result<()> {
    let name = checked_name(&mut entry)?;
    match entry.header().entry_type() {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse | EntryType::Symlink => {}
        EntryType::Link => {
            // tar stores a file that it was given twice as a link to itself.
            let target = staging.join(entry.link_name()?.unwrap_or_default());
            let path = staging.join(&name);
            if path.symlink_metadata().is_ok()
                && path
                    .parent()
                    .is_some_and(|parent| is_inside(parent, staging))
            {
                if target == path {
                    return Ok(());
                }
                fs::remove_file(path)?;
            }
        }
        other => {
            let kind = other.as_byte().escape_ascii();
            let message = format!(
                "the archive's entry {} has the unsupported type {kind}",
                name.display()
            );
            return Err(io::Error::other(message));
        }
    }
    // It returns false only for a path with `..`, which was refused above.
    entry.unpack_in(staging)?;
    Ok(())
}

/// Whether `path` leads to a folder in `top`, once links are followed.
fn is_inside(path: &Path, top: &Path) -> bool {
    path.canonicalize()
        .is_ok_and(|real| real.starts_with(top) && real.is_dir())
}

/// Moves staged files over those that are already there.
struct Merge<'a> {
    top: &'a Path,
    /// The folders that have an entry of their own, which sets their mode afterwards.
    listed_folders: HashSet<PathBuf>,
}

impl Merge<'_> {
    /// Finds a clash between a file and a folder before anything has been moved.
    fn check(&self, staged: &Path, folder: &Path) -> io::Result<()> {
        for child in fs::read_dir(staged)? {
            let child = child?;
            let target = folder.join(child.file_name());
            let existing = match target.symlink_metadata() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                existing => existing?,
            };
            let clash = match child.file_type()?.is_dir() {
                true if is_inside(&target, self.top) => {
                    self.check(&child.path(), &target)?;
                    continue;
                }
                true => {
                    "is a folder in the archive, but here it is a file or a link that leads elsewhere"
                }
                false if existing.is_dir() => "is a file in the archive, but here it is a folder",
                false => continue,
            };
            return Err(io::Error::other(format!("{} {clash}", target.display())));
        }
        Ok(())
    }

    fn move_contents(&self, staged: &Path, folder: &Path) -> io::Result<()> {
        for child in fs::read_dir(staged)?.collect::<io::Result<Vec<_>>>()? {
            let target = folder.join(child.file_name());
            self.move_one(&child.path(), &target, child.file_type()?)?;
        }
        Ok(())
    }

    fn move_one(&self, staged: &Path, target: &Path, kind: fs::FileType) -> io::Result<()> {
        // This is checked again, since a link that has been moved into place may have changed where this leads.
        if kind.is_dir() && is_inside(target, self.top) {
            let mode = target.metadata()?.permissions().mode();
            if mode & 0o300 != 0o300 && self.listed_folders.contains(target) {
                fs::set_permissions(target, fs::Permissions::from_mode(mode | 0o700))?;
            }
            return self.move_contents(staged, target);
        }
        // A link is replaced, never written through, even where the file has to be copied.
        if !kind.is_dir() && target.is_symlink() {
            fs::remove_file(target)?;
        }
        match write::rename(staged, target) {
            // The target is on another mount, and `rename` copies only regular files there.
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices && kind.is_dir() => {
                fs::create_dir(target)?;
                self.move_contents(staged, target)
            }
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices && kind.is_symlink() => {
                ignore_not_found(fs::remove_file(target))?;
                std::os::unix::fs::symlink(fs::read_link(staged)?, target)
            }
            moved => moved,
        }
    }
}
