//! The key from which the server derives secrets that it then need not store.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use ring::hmac;
use ring::rand::SystemRandom;
use shutfast_api::{Code, Error};

use crate::errors::disk_error;

const KEY_BYTES: usize = 32;

/// It has a file of its own, so that a copy of the database is not enough to derive a secret.
pub struct SigningKey {
    /// Locked while the file is read or made.
    path: Mutex<PathBuf>,
    key: OnceLock<hmac::Key>,
}

impl SigningKey {
    /// The file is read, or made, at the first use.
    pub(crate) fn in_folder(state: &Path) -> Self {
        Self {
            path: Mutex::new(state.join("signing.key")),
            key: OnceLock::new(),
        }
    }

    /// Reads or makes the file now, if that has not been done.
    pub fn load(&self) -> Result<(), Error> {
        self.key().map(drop)
    }

    /// The HMAC-SHA256 of `message`, in hex. Each use must start its messages with a word of its own.
    pub fn sign(&self, message: &str) -> Result<String, Error> {
        Ok(hex::encode(hmac::sign(self.key()?, message.as_bytes())))
    }

    /// Compares in constant time.
    pub fn has_signed(&self, message: &str, signature: &str) -> Result<bool, Error> {
        let Ok(signature) = hex::decode(signature) else {
            return Ok(false);
        };
        Ok(hmac::verify(self.key()?, message.as_bytes(), &signature).is_ok())
    }

    fn key(&self) -> Result<&hmac::Key, Error> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        let path = self.path.lock();
        let bytes = read_or_create(&path).map_err(disk_error("use the file signing.key"))?;
        if bytes.len() != KEY_BYTES {
            return Err(Error::new(
                Code::Internal,
                "the state folder's signing.key is damaged",
                "the operator must restore it from a backup, or remove it, which ends the sandboxes' own tokens",
            ));
        }
        Ok(self
            .key
            .get_or_init(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes)))
    }
}

fn read_or_create(path: &Path) -> io::Result<Vec<u8>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => create(path).map(Vec::from),
        read => read,
    }
}

fn create(path: &Path) -> io::Result<[u8; KEY_BYTES]> {
    let key: [u8; KEY_BYTES] = ring::rand::generate(&SystemRandom::new())
        .map_err(|_| io::Error::other("there are no random numbers"))?
        .expose();
    // A crash must leave the whole key or none.
    let unfinished = path.with_extension("new");
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&unfinished)?;
    file.write_all(&key)?;
    file.sync_all()?;
    fs::rename(&unfinished, path)?;
    File::open(path.with_file_name("."))?.sync_all()?;
    Ok(key)
}
