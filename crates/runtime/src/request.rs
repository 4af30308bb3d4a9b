//! What a caller asks to have run, whichever entrance it came through.

use std::ffi::OsString;

use shutfast_api::Language;
use shutfast_gate::NotebookCode;
use shutfast_protocol::{FileOp, Streams};

/// The part of a request that the gate judges.
pub struct WorkRequest {
    pub submission: Submission,
    pub options: ProcessOptions,
}

pub enum Submission {
    Work(Work),
    /// Markdown, whose code blocks run in order.
    Message {
        text: String,
        source: String,
    },
}

/// What one process is to do.
pub enum Work {
    /// A program and its arguments. No shell is involved.
    Command(Vec<OsString>),
    Code {
        language: Language,
        source: Vec<u8>,
        arguments: Vec<OsString>,
        /// Where in the workspace to save the code before it runs.
        filename: Option<String>,
    },
}

/// One process of a run. A message has a step for each code block, and any other run has one step.
pub struct RunStep {
    /// For a message, the step's place among the fenced blocks.
    pub block: Option<usize>,
    pub work: Work,
    /// For Python code that has shell lines or magics, what the gate was given and what is to run.
    pub notebook: Option<NotebookCode>,
    /// Whether a gate restricts shell code, so that a cell must run its shell lines exactly as they were judged.
    pub is_gated: bool,
}

/// The settings that every process of a run shares.
pub struct ProcessOptions {
    /// Added to the environment, unless the policy sets the same name.
    pub env: Vec<(String, String)>,
    /// Pipes or a terminal.
    pub streams: Streams,
    /// The working folder, if it is not the workspace. It may be relative to the workspace.
    pub folder: Option<OsString>,
    /// For code that runs as a cell.
    pub cell: CellOptions,
}

/// The name of the interpreter that takes the cells which name none.
pub const DEFAULT_INTERPRETER: &str = "default";

/// Which of an instance's interpreters runs a cell, and how.
#[derive(Clone)]
pub struct CellOptions {
    pub interpreter: String,
    /// Where that interpreter starts, if this cell starts it. It may be relative to the workspace.
    pub start_folder: Option<OsString>,
    /// Whether the results also describe the cell's exception, and give the data behind its values.
    pub has_details: bool,
    /// Whether the run has a limit on its CPU time. The plan sets this.
    pub has_cpu_limit: bool,
}

impl Default for CellOptions {
    fn default() -> Self {
        Self {
            interpreter: DEFAULT_INTERPRETER.into(),
            start_folder: None,
            has_details: false,
            has_cpu_limit: false,
        }
    }
}

impl ProcessOptions {
    pub fn new(streams: Streams) -> Self {
        Self {
            env: Vec::new(),
            streams,
            folder: None,
            cell: CellOptions::default(),
        }
    }
}

/// The data that a run is given. The default is no files and an empty standard input.
#[derive(Default)]
pub struct RunData {
    /// Writes to make before the first program starts, each with its content.
    pub files: Vec<(FileOp, Vec<u8>)>,
    pub stdin: Vec<u8>,
    /// Leaves standard input open after `stdin`, for the caller to write to and close.
    pub open_stdin: bool,
}

/// What executes a run's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecMode {
    /// A new process.
    Process,
    /// One of the instance's interpreters, which keeps its variables between runs.
    Cell,
}
