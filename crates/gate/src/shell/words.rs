//! Words: quotes, escapes and patterns.

use std::borrow::Cow;

use super::{Parser, Read, Stop, ends_word};
use crate::word::{HOLE, Word};

pub struct Token<'a> {
    pub word: Word,
    /// As it was written.
    pub source: &'a str,
}

/// Means nothing to the shell inside a word.
fn is_plain(b: u8) -> bool {
    b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_' | b'/' | b'=')
}

impl<'a> Parser<'a> {
    pub(super) fn sees_process(&mut self) -> bool {
        matches!(self.peek(), Some('<' | '>'))
            && (self.sees("<(") || self.sees(">("))
            && self.bash()
    }

    pub(super) fn sees_word(&mut self) -> bool {
        self.peek().is_some_and(|c| !ends_word(c)) || self.sees_process()
    }

    /// Takes a stretch of ASCII at once, which is much quicker than a character at a time.
    fn run(&mut self, belongs: impl Fn(u8) -> bool) -> &'a str {
        let rest = self.rest();
        let length = rest.bytes().take_while(|b| belongs(*b)).count();
        self.at += length;
        &rest[..length]
    }

    pub(super) fn name(&mut self) -> Cow<'a, str> {
        let mut name = Cow::from(self.run(|b| b.is_ascii_alphanumeric() || b == b'_'));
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

    pub(super) fn token(&mut self) -> Read<Token<'a>> {
        self.step()?;
        if !self.sees_word() {
            return Err(Stop::Syntax);
        }
        let start = self.at;
        let mut word = Word::new(self.run(is_plain));
        if self.peek().is_none_or(|c| matches!(c, ' ' | '\n' | ';')) {
            return Ok(Token {
                word,
                source: &self.text[start..self.at],
            });
        }
        // Where the first bracket and brace opened, and the stretch that patterns cover.
        let (mut bracket, mut brace, mut listed) = (None, None, false);
        let mut pattern: Option<(usize, usize)> = None;
        while self.sees_word() {
            let plain = self.run(is_plain);
            if !plain.is_empty() {
                word.text.push_str(plain);
                continue;
            }
            let here = word.text.len();
            let c = self.take()?;
            if self.special(c, &mut word)? {
                continue;
            }
            word.text.push(c);
            let from = match c {
                '*' | '?' => Some(here),
                ']' => bracket,
                '}' if listed => brace,
                _ => None,
            };
            if let Some(from) = from {
                pattern = Some((
                    pattern.map_or(from, |(old, _)| old.min(from)),
                    word.text.len(),
                ));
            }
            match c {
                '[' => bracket = bracket.or(Some(here)),
                '{' => brace = brace.or(Some(here)),
                ',' => listed |= brace.is_some(),
                '.' => listed |= brace.is_some() && self.peek() == Some('.'),
                _ => {}
            }
        }
        let source = &self.text[start..self.at];
        self.literal(&word.text);
        if let Some((from, to)) = pattern {
            word.text.replace_range(from..to, "\0");
            word.many = true;
        }
        // A bare tilde is the value of a variable. With a slash after it, it is at least a path.
        if source.starts_with('~') && !word.text.contains('/') {
            word.text = HOLE.into();
        }
        if matches!(source.trim_matches('"'), "$!" | "$$" | "$?" | "$#") {
            (word.operand, word.splits) = (true, false);
        }
        Ok(Token { word, source })
    }

    /// Reads what `c` begins outside quotes, unless it is an ordinary character.
    pub(super) fn special(&mut self, c: char, word: &mut Word) -> Read<bool> {
        match c {
            '\\' => word.text.push(self.take_raw().unwrap_or('\\')),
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

    pub(super) fn single_quoted(&mut self) -> Read<&'a str> {
        let (inside, _) = self.rest().split_once('\'').ok_or(Stop::Syntax)?;
        self.at += inside.len() + 1;
        Ok(inside)
    }

    pub(super) fn double_quoted(&mut self, word: &mut Word) -> Read {
        loop {
            match self.take()? {
                '"' => return Ok(()),
                '$' => self.quoted_dollar(word)?,
                '`' => self.backquoted(word, true)?,
                '\\' => match self.take_raw()? {
                    c @ ('$' | '`' | '"' | '\\') => word.text.push(c),
                    c => word.text.extend(['\\', c]),
                },
                c => word.text.push(c),
            }
        }
    }

    /// The inside of `$'...'`.
    pub(super) fn ansi_quoted(&mut self, word: &mut Word) -> Read {
        loop {
            let c = match self.take_raw()? {
                '\'' => return Ok(()),
                '\\' => match self.take_raw()? {
                    'a' => '\x07',
                    'b' => '\x08',
                    'e' | 'E' => '\x1b',
                    'f' => '\x0c',
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'v' => '\x0b',
                    'x' => self.numbered(16, 2),
                    'u' => self.numbered(16, 4),
                    'U' => self.numbered(16, 8),
                    '0'..='7' => {
                        self.at -= 1;
                        self.numbered(8, 3)
                    }
                    'c' => self.unreadable(),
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
    fn unreadable(&mut self) -> char {
        self.fault(self.at);
        HOLE
    }

    fn numbered(&mut self, radix: u32, most: usize) -> char {
        let length = self
            .rest()
            .chars()
            .take(most)
            .take_while(|c| c.is_digit(radix))
            .count();
        let Ok(code) = u32::from_str_radix(&self.rest()[..length], radix) else {
            return self.unreadable();
        };
        self.at += length;
        let code = if radix == 8 { code & 0xff } else { code };
        match char::from_u32(code) {
            // A NUL cuts the string short in bash, so nothing after it can be trusted.
            Some('\0') if self.rest().starts_with('\'') => HOLE,
            Some('\0') | None => self.unreadable(),
            Some(c) => c,
        }
    }

    /// The word after `=~`, in which parentheses and bars are ordinary.
    pub(super) fn regular_expression(&mut self) -> Read {
        let (mut open, mut word) = (0_usize, Word::default());
        while open > 0 || self.sees_word() || matches!(self.peek(), Some('(' | '|')) {
            match self.take()? {
                '(' => open += 1,
                ')' => open -= 1,
                c => _ = self.special(c, &mut word)?,
            }
        }
        Ok(())
    }
}
