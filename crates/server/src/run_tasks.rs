//! Drives runs as async tasks, which hold no thread while their programs run.

use std::future::poll_fn;
use std::pin::pin;

use shutfast_api::Error;
use tokio::sync::watch;
use tokio::task::block_in_place;

use crate::error::internal_error;

#[derive(Default)]
pub(crate) struct RunTasks {
    /// Nothing is sent. Each task holds a receiver, so the channel is closed when no task is left.
    alive: watch::Sender<()>,
}

impl RunTasks {
    /// Starts a future that may block while it is polled. It goes on even if no one waits for it.
    ///
    /// The async runtime must be multi-threaded, so that another thread can take over its other tasks.
    pub fn spawn<T, F>(&self, run: F) -> impl Future<Output = Result<T, Error>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let alive = self.alive.subscribe();
        let task = tokio::spawn(async move {
            let _alive = alive;
            let mut run = pin!(run);
            poll_fn(|context| block_in_place(|| run.as_mut().poll(context))).await
        });
        // The task fails only if it panics, which the panic hook logs, or if the server is stopping.
        async { task.await.unwrap_or_else(|_| Err(internal_error())) }
    }

    /// Completes when no task is left.
    pub async fn all_ended(&self) {
        self.alive.closed().await;
    }
}
