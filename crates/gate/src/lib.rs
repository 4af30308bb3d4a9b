//! Decides whether code may be tried: code blocks, sources and command rules. No I/O.

mod builtins;
mod checker;
mod decision;
mod effect;
mod find;
mod flags;
mod gate;
mod message;
mod notebook;
mod options;
mod rule;
mod rule_set;
mod shell;
mod unclosed_fence;
mod variables;
mod word;
mod wrapper_table;
mod wrappers;

pub use decision::{Decision, Finding};
pub use gate::Gate;
pub use message::{Block, Message, Skipped};
pub use notebook::NotebookCode;
