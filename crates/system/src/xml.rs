//! Takes comments and secrets out of XML by element, since an element may span lines.

/// An element whose end has not been reached.
struct OpenElement {
    /// Where it starts in the text that has been kept.
    start: usize,
    is_secret: bool,
}

/// Drops the comments and each element that names a secret. `None` if the elements cannot be told apart.
pub(crate) fn without_secrets(mut text: &str, names_secret: fn(&str) -> bool) -> Option<String> {
    let mut kept = String::new();
    let mut open: Vec<OpenElement> = Vec::new();
    while !text.is_empty() {
        let (piece, rest) = text.split_at(piece_length(text)?);
        text = rest;
        if piece.starts_with("<!--") {
            continue;
        }
        let start = kept.len();
        kept += piece;
        // `NMTOKEN` is a type of attribute in a document type.
        let words = piece.replace(" NMTOKEN", " ");
        let is_secret = words.split_whitespace().any(names_secret) || names_secret(&words);
        let is_tag = piece.starts_with('<') && !piece[1..].starts_with(['!', '?']);
        if !is_tag {
            if is_secret {
                open.last_mut()?.is_secret = true;
                // The text may be a setting's name, with its value in the next element.
                if let [_root, .., parent, _] = &mut open[..] {
                    parent.is_secret = true;
                }
            }
            continue;
        }
        if !piece.starts_with("</") {
            open.push(OpenElement { start, is_secret });
        }
        if piece.starts_with("</") || piece.ends_with("/>") {
            let element = open.pop()?;
            if element.is_secret {
                kept.truncate(element.start);
            }
        }
    }
    open.is_empty().then_some(kept)
}

/// The length of the comment, tag or text that `text` begins with.
fn piece_length(text: &str) -> Option<usize> {
    for (start, end) in [("<!--", "-->"), ("<![CDATA[", "]]>")] {
        if text.starts_with(start) {
            return Some(text.find(end)? + end.len());
        }
    }
    if !text.starts_with('<') {
        return Some(text.find('<').unwrap_or(text.len()));
    }
    let mut quote = None;
    for (at, c) in text.char_indices() {
        match c {
            _ if quote == Some(c) => quote = None,
            _ if quote.is_some() => {}
            '"' | '\'' => quote = Some(c),
            // A document type's own declarations and comments follow its bracket.
            '>' | '[' => return Some(at + 1),
            _ => {}
        }
    }
    None
}
