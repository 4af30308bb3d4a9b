//! A command's standard input, where the script spells it out. It is code if a shell reads it.

use std::cell::OnceCell;
use std::rc::Rc;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StdinText {
    /// Shared, since a here-document's body is read after its command.
    text: Rc<OnceCell<String>>,
    /// It comes through a pipe, from a program that may alter it.
    pub is_piped: bool,
}

impl StdinText {
    pub(super) fn of(text: String) -> Self {
        Self {
            text: Rc::new(text.into()),
            is_piped: false,
        }
    }

    pub(super) fn fill(&self, text: String) {
        self.text.get_or_init(|| text);
    }

    /// With an expansion mark for each expansion.
    pub fn text(&self) -> Option<&str> {
        self.text.get().map(String::as_str)
    }

    /// The same text, after it has passed through a pipe.
    pub(super) fn piped(self) -> Self {
        Self {
            is_piped: true,
            ..self
        }
    }
}

/// A here-document whose operator has been read, and whose body is yet to come.
pub(super) struct HereDocument {
    pub end: String,
    pub expands: bool,
    pub strips_tabs: bool,
    pub body: StdinText,
}
