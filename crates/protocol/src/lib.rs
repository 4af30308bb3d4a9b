//! Frames and messages between the host and the guest.
//!
//! Both ends are usually the same binary. In a container they may not be, so there the guest first sends a
//! [`greeting`] with the protocol's [`VERSION`].

mod files;
mod lifetime;
mod limits;
mod messages;
mod process;
mod tunnel;
mod version;
mod watch;
pub mod wire;

pub use files::{FileAttribute, FileDetails, FileKind, FileOp, FileStatus, ListedProcess};
pub use lifetime::Lifetime;
pub use limits::{
    CHUNK, MAX_GUEST_MESSAGE_BYTES, MAX_HOST_MESSAGE_BYTES, MAX_PIPE_BYTES, MAX_SCRIPT_BYTES,
    WINDOW,
};
pub use messages::{Exceeded, GuestMessage, HostMessage};
pub use process::{
    CpuLimit, EVERY_PROCESS, Ending, ExitStatus, ProcessId, Program, Script, Start, Stream,
    Streams, Task, TerminalSize,
};
pub use tunnel::{PortFrame, TunnelFrame, TunnelId};
pub use version::{VERSION, greeting};
pub use watch::{
    MAX_WATCHED_FOLDERS, MAX_WATCHES, WatchCommand, WatchEvent, WatchId, WatchTarget,
    WatchedChange, WatchedChangeKind,
};
pub use wire::{Decoder, encode};
