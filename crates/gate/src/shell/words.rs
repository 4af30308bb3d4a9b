//! Words: quotes, escapes and patterns.

use std::borrow::Cow;
use std::ops::Range;

use super::parser::{ShellParser, ends_word};
use super::script::{ParseError, ParseResult};
use crate::word::{EXPANSION_MARK, Word};

pub struct WordToken<'a> {
    pub word: Word,
    /// The word as it was written.
    pub source: &'a str,
}

/// Whether a byte means nothing to the shell inside a word.
fn is_plain(b: u8) -> bool {
    b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_' | b'/' | b'=')
}

impl<'a> ShellParser<'a> {
    pub(super) fn sees_process_substitution(&mut self) -> bool {
        matches!(self.peek(), Some('<' | '>'))
            && (self.sees("<(") || self.sees(">("))
            && self.allows_bash_syntax()
    }

    pub(super) fn sees_word(&mut self) -> bool {
        self.peek().is_some_and(|c| !ends_word(c)) || self.sees_process_substitution()
    }

    /// Takes a stretch of ASCII at once, which is much quicker than a character at a time.
    fn take_ascii(&mut self, belongs: impl Fn(u8) -> bool) -> &'a str {
        let rest = self.rest();
        let length = rest.bytes().take_while(|b| belongs(*b)).count();
        self.at += length;
        &rest[..length]
    }

    pub(super) fn name(&mut self) -> Cow<'a, str> {
        let mut name = Cow::from(self.take_ascii(|b| b.is_ascii_alphanumeric() || b == b'_'));
        // More follows only after a line continuation.
        while let Some(c) = self
            .peek()
            .filter(|c| c.is_ascii_alphanumeric() || *c == '_')
        {
            name.to_mut().push(c);
            self.at += 1;
        }
        name
    }

    pub(super) fn token(&mut self) -> ParseResult<WordToken<'a>> {
        self.count_step()?;
        if !self.sees_word() {
            return Err(ParseError::Syntax);
        }
        let start = self.at;
        let mut word = Word::new(self.take_ascii(is_plain));
        if self.peek().is_none_or(|c| matches!(c, ' ' | '\n' | ';')) {
            return Ok(WordToken {
                word,
                source: &self.text[start..self.at],
            });
        }
        // These are offsets in the word's text.
        let mut first_bracket = None;
        let mut first_brace = None;
        let mut pattern: Option<Range<usize>> = None;
        let mut is_brace_list = false;
        while self.sees_word() {
            let plain = self.take_ascii(is_plain);
            if !plain.is_empty() {
                word.text.push_str(plain);
                continue;
            }
            let here = word.text.len();
            let c = self.next_char()?;
            if self.quoting_or_expansion(c, &mut word)? {
                continue;
            }
            word.text.push(c);
            let from = match c {
                '*' | '?' => Some(here),
                ']' => first_bracket,
                '}' if is_brace_list => first_brace,
                _ => None,
            };
            if let Some(from) = from {
                let start = pattern.map_or(from, |earlier| earlier.start.min(from));
                pattern = Some(start..word.text.len());
            }
            match c {
                '[' => first_bracket = first_bracket.or(Some(here)),
                '{' => first_brace = first_brace.or(Some(here)),
                ',' => is_brace_list |= first_brace.is_some(),
                '.' => is_brace_list |= first_brace.is_some() && self.peek() == Some('.'),
                _ => {}
            }
        }
        let source = &self.text[start..self.at];
        self.check_literal(&word.text);
        if let Some(pattern) = pattern {
            word.text.replace_range(pattern, "\0");
            word.may_repeat = true;
        }
        // A bare tilde is the value of a variable. With a slash after it, it is at least a path.
        if source.starts_with('~') && !word.text.contains('/') {
            word.text = EXPANSION_MARK.into();
        }
        if matches!(source.trim_matches('"'), "$!" | "$$" | "$?" | "$#") {
            word.is_operand = true;
            word.may_split = false;
        }
        Ok(WordToken { word, source })
    }

    /// Reads what `c` begins outside quotes, unless it is an ordinary character.
    pub(super) fn quoting_or_expansion(&mut self, c: char, word: &mut Word) -> ParseResult<bool> {
        match c {
            '\\' => word.text.push(self.next_raw_char().unwrap_or('\\')),
            '\'' => word.text.push_str(self.single_quoted()?),
            '"' => self.double_quoted(word)?,
            '$' => self.dollar(word, false)?,
            '`' => self.backquoted(word, false)?,
            '<' | '>' if self.eat_bash("(") => {
                self.substitution()?;
                word.text.push_str("/dev/fd/\0");
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn single_quoted(&mut self) -> ParseResult<&'a str> {
        let (inside, _) = self.rest().split_once('\'').ok_or(ParseError::Syntax)?;
        self.at += inside.len() + 1;
        Ok(inside)
    }

    pub(super) fn double_quoted(&mut self, word: &mut Word) -> ParseResult {
        loop {
            match self.next_char()? {
                '"' => return Ok(()),
                '$' => self.quoted_dollar(word)?,
                '`' => self.backquoted(word, true)?,
                '\\' => match self.next_raw_char()? {
                    c @ ('$' | '`' | '"' | '\\') => word.text.push(c),
                    c => word.text.extend(['\\', c]),
                },
                c => word.text.push(c),
            }
        }
    }

    /// The inside of `$'...'`.
    pub(super) fn ansi_quoted(&mut self, word: &mut Word) -> ParseResult {
        loop {
            let c = match self.next_raw_char()? {
                '\'' => return Ok(()),
                '\\' => match self.next_raw_char()? {
                    'a' => '\x07',
                    'b' => '\x08',
                    'e' | 'E' => '\x1b',
                    'f' => '\x0c',
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'v' => '\x0b',
                    'x' => self.numeric_escape(16, 2),
                    'u' => self.numeric_escape(16, 4),
                    'U' => self.numeric_escape(16, 8),
                    '0'..='7' => {
                        self.at -= 1;
                        self.numeric_escape(8, 3)
                    }
                    'c' => self.ambiguous_escape(),
                    c @ ('\\' | '\'' | '"' | '?') => c,
                    c => {
                        word.text.push('\\');
                        c
                    }
                },
                c => c,
            };
            word.text.push(c);
        }
    }

    /// An escape that shells read differently.
    fn ambiguous_escape(&mut self) -> char {
        self.record_syntax_error(self.at);
        EXPANSION_MARK
    }

    fn numeric_escape(&mut self, radix: u32, max_digits: usize) -> char {
        let length = self
            .rest()
            .chars()
            .take(max_digits)
            .take_while(|c| c.is_digit(radix))
            .count();
        let Ok(code) = u32::from_str_radix(&self.rest()[..length], radix) else {
            return self.ambiguous_escape();
        };
        self.at += length;
        let code = if radix == 8 { code & 0xff } else { code };
        match char::from_u32(code) {
            // A NUL cuts the string short in bash, so nothing after it can be trusted.
            Some('\0') if self.rest().starts_with('\'') => EXPANSION_MARK,
            Some('\0') | None => self.ambiguous_escape(),
            Some(c) => c,
        }
    }

    /// The word after `=~`, in which parentheses and bars are ordinary.
    pub(super) fn regular_expression(&mut self) -> ParseResult {
        let mut open = 0_usize;
        let mut word = Word::default();
        while open > 0 || self.sees_word() || matches!(self.peek(), Some('(' | '|')) {
            match self.next_char()? {
                '(' => open += 1,
                ')' => open -= 1,
                c => {
                    self.quoting_or_expansion(c, &mut word)?;
                }
            }
        }
        Ok(())
    }
}
