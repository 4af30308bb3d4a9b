//! Decides whether code may be tried: code blocks, sources and command rules. No I/O.

mod builtins;
mod decision;
mod flags;
mod gate;
mod inspection;
mod message;
mod options;
mod rule;
mod shell;
mod variables;
mod word;
mod wrappers;

pub use decision::{Decision, Finding};
pub use gate::Gate;
pub use message::{Block, Message, Skipped};
