//! The messages in each direction. A frame holds a pair: the id of a process, tunnel or watch, and one message.

use serde::{Deserialize, Serialize};
use shutfast_api::Error;

use crate::process::{Ending, Start, Stream, TerminalSize};
use crate::tunnel::{PortFrame, TunnelFrame};
use crate::watch::{WatchCommand, WatchEvent};

/// A message from the host to the guest.
#[derive(Debug, Serialize, Deserialize)]
pub enum HostMessage {
    Start(Box<Start>),
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    CloseInput,
    /// This many bytes of output were taken.
    Ack(usize),
    Resize(TerminalSize),
    /// Ctrl-C was typed. The guest answers with [`GuestMessage::Interrupted`] unless the program manages its terminal.
    Interrupt,
    /// Kill the process and all that descend from it. The interpreter is interrupted, and killed only if that fails.
    Kill,
    /// Send this signal to the program and to all that descend from it.
    Signal(i32),
    /// The guest answers with [`GuestMessage::Pong`]. The id names no process.
    Ping,
    Tunnel(TunnelFrame),
    Watch(WatchCommand),
    /// The guest answers with [`GuestMessage::Paused`] and the same id. Until `Resume` it acts only on `Ping`.
    Pause,
    Resume,
    Port(PortFrame),
}

/// A message from the guest to the host, which must not trust it.
#[derive(Debug, Serialize, Deserialize)]
pub enum GuestMessage {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes of input were taken.
    Ack(usize),
    Interrupted,
    Pong,
    /// A limit that the host cannot watch has been reached, by this process or by [`EVERY_PROCESS`].
    Exceeded(Exceeded),
    /// The process has ended. No message about it follows.
    Ended(Ending),
    /// A remote server refused to start the process. This takes the place of `Ended`.
    Refused(Box<Error>),
    Tunnel(TunnelFrame),
    /// The cell waits for a new interpreter to start.
    InterpreterStarting,
    /// That interpreter has started, and is now given the cell.
    InterpreterReady,
    Watch(WatchEvent),
    /// The id that the process has inside a persistent instance. It comes before the process's output.
    Pid(u32),
    /// It has the pids of the guest's own forks, which are doing file operations.
    Paused(Vec<i32>),
    Port(PortFrame),
}

/// The limit that was reached.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Exceeded {
    Memory,
    Disk,
    Time,
    CpuTime,
}
