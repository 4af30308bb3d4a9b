//! A command's standard input, where the script spells it out. It is code if a shell reads it.

use std::cell::OnceCell;
use std::rc::Rc;

use super::Item;
use crate::word::{base_name, joined};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Input {
    /// Shared, since a here-document's body is read after its command.
    text: Rc<OnceCell<String>>,
    /// It comes through a pipe, from a program that may alter it.
    pub guessed: bool,
}

impl Input {
    pub(super) fn of(text: String) -> Self {
        Self {
            text: Rc::new(text.into()),
            guessed: false,
        }
    }

    pub(super) fn fill(&self, text: String) {
        self.text.get_or_init(|| text);
    }

    /// With a hole for each expansion.
    pub fn text(&self) -> Option<&str> {
        self.text.get().map(String::as_str)
    }

    /// What a command probably writes to a pipe.
    pub(super) fn piped_from(item: &Item) -> Option<Self> {
        let Item::Command { words, input, .. } = item else {
            return None;
        };
        let options = words[1..]
            .iter()
            .take_while(|word| word.text.starts_with('-'))
            .count();
        let written = match (base_name(&words[0].text), &words[1 + options..]) {
            ("cat", []) => input.clone()?,
            ("echo", operands) | ("printf", operands @ [_]) => {
                Self::of(joined(operands).replace("\\n", "\n"))
            }
            _ => return None,
        };
        Some(Self {
            guessed: true,
            ..written
        })
    }
}
