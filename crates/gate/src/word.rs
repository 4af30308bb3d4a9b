//! An argument, as far as it can be known before anything runs.

/// An expansion mark stands for text that only running would reveal. No real argument can hold this character.
pub const EXPANSION_MARK: char = '\0';

/// Whether a command matches a rule. The greater value is the closer match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    No,
    /// It depends on an expansion.
    Maybe,
    Yes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Word {
    /// The text with quotes and escapes removed, and an `EXPANSION_MARK` for each expansion.
    pub text: String,
    /// It may become any number of words that each fit `text`, as a glob does.
    pub may_repeat: bool,
    /// It may become any words at all, as an unquoted variable does.
    pub may_split: bool,
    /// It cannot begin with a dash, whatever its expansions give.
    pub is_operand: bool,
}

impl Word {
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    /// A word that may become any words at all.
    pub fn anything() -> Self {
        Self {
            text: EXPANSION_MARK.into(),
            may_repeat: true,
            may_split: true,
            is_operand: false,
        }
    }

    /// The text, if the word has no expansion.
    pub fn known(&self) -> Option<&str> {
        (!self.text.contains(EXPANSION_MARK)).then_some(&self.text)
    }

    pub fn may_be_several_words(&self) -> bool {
        self.may_split || self.may_repeat
    }

    /// The text before the first expansion mark.
    pub fn head(&self) -> &str {
        self.text.split(EXPANSION_MARK).next().unwrap_or_default()
    }

    /// Whether an expansion could make an option of it.
    pub fn may_hide_option(&self) -> bool {
        self.may_split
            || (self.known().is_none()
                && !self.is_operand
                && self.text.starts_with([EXPANSION_MARK, '-']))
    }

    /// Whether it could come to match `pattern`. Errs towards yes.
    pub fn may_be(&self, pattern: &str) -> bool {
        if let Some(text) = self.known() {
            return matches(pattern, text);
        }
        let head = self.head();
        let tail = self.text.rsplit(EXPANSION_MARK).next().unwrap_or_default();
        let first = pattern.split('*').next().unwrap_or_default();
        let last = pattern.rsplit('*').next().unwrap_or_default();
        let has_star = pattern.contains('*');
        let start_fits = first.starts_with(head) || (has_star && head.starts_with(first));
        let end_fits = last.ends_with(tail) || (has_star && tail.ends_with(last));
        let is_ruled_out = self.is_operand && pattern.starts_with('-');
        self.may_split || (start_fits && end_fits && !is_ruled_out)
    }
}

/// Matches a pattern in which `*` is any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some(star) = pattern.bytes().position(|b| b == b'*') else {
        return pattern == text;
    };
    let first = &pattern[..star];
    let after_star = &pattern[star + 1..];
    let (middle, last) = after_star.rsplit_once('*').unwrap_or(("", after_star));
    let Some(mut rest) = text
        .strip_prefix(first)
        .and_then(|text| text.strip_suffix(last))
    else {
        return false;
    };
    for part in middle.split('*') {
        let Some((_, after)) = rest.split_once(part) else {
            return false;
        };
        rest = after;
    }
    true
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
