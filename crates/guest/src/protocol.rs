//! What the host and the guest say to each other. Both ends are always the same binary.
//!
//! Each direction of each job has a window: no more than that is sent before the other side has
//! taken it. So a slow reader holds up its own job only, and neither side's memory grows.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
pub use shutfast_jail::wire::{Decoder, encode};

/// The most source code, in bytes, that one job can bring.
pub const MOST_SCRIPT_BYTES: usize = 64 << 20;
pub const MOST_ORDER_BYTES: usize = MOST_SCRIPT_BYTES + (16 << 20);
/// The most bytes of a stream in one frame.
pub const CHUNK: usize = 64 << 10;
pub const MOST_EVENT_BYTES: usize = CHUNK + 1024;
pub const WINDOW: usize = 8 * CHUNK;
/// When a program ends, up to this much more of each stream is sent, whatever the window.
pub const MOST_IN_A_PIPE: usize = 1 << 20;

/// Chosen by the host, counting up.
pub type JobId = u32;

/// From the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Start(Box<Start>),
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    CloseInput,
    /// This many bytes of output were taken.
    Took(usize),
    Resize(TerminalSize),
    /// Ctrl-C was typed. Answered with [`Event::Interrupted`] unless the program manages its terminal.
    Interrupt,
    /// End every process of the job.
    Kill,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub argv: Vec<OsString>,
    pub env: Vec<(String, String)>,
    pub folder: OsString,
    pub script: Option<Script>,
    pub streams: Streams,
    /// The sandbox is for this job alone, so nothing is left running when its program ends.
    pub sole: bool,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// From the guest, and so not to be trusted.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes of input were taken.
    Took(usize),
    Interrupted,
    /// The job's last event.
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub status: Status,
    pub cpu_ms: u64,
    /// Of the largest single process.
    pub peak_memory_bytes: u64,
    pub disk_full: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Exited(u8),
    Signaled(u8),
    /// There is no such program.
    NotFound,
    NotStarted {
        errno: i32,
    },
}
