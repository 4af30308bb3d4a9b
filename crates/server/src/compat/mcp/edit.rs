//! Replaces text in a file's bytes, and changes no other byte.

use memchr::{memchr_iter, memmem};
use shutfast_api::{Code, Error};

use crate::compat::session::MAX_READ_SIZE;

const MAX_LISTED_LINES: usize = 10;
/// UTF-16's marks. UTF-32's little-endian one starts with the first of them.
const BYTE_ORDER_MARKS: [&[u8]; 2] = [b"\xFF\xFE", b"\xFE\xFF"];

pub(super) struct EditedFile {
    pub bytes: Vec<u8>,
    pub replacements: usize,
}

pub(super) fn replace(
    file: &[u8],
    old: &str,
    new: &str,
    replace_all: bool,
) -> Result<EditedFile, Error> {
    if old.is_empty() {
        let remedy = "quote the text to replace, or make a new file with write_file";
        return Err(Error::invalid("`old_string` is empty", remedy));
    }
    if old == new {
        let message = "`old_string` and `new_string` are the same";
        return Err(Error::invalid(message, "give the changed text"));
    }
    check_encoding(file, old, new)?;
    let [old, new] = if needs_crlf(file, old) {
        [old, new].map(with_crlf)
    } else {
        [old, new].map(String::from)
    };
    let starts = || memmem::find_iter(file, &old);
    let Some(first) = starts().next() else {
        return Err(not_found(file, &old));
    };
    // A second match may overlap the first.
    if !replace_all && memmem::find(&file[first + 1..], old.as_bytes()).is_some() {
        return Err(ambiguous(file, &old));
    }
    let replacements = starts().count();
    let size = file.len() - replacements * old.len() + replacements * new.len();
    if size as u64 > MAX_READ_SIZE.0 {
        let message = format!("the edited file would be over {MAX_READ_SIZE}");
        return Err(Error::new(Code::TooLarge, message, "edit it with code"));
    }
    let mut bytes = Vec::with_capacity(size);
    let mut copied_to = 0;
    for start in starts() {
        bytes.extend(&file[copied_to..start]);
        bytes.extend(new.as_bytes());
        copied_to = start + old.len();
    }
    bytes.extend(&file[copied_to..]);
    Ok(EditedFile {
        bytes,
        replacements,
    })
}

/// ASCII is the same in UTF-8 and the legacy encodings, so it can be edited without knowing which a file has.
fn check_encoding(file: &[u8], old: &str, new: &str) -> Result<(), Error> {
    let is_wide = BYTE_ORDER_MARKS.iter().any(|mark| file.starts_with(mark)) && file.contains(&0);
    let is_ascii = old.is_ascii() && new.is_ascii();
    let message = if is_wide {
        "the file is UTF-16 or UTF-32"
    } else if !is_ascii && str::from_utf8(file).is_err() {
        "the file is not UTF-8, so only ASCII text can be edited in it"
    } else {
        return Ok(());
    };
    Err(Error::invalid(
        message,
        "edit it with code that names its encoding",
    ))
}

/// Models write LF whatever a file has. One that writes a CR is quoting the file exactly.
fn needs_crlf(file: &[u8], old: &str) -> bool {
    if old.contains('\r') {
        return false;
    }
    // In a file with both kinds, the line on which the match starts decides.
    let Some(start) = memmem::find(file, old.as_bytes()) else {
        return true;
    };
    let line_end = match memchr::memchr(b'\n', &file[start..]) {
        Some(offset) => Some(start + offset),
        None => memchr::memrchr(b'\n', file),
    };
    line_end.is_some_and(|end| file[..end].ends_with(b"\r"))
}

fn with_crlf(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\n', "\r\n")
}

fn not_found(file: &[u8], old: &str) -> Error {
    let without_spaces = |bytes: &[u8]| -> Vec<u8> {
        bytes
            .iter()
            .copied()
            .filter(|byte| !byte.is_ascii_whitespace())
            .collect()
    };
    let words = without_spaces(old.as_bytes());
    let message = if file.is_empty() {
        "`old_string` was not found: the file is empty"
    } else if !words.is_empty() && memmem::find(&without_spaces(file), &words).is_some() {
        "`old_string` was not found: the file has that text with other spaces, tabs or line ends"
    } else {
        "`old_string` was not found in the file"
    };
    Error::invalid(message, "read the file, and quote it exactly")
}

fn ambiguous(file: &[u8], old: &str) -> Error {
    let starts = || memmem::find_iter(file, old);
    let line_of = |start: usize| memchr_iter(b'\n', &file[..start]).count() + 1;
    let lines: Vec<_> = starts()
        .take(MAX_LISTED_LINES)
        .map(|start| line_of(start).to_string())
        .collect();
    let lines = lines.join(", ");
    let message = match starts().count() {
        1 => format!("`old_string` has overlapping matches, from line {lines}"),
        count @ ..=MAX_LISTED_LINES => {
            format!("`old_string` occurs {count} times, on lines {lines}")
        }
        count => format!("`old_string` occurs {count} times, first on lines {lines}"),
    };
    Error::invalid(
        message,
        "quote more of the text around it, or set `replace_all`",
    )
}
