//! A client's connection after it has become a WebSocket.

use std::pin::Pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::time::sleep;

/// How long the peer has to finish once the client has stopped sending.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

/// The other end of the WebSocket.
pub(crate) struct UpgradedPeer {
    pub stream: Box<dyn ByteStream>,
    /// Completes when no more may pass.
    pub ended: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl UpgradedPeer {
    /// `early` came from the client with its request. A failure is for the two ends to see, so none is reported.
    pub async fn relay(self, client: impl AsyncRead + AsyncWrite, early: &[u8]) {
        let (from_client, mut to_client) = split(client);
        let (mut from_peer, mut to_peer) = split(self.stream);
        let inward = async {
            drop(copy(&mut early.chain(from_client), &mut to_peer).await);
            drop(to_peer.shutdown().await);
            sleep(CLOSE_TIMEOUT).await;
        };
        let outward = async {
            drop(copy(&mut from_peer, &mut to_client).await);
            drop(to_client.shutdown().await);
        };
        tokio::select! {
            () = inward => {}
            () = outward => {}
            () = self.ended => {}
        }
    }
}
