//! Finds a lone carriage return that ends a line of shell code.
//!
//! A shell reads on past one, so after `#!/bin/bash` the whole script would be a comment, and succeed.

use shutfast_api::Error;

/// Where the first lone carriage return is that is not quoted, and that has more code after it.
fn first_lone_return(script: &[u8]) -> Option<usize> {
    let script = script.trim_ascii_end();
    if !script.contains(&b'\r') {
        return None;
    }
    let mut quote = None;
    let mut is_comment = false;
    let mut has_here_document = false;
    let mut bytes = script.iter().copied().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match (quote, byte) {
            (None, b'\r') if script.get(at + 1) != Some(&b'\n') => return Some(at),
            // The text of a here-document is data, and only a shell's parser knows where it ends.
            (None, b'\n') if has_here_document => return None,
            (None, b'\n') => is_comment = false,
            _ if is_comment => {}
            (None | Some(b'"'), b'\\') => {
                bytes.next();
            }
            (None, b'#') => is_comment = at == 0 || script[at - 1].is_ascii_whitespace(),
            (None, b'<') => has_here_document |= script.get(at + 1) == Some(&b'<'),
            (None, b'\'' | b'"') => quote = Some(byte),
            (Some(opening), _) if byte == opening => quote = None,
            _ => {}
        }
    }
    None
}

/// Gives line feeds to a script whose lines all end in carriage returns. This comes before the gate reads it.
pub fn with_line_feeds(mut script: Vec<u8>) -> Vec<u8> {
    let is_one_line = !script.trim_ascii_end().contains(&b'\n');
    if is_one_line && (first_lone_return(&script).is_some() || script.ends_with(b"\r")) {
        for byte in script.iter_mut().filter(|byte| **byte == b'\r') {
            *byte = b'\n';
        }
    }
    script
}

pub(crate) fn check(script: &[u8]) -> Result<(), Error> {
    let Some(at) = first_lone_return(script) else {
        return Ok(());
    };
    let line = script[..at].split(|byte| *byte == b'\n').count();
    Err(Error::invalid(
        format!(
            "nothing ran: line {line} of the shell code has a lone carriage return (CR), which a shell does not take for a line's end"
        ),
        "end the lines with LF, or put the CR in quotes if it is data",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_return_that_is_data_is_left_alone() {
        for script in [
            "tr -d '\r' < a",
            "a\r\nb\r\n",
            "# it's\necho \"\r\" b",
            "cat <<E\na\rb\nE\n",
        ] {
            assert_eq!(with_line_feeds(script.into()), script.as_bytes());
            assert_eq!(check(script.as_bytes()), Ok(()));
        }
    }

    #[test]
    fn a_return_that_ends_a_line_is_converted_or_refused() {
        assert_eq!(with_line_feeds("# it's\ra\r".into()), b"# it's\na\n");
        let error = check(&with_line_feeds("a\n# b\rc\n".into())).unwrap_err();
        assert!(error.message.contains("line 2"), "{error}");
    }
}
