//! Why a code block has no end. The message may be whole, and sending it again would not help.

use std::ops::Range;

use shutfast_api::Error;

const OWN_LINE: &str = "put the closing fence alone on a line, with nothing before or after it";

/// The error for a block with no closing fence. `whole` is the block, from its opening fence.
pub fn refusal(markdown: &str, whole: Range<usize>, index: usize) -> Error {
    let opened = 1 + markdown[..whole.start].matches('\n').count();
    let (cause, advice) = cause(markdown, whole, opened, index);
    Error::invalid(
        format!(
            "nothing ran: the message is cut off inside code block {index} (line {opened}), or {cause}"
        ),
        advice,
    )
}

/// The likeliest cause, and its remedy. `opened` is the number of the line that opens the block.
fn cause(
    markdown: &str,
    whole: Range<usize>,
    opened: usize,
    index: usize,
) -> (String, &'static str) {
    let block = &markdown[whole.clone()];
    let opening = block.lines().next().unwrap_or_default().trim();
    let tag = opening.trim_start_matches(['`', '~']);
    let fence = &opening[..opening.len() - tag.len()];
    let missed = |(line, number)| near_miss(line, fence).map(|miss| (number, miss));
    let later = block
        .lines()
        .zip(opened..)
        .skip(1)
        .filter_map(missed)
        .last();
    if let Some((number, (fault, advice))) = later {
        return (format!("the fence on line {number} {fault}"), advice);
    }
    if !markdown[whole.end..].trim().is_empty() {
        let number = opened + block.lines().count();
        let advice = "indent the code and the closing fence as far as the opening fence, with any `>` before it";
        return (
            format!("line {number} leaves the list item or quote that the block is in"),
            advice,
        );
    }
    if opening.contains('\r') {
        return (
            format!("line {opened} ends with a lone carriage return"),
            "end every line with a line feed",
        );
    }
    if index > 1 && tag.is_empty() {
        let advice = "remove the stray fence, or put longer fences around code that holds one";
        return (
            "that fence was meant to close an earlier block".into(),
            advice,
        );
    }
    (
        "its closing fence is missing".into(),
        "send the whole message, with a closing fence after every block",
    )
}

/// What keeps a line from closing the block, if it seems meant to.
fn near_miss(line: &str, fence: &str) -> Option<(&'static str, &'static str)> {
    let at = line.find("```").or_else(|| line.find("~~~"))?;
    let before = &line[..at];
    let after = line[at..].trim_start_matches(['`', '~']);
    let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}');
    let is_odd = |c: char| is_blank(c) && !matches!(c, ' ' | '\t');
    let starts_line = before.chars().all(|c| c == '>' || is_blank(c));
    let ends_line = after.chars().all(is_blank);
    Some(match (starts_line, ends_line) {
        (false, false) => return None,
        _ if before.ends_with('\r') || after.starts_with('\r') => (
            "is beside a lone carriage return",
            "end every line with a line feed",
        ),
        (false, true) => ("shares its line with code", OWN_LINE),
        (true, false) => ("has text after it", OWN_LINE),
        _ if line.contains(is_odd) => (
            "is beside an invisible character, such as a no-break space",
            OWN_LINE,
        ),
        _ if !line[at..].starts_with(fence) => (
            "does not match the opening one",
            "close the block with the same fence that opens it",
        ),
        _ => (
            "is indented differently",
            "indent the closing fence exactly as the opening one",
        ),
    })
}
