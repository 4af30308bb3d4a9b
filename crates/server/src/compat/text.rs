//! Output as plain text, for protocols that have no field for what shutfast adds.

use shutfast_api::RunResult;

/// A run's standard error, followed by shutfast's notes, such as the limit that ended it.
pub(super) fn stderr_with_notes(result: &RunResult) -> String {
    let mut text = result.stderr.clone();
    for note in &result.notes {
        text = append_line(text, &format!("shutfast: {note}\n"));
    }
    text
}

/// Appends `line` so that it starts on a line of its own.
pub(super) fn append_line(mut text: String, line: &str) -> String {
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    text + line
}

/// Leaves out the middle of a long text, since errors are at its start or end.
pub(super) fn clip_middle(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.into();
    }
    let boundary = |near: usize| {
        (near..=text.len())
            .find(|at| text.is_char_boundary(*at))
            .unwrap_or(near)
    };
    let start = boundary(max_bytes / 2);
    let end = boundary(text.len() - max_bytes / 2);
    format!(
        "{}\n[{} bytes are left out]\n{}",
        &text[..start],
        end - start,
        &text[end..]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_never_splits_a_character() {
        assert_eq!(clip_middle("€€€€", 12), "€€€€");
        assert_eq!(clip_middle("€€€€", 8), "€€\n[3 bytes are left out]\n€");
    }
}
