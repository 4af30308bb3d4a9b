//! Connections to the host's proxy that are carried over the channel.

use serde::{Deserialize, Serialize};

/// Names a tunnel. The guest chooses it, and in a frame it takes the place of a process's id.
pub type TunnelId = u32;

/// A message about one connection to the proxy, in either direction.
#[derive(Debug, Serialize, Deserialize)]
pub enum TunnelFrame {
    /// A workload has connected. Only the guest sends this.
    Open,
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes of data were taken.
    Ack(usize),
    /// No more data comes this way.
    End,
    /// The connection has failed, and is closed in both directions.
    Reset,
}
