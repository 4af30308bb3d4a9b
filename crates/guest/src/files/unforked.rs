//! The operations that the guest does itself when the instance is at a limit, and it can start no child.
//!
//! They are the ones that show what filled the instance, and clear it up. None takes input or can wait for a
//! workload, though deleting a large folder holds the guest up until it is done.

use std::io::{self, Read};
use std::path::Path;

use shutfast_protocol::{CHUNK, FileOp};

use super::delete::delete;
use super::open::{ignore_not_found, open_regular};
use super::operations::{describe, open_listing};

/// An operation's output, which is produced as it is taken. A piece may be empty.
pub(crate) type Pieces = Box<dyn Iterator<Item = io::Result<Vec<u8>>>>;

/// `None` if the operation needs a child.
pub(crate) fn begin(folder: &Path, operation: &FileOp) -> Option<Pieces> {
    let begun = match operation {
        FileOp::Read(path) => read(&folder.join(path)),
        FileOp::List(path) => list(&folder.join(path)),
        FileOp::Stat(path) => {
            let mut frame = Vec::new();
            let described = describe(&folder.join(path), &mut frame);
            Ok(only(described.map(|()| frame)))
        }
        FileOp::Delete { path, recursive } => {
            let deleted = delete(&folder.join(path), *recursive, folder);
            Ok(only(deleted.map(|()| Vec::new())))
        }
        _ => return None,
    };
    Some(begun.unwrap_or_else(|error| only(Err(error))))
}

fn only(piece: io::Result<Vec<u8>>) -> Pieces {
    Box::new(std::iter::once(piece))
}

fn read(path: &Path) -> io::Result<Pieces> {
    let file = open_regular(path)?;
    Ok(Box::new(std::iter::from_fn(move || {
        let mut bytes = Vec::new();
        match (&file).take(CHUNK as u64).read_to_end(&mut bytes) {
            Ok(0) => None,
            read => Some(read.map(|_| bytes)),
        }
    })))
}

fn list(path: &Path) -> io::Result<Pieces> {
    Ok(Box::new(open_listing(path)?.map(|entry| {
        let mut frame = Vec::new();
        ignore_not_found(describe(&entry?.path(), &mut frame))?;
        Ok(frame)
    })))
}
