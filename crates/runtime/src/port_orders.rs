//! What other threads ask of the monitor about connections to an instance's ports.

use std::os::fd::OwnedFd;

use parking_lot::Mutex;
use shutfast_protocol::TunnelId;
use tokio::sync::oneshot;

pub(crate) enum PortOrder {
    Connect(u16, PendingConnection),
    /// Ends the connection at once, in both directions.
    Reset,
}

pub(crate) struct PendingConnection {
    /// The monitor's end of a pair of sockets.
    pub socket: OwnedFd,
    pub answer: oneshot::Sender<Result<(), ConnectFailure>>,
}

pub(crate) enum ConnectFailure {
    TooMany,
    /// The guest's word for why `connect` failed.
    Errno(i32),
}

#[derive(Default)]
pub(crate) struct PortOrders(Mutex<PortOrderQueue>);

#[derive(Default)]
struct PortOrderQueue {
    waiting: Vec<(TunnelId, PortOrder)>,
    last_id: TunnelId,
    is_closed: bool,
}

impl PortOrders {
    pub fn next_id(&self) -> TunnelId {
        let mut queue = self.0.lock();
        queue.last_id = queue.last_id.wrapping_add(1);
        queue.last_id
    }

    /// Once the instance has ended, the order is dropped, which tells whoever waits for its answer.
    pub fn push(&self, id: TunnelId, order: PortOrder) {
        let mut queue = self.0.lock();
        if !queue.is_closed {
            queue.waiting.push((id, order));
        }
    }

    pub fn take(&self) -> Vec<(TunnelId, PortOrder)> {
        std::mem::take(&mut self.0.lock().waiting)
    }

    pub fn close(&self) {
        let mut queue = self.0.lock();
        queue.is_closed = true;
        queue.waiting.clear();
    }
}
