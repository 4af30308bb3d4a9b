//! The one place where the bytes that a person saved become text.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::units::Size;

/// Decodes UTF-8, or the UTF-16 that PowerShell writes, and drops the byte-order mark.
pub fn decode(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if !is_malformed {
        return Ok(text);
    }
    let before = text
        .split(char::REPLACEMENT_CHARACTER)
        .next()
        .unwrap_or_default();
    let line = before.split('\n').count();
    let message = format!("line {line} is not {}", encoding.name());
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

/// Source code as its interpreter is given it. Code that is not Unicode is passed on unchanged, since it
/// may declare an encoding of its own.
pub fn source_code(bytes: &[u8]) -> Vec<u8> {
    match decode(bytes) {
        Ok(text) => text.into_owned().into_bytes(),
        Err(_) => bytes.to_vec(),
    }
}

/// Reads to the end, and fails with `FileTooLarge` as soon as there is more than `max_bytes`.
pub fn read_bytes(source: impl Read, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > max_bytes {
        let message = format!("it is over the limit of {}", Size(max_bytes as u64));
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(bytes)
}

/// Reads a config, a key, a token or the like.
pub fn read_text(path: &Path, max_bytes: usize) -> io::Result<String> {
    let bytes = read_bytes(File::open(path)?, max_bytes)?;
    Ok(decode(&bytes)?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_are_removed_and_utf16_converted() {
        assert_eq!(decode(b"\xEF\xBB\xBFa").unwrap(), "a");
        assert_eq!(decode(b"\xFF\xFEa\0\xE9\0").unwrap(), "aé");
        assert_eq!(decode(b"\xFE\xFF\0a").unwrap(), "a");
    }

    #[test]
    fn malformed_text_is_refused_with_its_line() {
        assert_eq!(
            decode(b"a\ncaf\xE9").unwrap_err().to_string(),
            "line 2 is not UTF-8"
        );
    }

    #[test]
    fn source_code_in_another_encoding_is_unchanged() {
        assert_eq!(source_code(b"caf\xE9"), b"caf\xE9");
    }

    #[test]
    fn the_limit_is_the_largest_size_that_is_read() {
        assert_eq!(read_bytes(&b"abc"[..], 3).unwrap(), b"abc");
        assert_eq!(
            read_bytes(&b"abcd"[..], 3).unwrap_err().kind(),
            io::ErrorKind::FileTooLarge
        );
    }
}
