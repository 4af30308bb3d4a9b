//! Drives runs as async tasks, which hold no thread while their programs run.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use shutfast_api::Error;
use shutfast_service::RunHandle;
use tokio::sync::{oneshot, watch};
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
        let task = tokio::spawn(drive(run, self.alive.subscribe()));
        // The task fails only if it panics, which the panic hook logs, or if the server is stopping.
        async { task.await.unwrap_or_else(|_| Err(internal_error())) }
    }

    /// As [`Self::spawn`], but on a thread of its own, which is quicker for a short run. If the run has to
    /// queue, it gives the thread up and goes on as a task.
    pub fn spawn_on_thread<T, F>(
        &self,
        handle: Arc<RunHandle>,
        run: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let (sender, ended) = oneshot::channel();
        // The send fails only if the caller has hung up.
        let mut run = Box::pin(async move { drop(sender.send(run.await)) });
        let alive = self.alive.clone();
        tokio::task::spawn_blocking(move || {
            let until_queued = poll_fn(|context| match run.as_mut().poll(context) {
                Poll::Pending if handle.is_queued() => Poll::Ready(true),
                polled => polled.map(|()| false),
            });
            let is_queued = pollster::block_on(until_queued);
            if is_queued {
                tokio::spawn(drive(run, alive.subscribe()));
            }
        });
        async { ended.await.unwrap_or_else(|_| Err(internal_error())) }
    }

    /// Completes when no task is left.
    pub async fn all_ended(&self) {
        self.alive.closed().await;
    }
}

async fn drive<F: Future>(run: F, _alive: watch::Receiver<()>) -> F::Output {
    poll_in_place(run).await
}

/// Awaits a future that may block while it is polled, and holds no thread between polls.
pub(crate) async fn poll_in_place<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|context| block_in_place(|| future.as_mut().poll(context))).await
}
