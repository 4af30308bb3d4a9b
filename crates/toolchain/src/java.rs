//! Source-file mode starts a file's first class, but people often write their helpers first.

/// The source, with a first class that calls `main` if that is in a later one. No line moves.
pub(crate) fn with_main_first(source: Vec<u8>) -> Vec<u8> {
    let Some((at, class)) = later_main(&source) else {
        return source;
    };
    let launcher = format!(
        "class ShutfastMain {{ public static void main(String[] a) throws Throwable {{ {class}.main(a); }} }} "
    );
    [&source[..at], launcher.as_bytes(), &source[at..]].concat()
}

/// Where the first class begins, and the name of the later class that has `main`.
fn later_main(source: &[u8]) -> Option<(usize, &str)> {
    let tokens = tokens(source);
    let word = |index: usize| tokens.get(index).map_or(&[][..], |token| token.text);
    let mut depth = 0;
    let mut classes = 0;
    let mut start = 0;
    let mut class = &[][..];
    for (index, token) in tokens.iter().enumerate() {
        match token.text {
            b"{" | b"(" => depth += 1,
            b"}" | b")" => depth -= 1,
            b";" if depth == 0 && classes == 0 => start = token.offset + 1,
            b"class" | b"interface" | b"enum" | b"record" if depth == 0 => {
                classes += 1;
                class = word(index + 1);
            }
            // A method outside any class makes the whole file one class.
            b"void" if depth == 0 => return None,
            b"void" if depth == 1 && word(index + 1) == b"main" && word(index + 3) != b")" => {
                // A name that is not UTF-8 is left for the compiler to report.
                let class = str::from_utf8(class).ok()?;
                return (classes > 1).then_some((start, class));
            }
            _ => {}
        }
    }
    None
}

struct JavaToken<'a> {
    offset: usize,
    text: &'a [u8],
}

/// Words and punctuation, without comments and literals.
fn tokens(source: &[u8]) -> Vec<JavaToken<'_>> {
    let is_word =
        |byte: &u8| byte.is_ascii_alphanumeric() || b"_$".contains(byte) || !byte.is_ascii();
    let past = |mut at: usize, end: &[u8], escapes: bool| {
        while at < source.len() && !source[at..].starts_with(end) {
            at += if escapes && source[at] == b'\\' { 2 } else { 1 };
        }
        at + end.len()
    };
    let mut tokens = Vec::new();
    let mut at = 0;
    while at < source.len() {
        at = match &source[at..] {
            [b'/', b'/', ..] => past(at + 2, b"\n", false),
            [b'/', b'*', ..] => past(at + 2, b"*/", false),
            [b'"', b'"', b'"', ..] => past(at + 3, b"\"\"\"", true),
            [quote @ (b'"' | b'\''), ..] => past(at + 1, &[*quote], true),
            [space, ..] if space.is_ascii_whitespace() => at + 1,
            rest => {
                let length = rest.iter().take_while(|byte| is_word(byte)).count().max(1);
                tokens.push(JavaToken {
                    offset: at,
                    text: &rest[..length],
                });
                at + length
            }
        };
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn main_is_found_past_comments_and_literals() {
        let source =
            br#"import a.B; /* class C { */ class Helper { char c = '{'; String s = "\" void main(x"; }
            public class App { public static void main(String[] args) {} }"#;
        assert_eq!(later_main(source), Some((11, "App")));
    }

    #[test]
    fn other_sources_are_left_alone() {
        for source in [
            "class A { static void main(String[] a) {} } class B {}",
            "void main() {}",
            "\"\\",
            "",
        ] {
            assert_eq!(with_main_first(source.into()), source.as_bytes());
        }
    }
}
