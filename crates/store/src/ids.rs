//! Random ids and digests.

use sha2::{Digest, Sha256};
use shutfast_api::Error;

/// An id such as `run_` and 24 random hex digits.
pub fn new_id(kind: &str) -> Result<String, Error> {
    Ok(format!("{kind}_{}", random_hex::<12>()?))
}

pub(crate) fn random_hex<const BYTES: usize>() -> Result<String, Error> {
    let mut random = [0; BYTES];
    getrandom::fill(&mut random).map_err(|error| {
        Error::unavailable(
            format_args!("no random numbers: {error}"),
            "allow getrandom",
        )
    })?;
    Ok(hex::encode(random))
}

/// SHA-256, in hex.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}
