//! Results, files and folders as a model is shown them.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use serde_json::json;
use shutfast_api::{Outcome, RunResult};
use shutfast_runtime::FileStatus;

use crate::compat::text::{append_line, clip_middle, stderr_with_notes};
use crate::files::kind_name;

/// The limit for each of a run's output, errors and values. More would only fill the model's context.
const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_IMAGES: usize = 20;
const MAX_LISTED_ENTRIES: usize = 1000;
const IMAGE_SIGNATURES: [(&str, &[u8]); 3] = [
    ("image/png", b"\x89PNG\r\n"),
    ("image/jpeg", b"\xFF\xD8\xFF"),
    ("image/gif", b"GIF8"),
];

pub(super) fn of_run(mut result: RunResult) -> CallToolResult {
    let mut images = Vec::new();
    let mut values = String::new();
    for by_media_type in std::mem::take(&mut result.results) {
        if let Some(image) = first_image(&by_media_type) {
            images.push(image);
        } else if let Some(value) = by_media_type.get("text/plain") {
            values = append_line(values, value);
        }
    }
    if images.len() > MAX_IMAGES {
        result.notes.push(format!(
            "only the first {MAX_IMAGES} of {} images are shown",
            images.len()
        ));
        images.truncate(MAX_IMAGES);
    }
    for text in [&mut result.stdout, &mut result.stderr, &mut values] {
        result.truncated |= text.len() > MAX_TEXT_BYTES;
        *text = clip_middle(text, MAX_TEXT_BYTES);
    }
    let failed = result.outcome != Outcome::Exited || result.exit_code != 0;
    let ending = if failed {
        format!("exit code {}", result.exit_code)
    } else {
        String::new()
    };
    let texts = [
        result.stdout.clone(),
        values.clone(),
        stderr_with_notes(&result),
        ending,
    ];
    let mut content: Vec<_> = texts
        .into_iter()
        .filter(|text| !text.is_empty())
        .map(ContentBlock::text)
        .collect();
    content.extend(images);
    if content.is_empty() {
        content.push(ContentBlock::text("it ran, and printed nothing"));
    }
    let mut answer = if failed {
        CallToolResult::error(content)
    } else {
        CallToolResult::success(content)
    };
    let RunResult {
        id,
        outcome,
        exit_code,
        stdout,
        stderr,
        truncated,
        notes,
        enforcement,
        ..
    } = result;
    answer.structured_content = Some(json!({
        "id": id, "outcome": outcome, "exit_code": exit_code, "stdout": stdout, "stderr": stderr,
        "value": values, "truncated": truncated, "notes": notes, "enforcement": enforcement,
    }));
    answer
}

/// The code chose these bytes, and a client rejects a whole answer for one bad image. So what is not
/// base64, or not an image, is skipped.
fn first_image(by_media_type: &BTreeMap<String, String>) -> Option<ContentBlock> {
    IMAGE_SIGNATURES.iter().find_map(|(media_type, _)| {
        let bytes = BASE64_STANDARD
            .decode(by_media_type.get(*media_type)?)
            .ok()?;
        image_block(&bytes)
    })
}

/// Returns `None` unless the bytes start as an image does.
fn image_block(bytes: &[u8]) -> Option<ContentBlock> {
    let (kind, _) = IMAGE_SIGNATURES
        .iter()
        .find(|(_, start)| bytes.starts_with(start))?;
    Some(ContentBlock::image(BASE64_STANDARD.encode(bytes), *kind))
}

pub(super) fn of_file(path: &str, bytes: Vec<u8>) -> ContentBlock {
    let bytes = match String::from_utf8(bytes) {
        Ok(text) => return ContentBlock::text(text),
        Err(not_text) => not_text.into_bytes(),
    };
    if let Some(image) = image_block(&bytes) {
        return image;
    }
    let uri = format!("sandbox:{}", utf8_percent_encode(path, NON_ALPHANUMERIC));
    let blob = ResourceContents::blob(BASE64_STANDARD.encode(&bytes), uri);
    ContentBlock::resource(blob.with_mime_type("application/octet-stream"))
}

pub(super) fn of_folder(entries: &[FileStatus]) -> CallToolResult {
    let describe = |entry: &FileStatus| json!({ "name": entry.name.to_string_lossy(), "type": kind_name(entry.kind), "size": entry.size });
    let listed: Vec<_> = entries
        .iter()
        .take(MAX_LISTED_ENTRIES)
        .map(describe)
        .collect();
    CallToolResult::structured(
        json!({ "entries": listed, "truncated": entries.len() > MAX_LISTED_ENTRIES }),
    )
}
