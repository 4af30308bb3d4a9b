//! Frames and messages between the host and the guest.

mod messages;
mod version;
pub mod wire;

pub use messages::*;
pub use version::greeting;
pub use wire::{Decoder, encode};
