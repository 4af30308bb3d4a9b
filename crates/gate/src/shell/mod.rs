//! Reads shell code into the flat list of things it could do.
//!
//! One pass that never backtracks, so time is linear and the depth limit is exact. Where shells or
//! their versions would split a text differently, that is a fault, and what follows is a best guess.

mod expansions;
mod faults;
mod grammar;
mod input;
mod redirects;
mod words;

use std::borrow::Cow;

pub use input::Input;

use crate::variables::plants_command;
use crate::word::Word;

pub const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Bash,
    Posix,
}

#[derive(Debug, PartialEq)]
pub enum Item {
    Command {
        words: Vec<Word>,
        input: Option<Input>,
        fork: Fork,
    },
    /// A variable is set: to a number for certain, or perhaps to any text.
    Assignment {
        name: String,
        number: bool,
    },
    /// Source text that bash evaluates as arithmetic.
    Arithmetic(String),
    /// Literal text that would run a command if it reached arithmetic.
    Planted,
    ForkBomb(String),
    Unknown(&'static str),
}

/// Whether a command runs beside others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fork {
    No,
    Pipeline,
    Background,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    Syntax,
    TooDeep,
    TooLong,
}

type Read<T = ()> = Result<T, Stop>;

pub struct Script {
    /// What was found, up to the stop if there was one.
    pub items: Vec<Item>,
    pub stop: Option<Stop>,
    /// About where the first thing that does not parse is, in bytes.
    pub fault: Option<usize>,
    /// Whether a POSIX shell would read it differently.
    pub bash_only: bool,
}

/// `depth` is the nesting already used, and `steps` the words and operators still allowed.
pub fn parse(text: &str, dialect: Dialect, depth: usize, steps: &mut usize) -> Script {
    // Shells differ on whether a NUL is dropped or ends the text. Dropping it finds more.
    let fault = text.find('\0');
    let text = &*fault.map_or(Cow::from(text), |_| text.replace('\0', "").into());
    let mut script = Script {
        items: Vec::new(),
        stop: None,
        fault,
        bash_only: false,
    };
    let mut parser = Parser {
        text,
        at: 0,
        origin: 0,
        dialect,
        depth,
        steps,
        script: &mut script,
        pending: Vec::new(),
        inner: false,
    };
    script.stop = parser.commands(None).err();
    script
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    /// Where `text` begins in the whole script.
    origin: usize,
    dialect: Dialect,
    depth: usize,
    steps: &'a mut usize,
    script: &'a mut Script,
    /// Here-documents whose bodies begin after the next newline.
    pending: Vec<redirects::HereDocument>,
    /// Inside a substitution in parentheses.
    inner: bool,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    /// The next character, past line continuations: they may split any word or operator.
    #[inline]
    fn peek(&mut self) -> Option<char> {
        match self.text.as_bytes().get(self.at) {
            Some(&b) if b.is_ascii() && b != b'\\' => Some(b.into()),
            _ => self.peek_slowly(),
        }
    }

    #[cold]
    fn peek_slowly(&mut self) -> Option<char> {
        while self.rest().starts_with("\\\n") {
            self.at += 2;
        }
        self.rest().chars().next()
    }

    fn take(&mut self) -> Read<char> {
        self.peek();
        self.take_raw()
    }

    fn take_raw(&mut self) -> Read<char> {
        let c = self.rest().chars().next().ok_or(Stop::Syntax)?;
        self.at += c.len_utf8();
        Ok(c)
    }

    /// Most tries fail at the first character, so that test is inlined.
    #[inline]
    fn eat(&mut self, token: &str) -> bool {
        self.peek() == token.chars().next() && self.eat_whole(token)
    }

    fn eat_whole(&mut self, token: &str) -> bool {
        let start = self.at;
        let found = token.chars().all(|c| self.take() == Ok(c));
        if !found {
            self.at = start;
        }
        found
    }

    #[inline]
    fn sees(&mut self, token: &str) -> bool {
        let start = self.at;
        let found = self.eat(token);
        self.at = start;
        found
    }

    fn expect(&mut self, token: &str) -> Read {
        if self.eat(token) {
            Ok(())
        } else {
            Err(Stop::Syntax)
        }
    }

    /// Whether bash's own syntax applies. Ask only on meeting some, since that is recorded.
    fn bash(&mut self) -> bool {
        self.script.bash_only = true;
        self.dialect == Dialect::Bash
    }

    #[inline]
    fn eat_bash(&mut self, token: &str) -> bool {
        self.sees(token) && self.bash() && self.eat(token)
    }

    /// Skips blanks and a comment.
    fn blanks(&mut self) {
        while matches!(self.peek(), Some(' ' | '\t')) {
            self.at += 1;
        }
        if self.peek() == Some('#') {
            self.at += self.rest().find('\n').unwrap_or(self.rest().len());
        }
    }

    fn newlines(&mut self) -> Read {
        self.blanks();
        while self.eat("\n") {
            self.here_documents()?;
            self.blanks();
        }
        Ok(())
    }

    fn found(&mut self, item: Item) {
        self.script.items.push(item);
    }

    fn literal(&mut self, text: &str) {
        if plants_command(text) {
            self.found(Item::Planted);
        }
    }

    fn step(&mut self) -> Read {
        *self.steps = self.steps.checked_sub(1).ok_or(Stop::TooLong)?;
        Ok(())
    }

    /// Every cycle of calls in the parser passes through here.
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<T> {
        if self.depth >= MAX_DEPTH {
            return Err(Stop::TooDeep);
        }
        self.step()?;
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }

    /// A parser for text that the shell extracts first and reads afterwards.
    fn apart<'b>(&'b mut self, text: &'b str, start: usize) -> Parser<'b> {
        let (dialect, depth, origin) = (self.dialect, self.depth, self.origin + start);
        let (steps, script) = (&mut *self.steps, &mut *self.script);
        Parser {
            text,
            at: 0,
            origin,
            dialect,
            depth,
            steps,
            script,
            pending: Vec::new(),
            inner: false,
        }
    }
}

fn ends_word(c: char) -> bool {
    matches!(
        c,
        ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')' | '<' | '>'
    )
}
