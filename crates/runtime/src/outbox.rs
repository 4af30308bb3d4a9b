//! Sends the monitor's messages from another thread. An engine's relay may take nothing until its own output is
//! read, so a monitor that carries connections must not wait for the channel.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};

use shutfast_protocol::{HostMessage, PortFrame, ProcessId, TunnelFrame};

use crate::link::GuestLink;

/// This is above the sum of all windows. Only a guest that acknowledges what it has not read can reach it.
const MAX_QUEUED_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Outbox {
    link: Arc<GuestLink>,
    queue: Sender<(ProcessId, HostMessage)>,
    queued_bytes: Arc<AtomicUsize>,
}

impl Outbox {
    /// Its thread ends when the last clone is dropped.
    pub fn start(link: Arc<GuestLink>) -> io::Result<Self> {
        let (queue, queued) = mpsc::channel();
        let outbox = Self {
            link: link.clone(),
            queue,
            queued_bytes: Arc::default(),
        };
        let queued_bytes = outbox.queued_bytes.clone();
        std::thread::Builder::new().spawn(move || {
            for (id, message) in queued {
                link.send(id, &message);
                queued_bytes.fetch_sub(size_of_message(&message), Ordering::Relaxed);
            }
        })?;
        Ok(outbox)
    }

    pub fn send(&self, id: ProcessId, message: HostMessage) {
        let bytes = size_of_message(&message);
        if self.queued_bytes.fetch_add(bytes, Ordering::Relaxed) > MAX_QUEUED_BYTES {
            return self.link.close(Shutdown::Both);
        }
        self.queue
            .send((id, message))
            .expect("the thread lasts as long as its sender");
    }
}

fn size_of_message(message: &HostMessage) -> usize {
    let data = match message {
        HostMessage::Tunnel(TunnelFrame::Data(bytes))
        | HostMessage::Port(PortFrame::Tunnel(TunnelFrame::Data(bytes))) => bytes.len(),
        _ => 0,
    };
    size_of::<HostMessage>() + data
}
