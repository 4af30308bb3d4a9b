//! What the host and the guest say to each other. Both ends are the same binary, or in a pod have the same
//! [`greeting`].
//!
//! Each direction of each job has a window: no more than that is sent before the other side has
//! taken it. So a slow reader holds up its own job only, and neither side's memory grows.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use shutfast_api::Error;

/// The most source code, in bytes, that one job can bring.
pub const MAX_SCRIPT_BYTES: usize = 64 << 20;
pub const MAX_ORDER_BYTES: usize = MAX_SCRIPT_BYTES + (16 << 20);
/// The most bytes of a stream in one frame.
pub const CHUNK: usize = 64 << 10;
pub const MAX_EVENT_BYTES: usize = CHUNK + 1024;
pub const WINDOW: usize = 8 * CHUNK;
/// When a program ends, up to this much more of each stream is sent, whatever the window.
pub const MAX_IN_A_PIPE: usize = 1 << 20;

/// Chosen by the host, counting up.
pub type ProcessId = u32;
pub const EVERY_PROCESS: ProcessId = 0;

/// From the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum HostMessage {
    Start(Box<Start>),
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    CloseInput,
    /// This many bytes of output were taken.
    Ack(usize),
    Resize(TerminalSize),
    /// Ctrl-C was typed. Answered with [`GuestMessage::Interrupted`] unless the program manages its terminal.
    Interrupt,
    /// End every process of the job. The interpreter is interrupted, and killed only if that fails.
    Kill,
    /// Send this signal to the program and to all that descend from it.
    Signal(i32),
    /// Answered with [`GuestMessage::Pong`]. It concerns no job.
    Ping,
    Tunnel(TunnelFrame),
}

/// Chosen by the guest. In a frame it stands where a job's would.
pub type TunnelId = u32;

/// What passes, either way, for one connection to the proxy.
#[derive(Debug, Serialize, Deserialize)]
pub enum TunnelFrame {
    /// From the guest: a workload has connected.
    Open,
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    Ack(usize),
    /// No more data comes this way.
    End,
    Reset,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub task: Task,
    pub streams: Streams,
    /// The sandbox is for this job alone, so nothing is left running when its program ends.
    pub sole: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    Program(Program),
    /// Code for the interpreter that keeps state, which is started if it is not running. One at a time.
    Cell {
        interpreter: Program,
        #[serde(with = "serde_bytes")]
        message: Vec<u8>,
    },
    /// Done by a child with the workload's rights. It fails with an errno as its exit status.
    FileOp {
        folder: OsString,
        call: FileOp,
    },
    /// A run as the HTTP API takes it, for the stand-in guest of the `remote` back end.
    Request(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<OsString>,
    pub env: Vec<(String, String)>,
    pub folder: OsString,
    pub script: Option<Script>,
    /// A fork of the Python template may run it, if one is waiting.
    pub may_fork: bool,
}

/// Contents travel as the job's input or output, and descriptions as frames in its output.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileOp {
    Read(OsString),
    /// All of the input or none of it. Answers with an [`FileStatus`].
    Write {
        path: OsString,
        mode: Option<u32>,
    },
    Stat(OsString),
    /// Answers with an [`FileStatus`] for each name.
    List(OsString),
    MakeFolder(OsString),
    Move {
        from: OsString,
        to: OsString,
    },
    Delete {
        path: OsString,
        recursive: bool,
    },
    /// A folder as a tar archive.
    Pack(OsString),
    /// A tar archive, which may be gzipped, into a folder. Answers with the path of its staging folder.
    Unpack(OsString),
    /// Answers with a [`ListedProcess`] for each.
    Processes,
    Kill {
        pid: i32,
    },
}

impl FileOp {
    pub fn stores_content(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::Unpack(_))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileStatus {
    pub name: OsString,
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    pub modified_ms: i64,
    pub link_target: Option<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListedProcess {
    pub pid: i32,
    pub command: Vec<String>,
}

/// A file to write, in a new folder, before the program starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Script {
    pub path: OsString,
    #[serde(with = "serde_bytes")]
    pub source: Vec<u8>,
}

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

/// From the guest, and so not to be trusted.
#[derive(Debug, Serialize, Deserialize)]
pub enum GuestMessage {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes of input were taken.
    Ack(usize),
    Interrupted,
    Pong,
    /// A limit that the host cannot watch has been reached, by this job or by [`EVERY_PROCESS`].
    Exceeded(Exceeded),
    /// The job's last event.
    Ended(Ending),
    /// Or this is: another server would not do it.
    Refused(Box<Error>),
    Tunnel(TunnelFrame),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Exceeded {
    Memory,
    Disk,
    Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub status: ExitStatus,
    pub cpu_ms: u64,
    /// Of the largest single process.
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
