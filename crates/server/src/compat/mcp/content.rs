//! Results, files and folders as a model is shown them.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{CallToolResult, ContentBlock, JsonObject, MetaObject, ResourceContents};
use serde_json::{Value, json};
use shutfast_api::{Enforcement, Isolation, Outcome, RunResult};
use shutfast_runtime::FileStatus;

use crate::compat::text::{append_line, clip_middle, stderr_with_notes};
use crate::files::kind_name;

const RESULT_META_KEY: &str = "shutfast/result";
/// How the media types of images and charts start.
const PICTURE_TYPES: [&str; 3] = ["image/", "application/vnd.plotly", "application/vnd.vega"];
const RICH_TEXT_TYPES: [&str; 4] = [
    "text/markdown",
    "text/latex",
    "application/json",
    "text/html",
];
const MAX_IMAGES: usize = 20;
const MAX_LISTED_ENTRIES: usize = 1000;
const IMAGE_SIGNATURES: [(&str, &[u8]); 3] = [
    ("image/png", b"\x89PNG\r\n"),
    ("image/jpeg", b"\xFF\xD8\xFF"),
    ("image/gif", b"GIF8"),
];

/// `max_text_bytes` is the limit for each of the run's output, errors and values.
pub(super) fn of_run(mut result: RunResult, max_text_bytes: usize) -> CallToolResult {
    let (mut value, images) = take_displayed(&mut result);
    for text in [&mut result.stdout, &mut result.stderr, &mut value] {
        result.truncated |= text.len() > max_text_bytes;
        *text = clip_middle(text, max_text_bytes);
    }
    let failed = result.outcome != Outcome::Exited || result.exit_code != 0;
    let mut texts = vec![
        result.stdout.clone(),
        value.clone(),
        stderr_with_notes(&result),
    ];
    if failed {
        texts.push(format!("exit code {}", result.exit_code));
    }
    texts.retain(|text| !text.is_empty());
    if texts.is_empty() && images.is_empty() {
        texts.push("it ran, and printed nothing".into());
    }
    // Some clients show only the text, and an answer with an image has no structured content.
    if result.enforcement.isolation != Isolation::Full || !images.is_empty() {
        texts.push(describe_confinement(&result.enforcement));
    }
    let mut content: Vec<_> = texts.into_iter().map(ContentBlock::text).collect();
    let has_images = !images.is_empty();
    content.extend(images);
    let mut answer = if failed {
        CallToolResult::error(content)
    } else {
        CallToolResult::success(content)
    };
    let fields = structured_fields(&result, &value);
    if has_images {
        // Several clients give the model the structured content alone, if there is any.
        let meta = JsonObject::from_iter([(RESULT_META_KEY.into(), fields)]);
        answer.meta = Some(MetaObject(meta));
    } else {
        answer.structured_content = Some(fields);
    }
    answer
}

/// The whole report is about a kilobyte, which the model would read again at every call. The audit log has it.
fn structured_fields(result: &RunResult, value: &str) -> Value {
    let Enforcement {
        backend,
        isolation,
        waived,
        ..
    } = &result.enforcement;
    json!({
        "id": result.id, "outcome": result.outcome, "exit_code": result.exit_code,
        "stdout": result.stdout, "stderr": result.stderr, "value": value,
        "truncated": result.truncated, "notes": result.notes,
        "enforcement": { "backend": backend, "isolation": isolation, "waived": waived },
    })
}

fn describe_confinement(enforcement: &Enforcement) -> String {
    let Enforcement {
        backend,
        isolation,
        waived,
        ..
    } = enforcement;
    let mut text = format!("shutfast: back end {backend}, isolation {isolation}");
    if !waived.is_empty() {
        let names: Vec<_> = waived.iter().map(|guarantee| guarantee.name()).collect();
        text += &format!(", waived: {}", names.join(", "));
    }
    text
}

/// Takes what the run displayed, as one text and a list of images. Adds a note for what cannot be shown.
fn take_displayed(result: &mut RunResult) -> (String, Vec<ContentBlock>) {
    let mut images = Vec::new();
    let mut texts = String::new();
    let mut has_unshown_picture = false;
    for by_media_type in std::mem::take(&mut result.results) {
        if let Some(image) = first_image(&by_media_type) {
            images.push(image);
            continue;
        }
        has_unshown_picture |= by_media_type
            .keys()
            .any(|media_type| is_picture(media_type));
        if let Some(text) = best_text(&by_media_type) {
            texts = append_line(texts, text);
        }
    }
    if has_unshown_picture {
        let note = "a picture is left out, because only PNG, JPEG and GIF can be shown: draw it as one of those";
        result.notes.push(note.into());
    }
    if images.len() > MAX_IMAGES {
        result.notes.push(format!(
            "only the first {MAX_IMAGES} of {} images are shown",
            images.len()
        ));
        images.truncate(MAX_IMAGES);
    }
    (texts, images)
}

fn is_picture(media_type: &str) -> bool {
    PICTURE_TYPES
        .iter()
        .any(|start| media_type.starts_with(start))
}

/// Plain text is the shortest form of a table. For displayed HTML and the like, it is only the object's name.
fn best_text(by_media_type: &BTreeMap<String, String>) -> Option<&String> {
    let plain = by_media_type.get("text/plain");
    let is_only_a_name = |text: &String| text.starts_with('<') && text.contains(" object");
    // A chart's HTML is its data and a script.
    let is_chart = by_media_type
        .keys()
        .any(|media_type| is_picture(media_type));
    if is_chart || plain.is_some_and(|text| !is_only_a_name(text)) {
        return plain;
    }
    let rich = RICH_TEXT_TYPES
        .iter()
        .find_map(|kind| by_media_type.get(*kind));
    rich.or(plain)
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
