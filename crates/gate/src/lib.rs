//! Decides whether code may be tried: code blocks, sources and command rules. No I/O.

mod builtins;
mod decision;
mod effect;
mod find;
mod flags;
mod gate;
mod inspection;
mod message;
mod options;
mod rule;
mod rulebook;
mod shell;
mod unclosed;
mod variables;
mod word;
mod wrappers;

pub use decision::{Decision, Finding};
pub use gate::Gate;
pub use message::{Block, Message, Skipped};
