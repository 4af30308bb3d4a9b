//! Presents the client on an instance's channel: host messages become calls, and responses become guest messages.

mod channel;
mod files;
mod process;
mod runs;

pub(super) use channel::serve;
