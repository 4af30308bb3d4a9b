//! Writes changes in the format of `git diff --binary`.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::Path;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use similar::{Algorithm, ChangeTag};

const CONTEXT_LINES: usize = 3;
/// Past this, a file's diff is still right, but longer than it need be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A file or a link, as git has it.
pub(crate) struct Blob {
    pub mode: u32,
    pub content: Vec<u8>,
}

/// Adds one path's entry. If both are given, both are files or both are links.
pub(crate) fn write_entry(out: &mut String, path: &Path, old: Option<&Blob>, new: Option<&Blob>) {
    let (before, after) = (content(old), content(new));
    let mode = |blob: Option<&Blob>| blob.map(|blob| blob.mode);
    if before == after && mode(old) == mode(new) {
        return;
    }
    let (a, b) = (quoted_for_git("a/", path), quoted_for_git("b/", path));
    *out += &format!("diff --git {a} {b}\n");
    let mut same_mode = String::new();
    match (mode(old), mode(new)) {
        (None, Some(new)) => *out += &format!("new file mode {new:o}\n"),
        (Some(old), None) => *out += &format!("deleted file mode {old:o}\n"),
        (Some(old), Some(new)) if old != new => {
            *out += &format!("old mode {old:o}\nnew mode {new:o}\n");
        }
        (same, _) => same_mode = format!(" {:o}", same.unwrap_or_default()),
    }
    if before == after && old.is_some() && new.is_some() {
        return;
    }
    *out += &format!("index {}..{}{same_mode}\n", object_id(old), object_id(new));
    if before == after {
        return;
    }
    let (Some(before), Some(after)) = (as_text(before), as_text(after)) else {
        *out += "GIT binary patch\n";
        return write_literal(out, after);
    };
    // git ends a name that has a space with a tab.
    let label = |name: String, blob: Option<&Blob>| match blob {
        None => "/dev/null".into(),
        Some(_) if name.contains(' ') => name + "\t",
        Some(_) => name,
    };
    *out += &format!("--- {}\n+++ {}\n", label(a, old), label(b, new));
    *out += &hunks(before, after);
}

fn content(blob: Option<&Blob>) -> &[u8] {
    blob.map_or(&[], |blob| &blob.content)
}

fn as_text(content: &[u8]) -> Option<&str> {
    str::from_utf8(content)
        .ok()
        .filter(|_| !content.contains(&0))
}

/// The hunks of a unified diff. Only a line feed ends a line.
pub(crate) fn hunks(before: &str, after: &str) -> String {
    let before: Vec<_> = before.split_inclusive('\n').collect();
    let after: Vec<_> = after.split_inclusive('\n').collect();
    let deadline = Some(Instant::now() + DIFF_TIMEOUT);
    let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &before, &after, deadline);
    let mut out = String::new();
    for hunk in similar::group_diff_ops(steps, CONTEXT_LINES) {
        out += &format!("{}\n", similar::udiff::UnifiedHunkHeader::new(&hunk));
        for line in hunk
            .iter()
            .flat_map(|step| step.iter_changes(&before, &after))
        {
            out.push(match line.tag() {
                ChangeTag::Equal => ' ',
                ChangeTag::Delete => '-',
                ChangeTag::Insert => '+',
            });
            out += line.value();
            if !line.value().ends_with('\n') {
                out += "\n\\ No newline at end of file\n";
            }
        }
    }
    out
}

fn object_id(blob: Option<&Blob>) -> String {
    let Some(blob) = blob else {
        return "0".repeat(40);
    };
    let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {}\0", blob.content.len()).as_bytes());
    hash.update(&blob.content);
    hex::encode(hash.finish())
}

fn write_literal(out: &mut String, content: &[u8]) {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    let packed = encoder.write_all(content).and_then(|()| encoder.finish());
    *out += &format!("literal {}\n", content.len());
    for line in packed.expect("it is written to memory").chunks(52) {
        out.push(char::from(BASE85[9 + line.len()]));
        for group in line.chunks(4) {
            let mut bytes = [0; 4];
            bytes[..group.len()].copy_from_slice(group);
            let value = u32::from_be_bytes(bytes);
            for place in (0..5).rev() {
                out.push(char::from(BASE85[(value / 85u32.pow(place) % 85) as usize]));
            }
        }
        out.push('\n');
    }
    out.push('\n');
}

/// A name in printable ASCII, quoted as git does it.
pub(crate) fn quoted_for_git(prefix: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_encoded_bytes();
    let mut name = String::from(prefix);
    for &byte in bytes {
        match byte {
            b'"' | b'\\' => name.extend(['\\', char::from(byte)]),
            b' '..=b'~' => name.push(char::from(byte)),
            _ => write!(name, "\\{byte:03o}").expect("writing to a string"),
        }
    }
    match name.len() == prefix.len() + bytes.len() {
        true => name,
        false => format!("\"{name}\""),
    }
}
