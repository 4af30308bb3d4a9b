//! An argument, as far as it can be known before anything runs.

/// Stands for text that only running would reveal. No real argument can hold this character.
pub const HOLE: char = '\0';

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    No,
    /// It depends on an expansion.
    Maybe,
    Yes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Word {
    /// With quotes and escapes removed, and a `HOLE` for each expansion.
    pub text: String,
    /// May become any number of words that each fit `text`, as a glob does.
    pub many: bool,
    /// May become any words at all, as an unquoted variable does.
    pub splits: bool,
    /// Cannot begin with a dash, whatever fills its holes.
    pub operand: bool,
}

impl Word {
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    pub fn anything() -> Self {
        Self {
            text: HOLE.into(),
            many: true,
            splits: true,
            operand: false,
        }
    }

    pub fn known(&self) -> Option<&str> {
        (!self.text.contains(HOLE)).then_some(&self.text)
    }

    /// The text before the first hole.
    pub fn head(&self) -> &str {
        self.text.split(HOLE).next().unwrap_or_default()
    }

    /// Whether an expansion could make an option of it.
    pub fn may_hide_option(&self) -> bool {
        self.splits
            || (self.known().is_none() && !self.operand && self.text.starts_with([HOLE, '-']))
    }

    /// Whether it could come to match `pattern`. Errs towards yes.
    pub fn may_be(&self, pattern: &str) -> bool {
        if let Some(text) = self.known() {
            return matches(pattern, text);
        }
        let (head, tail) = (
            self.head(),
            self.text.rsplit(HOLE).next().unwrap_or_default(),
        );
        let first = pattern.split('*').next().unwrap_or_default();
        let last = pattern.rsplit('*').next().unwrap_or_default();
        let open = pattern.contains('*');
        self.splits
            || ((first.starts_with(head) || (open && head.starts_with(first)))
                && (last.ends_with(tail) || (open && tail.ends_with(last)))
                && !(self.operand && pattern.starts_with('-')))
    }
}

/// Matches a pattern in which `*` is any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some(star) = pattern.bytes().position(|b| b == b'*') else {
        return pattern == text;
    };
    let (first, rest) = (&pattern[..star], &pattern[star + 1..]);
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text
        .strip_prefix(first)
        .and_then(|text| text.strip_suffix(last));
    inner
        .and_then(|inner| {
            middle
                .split('*')
                .try_fold(inner, |left, part| Some(left.split_once(part)?.1))
        })
        .is_some()
}

pub fn joined(words: &[Word]) -> String {
    words
        .iter()
        .map(|word| &*word.text)
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn base_name(path: &str) -> &str {
    path.bytes()
        .rposition(|b| b == b'/')
        .map_or(path, |slash| &path[slash + 1..])
}

/// How many leading bytes could belong to a variable's name.
pub fn name_length(text: &str) -> usize {
    text.bytes()
        .take_while(|b| b.is_ascii_alphanumeric() || *b == b'_')
        .count()
}
