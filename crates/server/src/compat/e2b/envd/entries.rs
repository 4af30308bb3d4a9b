//! A file as envd describes it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shutfast_api::Time;
use shutfast_runtime::{FileDetails, FileKind, FileStatus};

use super::caller::ClientPath;
use crate::compat::e2b::sandbox::DEFAULT_USER;

/// A file's metadata is kept in the extended attributes that begin with this.
pub(super) const METADATA_PREFIX: &str = "user.e2b.";
/// The id that Linux shows for an owner who has none in the sandbox.
const NOBODY: u32 = 65_534;

/// A link has the type of what it leads to.
pub(super) fn kind_behind_link(status: &FileStatus) -> FileKind {
    let target = status
        .details
        .as_ref()
        .and_then(|details| details.target_kind);
    target.unwrap_or(status.kind)
}

pub(super) fn entry(path: &ClientPath, status: &FileStatus) -> Value {
    let mut entry = short_entry(path, status);
    entry["type"] = match kind_behind_link(status) {
        FileKind::Directory => "FILE_TYPE_DIRECTORY",
        FileKind::Symlink => "FILE_TYPE_SYMLINK",
        FileKind::File | FileKind::Other => "FILE_TYPE_FILE",
    }
    .into();
    entry["size"] = status.size.to_string().into();
    entry["mode"] = (status.mode & 0o777).into();
    entry["permissions"] = permissions(status).into();
    entry["modifiedTime"] = json!(Time(status.modified_ms));
    if let Some(details) = &status.details {
        entry["owner"] = owner_name(details.user, details).into();
        entry["group"] = owner_name(details.group, details).into();
    }
    if let Some(target) = &status.link_target {
        entry["symlinkTarget"] = path
            .follow(&target.to_string_lossy())
            .0
            .to_string_lossy()
            .into();
        entry["isSymlink"] = true.into();
    }
    entry
}

/// What the reply to an upload has.
pub(super) fn short_entry(path: &ClientPath, status: &FileStatus) -> Value {
    let name = path.0.file_name().unwrap_or(path.0.as_os_str());
    let mut entry =
        json!({ "name": name.to_string_lossy(), "path": path.0.to_string_lossy(), "type": "file" });
    let mut metadata = BTreeMap::new();
    for attribute in status
        .details
        .iter()
        .flat_map(|details| &details.attributes)
    {
        if let Some(key) = attribute.name.strip_prefix(METADATA_PREFIX) {
            metadata.insert(key, String::from_utf8_lossy(&attribute.value));
        }
    }
    if !metadata.is_empty() {
        entry["metadata"] = json!(metadata);
    }
    entry
}

fn owner_name(id: u32, details: &FileDetails) -> String {
    match id {
        0 => "root".into(),
        _ if details.is_own => DEFAULT_USER.into(),
        NOBODY => "nobody".into(),
        _ => id.to_string(),
    }
}

fn permissions(status: &FileStatus) -> String {
    let mut text = String::from(match status.kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        FileKind::File | FileKind::Other => '-',
    });
    for (position, letter) in "rwxrwxrwx".chars().enumerate() {
        let is_set = status.mode & (0o400 >> position) != 0;
        text.push(if is_set { letter } else { '-' });
    }
    text
}
