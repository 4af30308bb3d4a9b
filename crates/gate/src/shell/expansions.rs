//! What `$` and backquotes begin. Each leaves a hole in its word, and may hold commands.

use std::mem;

use super::{Item, Parser, Read, Stop, ends_word};
use crate::word::{HOLE, Word};

impl Parser<'_> {
    pub(super) fn dollar(&mut self, word: &mut Word, quoted: bool) -> Read {
        let start = self.at;
        if self.eat("((") {
            self.nested(|parser| parser.arithmetic("))"))?;
        } else if self.eat("(") {
            self.substitution()?;
        } else if self.eat("{") {
            word.splits |= self.nested(|parser| parser.parameter(quoted))?;
            word.splits |= self.text[start..self.at].contains('@');
        } else if self.eat_bash("[") {
            self.nested(|parser| parser.arithmetic("]"))?;
        } else if !quoted && self.eat_bash("'") {
            return self.ansi_quoted(word);
        } else if !quoted && self.eat_bash("\"") {
            return self.double_quoted(word);
        } else if let Some(c) = self
            .peek()
            .filter(|c| c.is_ascii_digit() || "@*#?-$!".contains(*c))
        {
            self.at += 1;
            word.splits |= c == '@';
            if "$!?#".contains(c) && self.only_a_suffix_follows() {
                word.text.push(HOLE);
                return Ok(());
            }
        } else if self.name().is_empty() {
            word.text.push('$');
            return Ok(());
        }
        word.text.push(HOLE);
        word.splits |= !quoted;
        Ok(())
    }

    /// A number splits only if `IFS` holds digits. Even then, a suffix like `.log` makes no flag or path.
    fn only_a_suffix_follows(&self) -> bool {
        let rest = self.rest();
        let after =
            rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_'));
        (after.len() == rest.len() || rest.starts_with(['.', '_']))
            && after.chars().next().is_none_or(ends_word)
    }

    /// An expansion inside quotes or a here-document, which go on even if it does not parse.
    pub(super) fn quoted_dollar(&mut self, word: &mut Word) -> Read {
        let start = self.at;
        let read = self.dollar(word, true);
        if self.faulted(start, read)? {
            word.text.push(HOLE);
        }
        Ok(())
    }

    /// The commands after `$(`, `<(` or `>(`.
    pub(super) fn substitution(&mut self) -> Read {
        let outer = (
            mem::take(&mut self.pending),
            mem::replace(&mut self.inner, true),
        );
        self.nested(|parser| parser.commands(Some(')')))?;
        if !self.pending.is_empty() {
            self.fault(self.at);
        }
        (self.pending, self.inner) = outer;
        self.expect(")")
    }

    pub(super) fn backquoted(&mut self, word: &mut Word, quoted: bool) -> Read {
        let (start, mut inside) = (self.at, String::new());
        loop {
            match self.take()? {
                '`' => break,
                '\\' => match self.take_raw()? {
                    c @ ('$' | '`' | '\\') => inside.push(c),
                    // Whether this backslash stays depends on the shell and on what encloses it.
                    '"' if quoted => {
                        self.fault(self.at);
                        inside.push('"');
                    }
                    c => inside.extend(['\\', c]),
                },
                c => inside.push(c),
            }
        }
        word.text.push(HOLE);
        word.splits |= !quoted;
        self.apart(&inside, start)
            .nested(|parser| parser.commands(None))
    }

    /// An expression, up to `end`: `))`, `]` or `}`.
    pub(super) fn arithmetic(&mut self, end: &str) -> Read {
        let (start, mut word) = (self.at, Word::default());
        let (mut parentheses, mut brackets, mut previous) = (0_usize, 0_usize, ' ');
        while parentheses > 0 || brackets > 0 || !self.sees(end) {
            let c = self.take()?;
            match c {
                '(' => parentheses += 1,
                '[' => brackets += 1,
                // Unbalanced, it would send bash back to read the text as subshells.
                ')' => parentheses = parentheses.checked_sub(1).ok_or(Stop::Syntax)?,
                ']' => brackets = brackets.checked_sub(1).ok_or(Stop::Syntax)?,
                '#' if ends_word(previous) => return Err(Stop::Syntax),
                '\\' | '}' => return Err(Stop::Syntax),
                '\'' => self.inert_quote()?,
                '"' => self.double_quoted(&mut word)?,
                '$' => self.dollar(&mut word, true)?,
                '`' => self.backquoted(&mut word, true)?,
                _ => {}
            }
            previous = c;
        }
        self.found(Item::Arithmetic(self.text[start..self.at].into()));
        self.expect(end)
    }

    /// Single quotes where they may or may not quote: accepted if it makes no difference.
    fn inert_quote(&mut self) -> Read {
        let inside = self.single_quoted()?;
        let active = inside.contains(['$', '`', '"', '}', '(', ')', ']']) || inside.ends_with('\\');
        if active {
            self.fault(self.at);
        }
        Ok(())
    }

    /// The inside of `${...}`. Tells whether it may lead to an array, and so to many words even in quotes.
    fn parameter(&mut self, quoted: bool) -> Read<bool> {
        let indirect = !self.sees("!}") && self.eat("!");
        let length = self.eat("#");
        let name = self.name();
        if name.is_empty() {
            // `$(` or `${` here would be an expansion to some shells and a name to others.
            if self.sees("$") && !self.sees("$}") {
                return Err(Stop::Syntax);
            }
            if !["@", "*", "?", "-", "$", "!"]
                .iter()
                .any(|special| self.eat(special))
                && !length
            {
                return Err(Stop::Syntax);
            }
        }
        let whole = self.eat("[@]") || self.eat("[*]");
        if !whole && self.eat_bash("[") {
            self.arithmetic("]")?;
        }
        if indirect && !(whole && self.sees("}")) {
            // The name it arrives at may have a subscript, which is arithmetic.
            self.found(Item::Arithmetic(HOLE.into()));
        }
        if self.sees("@P") {
            self.found(Item::Unknown("a value expanded as a prompt"));
        }
        if self.eat(":=") || self.eat("=") {
            let name = if indirect { HOLE.into() } else { name.into() };
            self.found(Item::Assignment {
                name,
                number: false,
            });
        } else if self.eat(":") && !matches!(self.peek(), Some('-' | '+' | '?')) {
            return self.arithmetic("}").map(|()| indirect);
        }
        let mut word = Word::default();
        loop {
            match self.take()? {
                '}' => {
                    self.literal(&word.text);
                    return Ok(indirect || word.splits);
                }
                '\'' if quoted => self.inert_quote()?,
                '$' => self.dollar(&mut word, quoted)?,
                '`' => self.backquoted(&mut word, true)?,
                '<' | '>' if quoted && self.sees("(") => return Err(Stop::Syntax),
                c if self.special(c, &mut word)? => {}
                c => word.text.push(c),
            }
        }
    }
}
