//! Finds a notebook's syntax in Python code: shell lines, magics and `name?`.
//!
//! This is the only reader of that syntax. It rewrites each such line as a Python call that holds the very script
//! that the gate is given. A line that it misses stays a syntax error, so nothing runs as shell code unjudged.

mod python;
mod rewrite;
mod template;

pub use rewrite::NotebookCode;
