//! What a user types for an image, which is a name or an id.

use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_policy::ImageName;

use crate::digest::ContentDigest;

pub(crate) fn parse_name(text: &str) -> Result<ImageName, Error> {
    let parsed = match ContentDigest::parse_id(text) {
        Some(_) => Err("it is an id"),
        None => text.parse(),
    };
    parsed.map_err(|cause| {
        Error::invalid(
            format!("{} is not an image's name: {cause}", quoted(text)),
            "write [REGISTRY/]NAME[:TAG][@sha256:DIGEST], such as python:3.13-slim",
        )
    })
}

pub(crate) fn digest_in_name(name: &ImageName) -> Option<ContentDigest> {
    // A tag may be 64 hexadecimal digits, but it cannot have the prefix.
    ContentDigest::try_from(name.version().to_owned()).ok()
}
