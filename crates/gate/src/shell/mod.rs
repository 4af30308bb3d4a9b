//! Reads shell code into the flat list of things it could do.
//!
//! The parser makes one pass and never backtracks, so its time is linear and the depth limit is exact. Where
//! shells or their versions would split a text differently, it records a syntax error and goes on by a best guess.

mod expansions;
mod grammar;
mod input;
mod parser;
mod recovery;
mod redirects;
mod script;
mod words;

pub use grammar::parse;
pub use input::StdinText;
pub use parser::MAX_DEPTH;
pub use script::{Dialect, ParseError, ScriptItem};
