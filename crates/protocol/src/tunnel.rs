//! Connections that are carried over the channel: to the host's proxy, and from the host to a port inside.

use serde::{Deserialize, Serialize};

/// Names a tunnel. The side that opens it chooses it, and in a frame it takes the place of a process's id.
pub type TunnelId = u32;

/// A message about one connection, in either direction.
#[derive(Debug, Serialize, Deserialize)]
pub enum TunnelFrame {
    /// A workload has connected to the proxy. Only the guest sends this.
    Open,
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes of data were taken.
    Ack(usize),
    /// No more data comes this way.
    End,
    /// The connection has failed, and is closed in both directions.
    Reset,
}

/// A message about one connection from the host to a port on the instance's loopback.
#[derive(Debug, Serialize, Deserialize)]
pub enum PortFrame {
    /// Only the host sends this. The guest answers with `Connected` or `Failed`.
    Connect(u16),
    Connected,
    /// It has the error's number.
    Failed(i32),
    Tunnel(TunnelFrame),
}
