//! The bounds on frames, and on data that has been sent but not acknowledged.

/// The most source code that one process can be started with.
pub const MAX_SCRIPT_BYTES: usize = 64 << 20;
/// The largest frame that the guest accepts from the host.
pub const MAX_HOST_MESSAGE_BYTES: usize = MAX_SCRIPT_BYTES + (16 << 20);
/// The most bytes of a stream in one frame.
pub const CHUNK: usize = 64 << 10;
/// The largest frame that the host accepts from the guest.
pub const MAX_GUEST_MESSAGE_BYTES: usize = CHUNK + 1024;
/// The most unacknowledged bytes in each direction of each process. A slow reader therefore holds up only its
/// own process, and neither side's memory grows.
pub const WINDOW: usize = 8 * CHUNK;
/// When a program ends, up to this much more of each stream is sent, whatever the window.
pub const MAX_PIPE_BYTES: usize = 1 << 20;
