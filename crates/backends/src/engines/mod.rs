//! Docker, Podman and nerdctl. Each is driven through its own command, whose streams carry the channel.

mod arguments;
mod backend;
mod client;
mod command;
mod container;
mod disk;
mod owner;
mod record;

pub(crate) use backend::ContainerEngine;
pub use backend::reach_engine;
