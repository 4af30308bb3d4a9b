//! How a process is started, and how it ended.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::files::FileOp;

/// Names a process on the channel. The host chooses it, counting up from 1. It is not the kernel's id.
pub type ProcessId = u32;
/// The id of a message that concerns the whole instance.
pub const EVERY_PROCESS: ProcessId = 0;

/// A request to start a process.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub task: Task,
    pub streams: Streams,
    /// The instance is one-shot, so nothing is left running when this process ends.
    pub is_one_shot: bool,
    pub cpu_limit: Option<CpuLimit>,
}

/// The most CPU time that a process and its descendants may use.
#[derive(Debug, Serialize, Deserialize)]
pub struct CpuLimit {
    pub max_ms: u64,
    /// The earlier steps of the same run. What they have left running counts too.
    pub earlier_steps: Vec<ProcessId>,
}

impl CpuLimit {
    pub fn max(&self) -> Duration {
        Duration::from_millis(self.max_ms)
    }
}

/// What a process runs.
#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    Program(Program),
    /// Code for an interpreter that keeps state, which is started if it is not running. Each runs one cell at a time.
    Cell {
        /// Which of the instance's interpreters.
        name: String,
        interpreter: Program,
        #[serde(with = "serde_bytes")]
        message: Vec<u8>,
    },
    /// An operation by a child of the guest, which has the workload's rights. It fails with an errno as its exit status.
    FileOp {
        folder: OsString,
        call: FileOp,
    },
    /// A run as the HTTP API takes it, for the stand-in guest of the `remote` back end.
    Request(String),
}

/// A command line, with its environment and working folder.
#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<OsString>,
    pub env: Vec<(String, String)>,
    pub folder: OsString,
    pub script: Option<Script>,
    /// A fork of the Python template may run it, if one is waiting.
    pub may_fork: bool,
}

/// A file to write, in a new folder, before the program starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Script {
    pub path: OsString,
    #[serde(with = "serde_bytes")]
    pub source: Vec<u8>,
}

/// What a process's standard streams are connected to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Streams {
    Separate,
    /// Standard error goes with standard output, which keeps their order.
    Merged,
    Terminal {
        size: TerminalSize,
        /// False keeps standard error apart, as a pipe.
        with_errors: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
    /// A cell's rich values, as lines of JSON.
    Results,
}

/// How a process ended, and what it used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub status: ExitStatus,
    pub cpu_ms: u64,
    /// The peak of the largest single process.
    pub peak_memory_bytes: u64,
    pub disk_full: bool,
    /// For a cell: the interpreter that ran earlier ones was gone before it, or is gone now.
    pub state_lost: bool,
    /// A fork of the Python template ran it.
    pub warm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitStatus {
    Exited(u8),
    Signaled(u8),
    /// There is no such program.
    NotFound,
    NotStarted {
        errno: i32,
    },
}
