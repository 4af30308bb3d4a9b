//! The protocol's version, by which a host recognises a guest that it can talk to.

/// Raise this whenever the encoding or the meaning of a message changes, or a bound on frames does.
/// That includes the messages with which a back end sets up a container.
///
/// `tests/encoding.rs` holds the bytes of this version, and fails when they change.
pub const VERSION: u32 = 2;

/// The line that a guest in a container sends first. The host refuses a guest whose line differs from its own.
pub fn greeting() -> String {
    // The width is fixed because the host reads exactly as many bytes as its own line has.
    format!("shutfast {} {VERSION:08}\n", env!("CARGO_PKG_VERSION"))
}
