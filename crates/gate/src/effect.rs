//! What reading a command finds it to do.

use shutfast_api::Language;

use crate::word::Word;

/// Something that a command does besides being itself.
pub enum CommandEffect {
    /// Runs another command.
    Runs(Vec<Word>),
    /// Shell code, with expansion marks where it is not known. With no language, it is the current shell's.
    Script(String, Option<Language>),
    /// Runs its standard input as shell code.
    RunsInput(Language),
    StartsShell,
    Sets {
        name: String,
        is_number: bool,
    },
    /// Has bash evaluate this text as arithmetic.
    Arithmetic(String),
    /// Something whose effect cannot be known before it runs.
    Unknown(&'static str),
    /// Something that hides no more than running any file does, so it counts only where the default is not allow.
    UnknownIfStrict(&'static str),
}
