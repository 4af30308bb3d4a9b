//! A guest in a container that an engine or a cluster made. Their word is not proof, so the guest reads
//! its confinement from inside, adds what they cannot give, and tells the host what it found.

mod canary;
mod enter;
mod files;
mod limits;
mod messages;
mod pod;
mod staging;

pub(crate) use enter::serve;
pub(crate) use messages::{Canary, Found, Kernel, Limit, OWN_FOLDER, SCRIPTS, Wanted};
pub(crate) use pod::{hold, relay};
pub(crate) use staging::Staged;
