//! What the host's package managers say that they installed.

mod dpkg;
mod pacman;
mod rpm;

use std::io;
use std::path::Path;

use md5::Md5;
use sha2::{Digest, Sha256};

use crate::watch::WatchList;

pub(crate) use dpkg::for_each_ucf_file;

/// Calls `visit` with the path of each installed file, and the digest in hexadecimal that it was shipped with.
/// Returns whether the host has a package manager that is known here.
pub(crate) fn for_each_file(
    watched: &mut WatchList,
    visit: &mut dyn FnMut(&[u8], &[u8]),
) -> io::Result<bool> {
    let mut is_known = false;
    watched.add(dpkg::STATUS);
    if Path::new(dpkg::STATUS).exists() {
        dpkg::for_each_file(visit)?;
        is_known = true;
    }
    watched.add(pacman::DATABASE);
    if Path::new(pacman::DATABASE).exists() {
        pacman::for_each_file(visit)?;
        is_known = true;
    }
    if let Some(database) = rpm::database() {
        watched.add(&database);
        rpm::for_each_file(&database, visit)?;
        is_known = true;
    }
    Ok(is_known)
}

/// The digests of these contents, in each form that a package manager records.
pub(crate) fn digests(contents: &[u8]) -> [Vec<u8>; 2] {
    let md5 = hex::encode(Md5::digest(contents));
    let sha256 = hex::encode(Sha256::digest(contents));
    [md5.into_bytes(), sha256.into_bytes()]
}
