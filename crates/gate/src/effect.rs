//! What reading a command finds it to do.

use shutfast_api::Language;

use crate::word::Word;

/// Something that a command does besides being itself.
pub enum Effect {
    Runs(Vec<Word>),
    /// Shell code, with holes where it is not known. With no language, it is the current shell's.
    Script(String, Option<Language>),
    /// Runs its standard input as shell code.
    RunsInput(Language),
    StartsShell,
    Sets {
        name: String,
        number: bool,
    },
    Arithmetic(String),
    Unknown(&'static str),
    /// Hides no more than running any file does, so it counts only where the default is not allow.
    Doubt(&'static str),
}
