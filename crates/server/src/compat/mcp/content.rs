//! Results, files and folders as a model is shown them.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use serde_json::json;
use shutfast_api::{Outcome, RunResult};
use shutfast_runtime::FileStatus;

use crate::compat::running::{and_line, clipped, complaints};
use crate::files::kind_name;

/// Of each of a run's output, errors and values. More would only fill the model's context.
const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_IMAGES: usize = 20;
const MAX_LISTED: usize = 1000;
const IMAGES: [(&str, &[u8]); 3] = [
    ("image/png", b"\x89PNG\r\n"),
    ("image/jpeg", b"\xFF\xD8\xFF"),
    ("image/gif", b"GIF8"),
];

pub(super) fn of_run(mut result: RunResult) -> CallToolResult {
    let (mut images, mut values) = (Vec::new(), String::new());
    for mut forms in std::mem::take(&mut result.results) {
        // The code chose these, and a client rejects a whole answer for one that is not an image.
        let image = IMAGES
            .iter()
            .find_map(|(kind, _)| image(&BASE64_STANDARD.decode(forms.remove(*kind)?).ok()?));
        match (image, forms.get("text/plain")) {
            (Some(image), _) => images.push(image),
            (None, Some(value)) => values = and_line(values, value),
            (None, None) => {}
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
        *text = clipped(text, MAX_TEXT_BYTES);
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
        complaints(&result),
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

fn image(bytes: &[u8]) -> Option<ContentBlock> {
    let (kind, _) = IMAGES.iter().find(|(_, start)| bytes.starts_with(start))?;
    Some(ContentBlock::image(BASE64_STANDARD.encode(bytes), *kind))
}

pub(super) fn of_file(path: &str, bytes: Vec<u8>) -> ContentBlock {
    String::from_utf8(bytes)
        .map(ContentBlock::text)
        .unwrap_or_else(|binary| {
            image(binary.as_bytes()).unwrap_or_else(|| {
                let uri = format!("sandbox:{}", utf8_percent_encode(path, NON_ALPHANUMERIC));
                let blob = ResourceContents::blob(BASE64_STANDARD.encode(binary.as_bytes()), uri);
                ContentBlock::resource(blob.with_mime_type("application/octet-stream"))
            })
        })
}

pub(super) fn of_folder(entries: &[FileStatus]) -> CallToolResult {
    let describe = |entry: &FileStatus| json!({ "name": entry.name.to_string_lossy(), "type": kind_name(entry.kind), "size": entry.size });
    let listed: Vec<_> = entries.iter().take(MAX_LISTED).map(describe).collect();
    CallToolResult::structured(
        json!({ "entries": listed, "truncated": entries.len() > MAX_LISTED }),
    )
}
