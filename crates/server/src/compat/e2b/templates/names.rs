//! The names of templates, tags and builds. A template's name is also its id.

use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_store::{digest, new_id};

/// The tag of a build that is given none, and the one that a bare name means.
pub(super) const DEFAULT_TAG: &str = "default";
const MAX_NAME_BYTES: usize = 128;
const MAX_TAGS_AT_ONCE: usize = 100;

/// Splits `NAME` or `NAME:TAG`. As in E2B, the letter case of a name does not matter.
pub(super) fn split_name(given: &str) -> (String, Option<&str>) {
    match given.split_once(':') {
        Some((name, tag)) => (name.to_lowercase(), Some(tag)),
        None => (given.to_lowercase(), None),
    }
}

/// `what` is the kind of name, for the error.
pub(super) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if !starts_well || name.len() > MAX_NAME_BYTES || !name.chars().all(is_allowed) {
        return Err(Error::invalid(
            format!("{} cannot be {what}", quoted(name)),
            format!(
                "give a letter or digit, and then letters, digits, `-`, `_` and `.`, up to {MAX_NAME_BYTES} in all"
            ),
        ));
    }
    Ok(())
}

/// Returns each tag once.
pub(super) fn checked_tags(mut tags: Vec<String>) -> Result<Vec<String>, Error> {
    if tags.len() > MAX_TAGS_AT_ONCE {
        let message = format!("there are more than {MAX_TAGS_AT_ONCE} tags");
        return Err(Error::invalid(message, "send fewer at once"));
    }
    for tag in &tags {
        check_name("a tag", tag)?;
    }
    tags.sort();
    tags.dedup();
    Ok(tags)
}

/// Clients parse a build's id as a UUID.
pub(super) fn new_build_id() -> Result<String, Error> {
    let digits = digest(new_id("build")?);
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]);
    Ok(groups.join("-"))
}
