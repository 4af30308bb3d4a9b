//! Carries a workspace as an archive, where the server cannot read or write its folder itself.
//!
//! The archive is packed and unpacked inside a sandbox; to the server it is only bytes. Those of schema 1 are tar
//! files, and later ones have the format of [`shutfast_layers::stream`].

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_backends::remove_tree;
use shutfast_layers::job::{Job, JobAccess, run_confined};
use shutfast_layers::snapshot::{MergeLayers, over_disk_limit};
use shutfast_layers::stream::write_tree;
use shutfast_protocol::{CHUNK, FileOp};
use shutfast_runtime::Instance;
use shutfast_runtime::call::{self, Sink, Source};

use crate::errors::disk_error;

/// A file that takes only so many bytes.
struct BoundedFile {
    file: File,
    room: u64,
}

impl Write for BoundedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let left = self.room.checked_sub(bytes.len() as u64);
        self.room = left.ok_or(io::ErrorKind::FileTooLarge)?;
        self.file.write_all(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn cannot_write(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::FileTooLarge => over_disk_limit(),
        _ => disk_error("write the snapshot")(error),
    }
}

/// `pack` sends an archive to the sink that it is given. Returns its size, once it is on the disk.
pub(crate) fn write_archive(
    file: File,
    max_bytes: u64,
    pack: impl FnOnce(Sink) -> Result<(), Error>,
) -> Result<u64, Error> {
    let mut archive = BoundedFile {
        file,
        room: max_bytes,
    };
    pack(&mut |chunk| archive.write_all(&chunk).map_err(cannot_write))?;
    archive.file.sync_all().map_err(cannot_write)?;
    Ok(max_bytes - archive.room)
}

/// Unpacks the archive into the workspace of a new instance.
pub(crate) fn unpack_into(instance: &Arc<Instance>, archive: &File) -> Result<(), Error> {
    let mut next_chunk = || {
        let mut chunk = Vec::with_capacity(CHUNK);
        archive
            .take(CHUNK as u64)
            .read_to_end(&mut chunk)
            .map_err(disk_error("read the snapshot"))?;
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    };
    call::perform(
        instance,
        FileOp::Unpack(".".into()),
        Source::Chunks(&mut next_chunk),
        &mut |_| Ok(()),
    )
}

/// Makes an archive, with no name, of what `layers` show. `scratch` is an empty folder to work in.
pub(crate) fn archive_of_layers(
    layers: &[PathBuf],
    scratch: &Path,
    max_bytes: u64,
) -> Result<File, Error> {
    let files = scratch.join("files");
    let path = scratch.join("archive");
    fs::create_dir(&files).map_err(cannot_write)?;
    MergeLayers::into_folder(layers, &files, false)?;
    let job = PackFolder {
        folder: files.clone().into(),
        archive: path.clone().into(),
        max_bytes,
    };
    run_confined(&job, &JobAccess::default().write(scratch))?;
    let archive = File::open(&path).map_err(cannot_write)?;
    fs::remove_file(path).map_err(cannot_write)?;
    remove_tree(&files).map_err(cannot_write)?;
    Ok(archive)
}

/// The confined job that packs a folder.
#[derive(Serialize, Deserialize)]
pub struct PackFolder {
    folder: OsString,
    archive: OsString,
    max_bytes: u64,
}

impl Job for PackFolder {
    const NAME: &str = "pack-folder";
    type Output = ();

    fn run(self) -> Result<(), Error> {
        let mut archive = BufWriter::new(BoundedFile {
            file: File::create_new(&self.archive).map_err(cannot_write)?,
            room: self.max_bytes,
        });
        let folder = File::open(&self.folder).map_err(cannot_write)?;
        write_tree(folder, &mut archive).map_err(cannot_write)?;
        archive.flush().map_err(cannot_write)
    }
}
