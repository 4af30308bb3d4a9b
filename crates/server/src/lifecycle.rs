//! What every kind of server does from start to stop: its async runtime, signals and shutdown.

use std::sync::Arc;
use std::time::Duration;

use shutfast_api::Error;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;

use crate::app::App;
use crate::connections::ServerListener;
use crate::error::cannot_start;
use crate::periodic;
use crate::router::router;

/// Each foreground run and file call in progress has a thread. Tenants' quotas are the real limit.
const MAX_BLOCKING_THREADS: usize = 16_384;
/// How long runs that outlasted their cancel have to record their end, once their sandboxes are stopped.
const LAST_RECORDS_TIMEOUT: Duration = Duration::from_secs(2);
const RUNTIME_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn block_on(serving: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
        .map_err(cannot_start)?;
    let served = runtime.block_on(serving);
    runtime.shutdown_timeout(RUNTIME_SHUTDOWN_TIMEOUT);
    served
}

/// The signals that a server acts on.
pub(crate) struct ServerSignals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl ServerSignals {
    /// Call this before the server says that it is ready. Until then, each of these signals kills it.
    pub fn catch() -> Result<Self, Error> {
        Ok(Self {
            terminate: signal(SignalKind::terminate()).map_err(cannot_start)?,
            interrupt: signal(SignalKind::interrupt()).map_err(cannot_start)?,
            hang_up: signal(SignalKind::hangup()).map_err(cannot_start)?,
        })
    }
}

/// Serves until SIGTERM or SIGINT, or until `parent_gone` completes. Only after a signal are the runs
/// in progress given time to end, since otherwise no one is left to read their results.
pub(crate) async fn serve_until_stopped(
    app: Arc<App>,
    listener: ServerListener,
    mut signals: ServerSignals,
    parent_gone: impl Future<Output = ()>,
) -> Result<(), Error> {
    tokio::spawn(reload_on(signals.hang_up, app.clone()));
    periodic::start(&app);

    let stopped = async {
        let with_grace = tokio::select! {
            _ = signals.terminate.recv() => true,
            _ = signals.interrupt.recv() => true,
            () = parent_gone => false,
        };
        tracing::info!("shutting down");
        app.blocking(move |app| {
            app.service.shut_down(with_grace);
            Ok(())
        })
        .await
    };
    let router = router(&app);
    let tls = || app.transport.read().tls.as_ref().map(|tls| tls.acceptor());
    let served = tokio::select! {
        () = app.connections.accept_from(&listener, &router, tls) => Ok(()),
        result = stopped => result,
    };
    drop(listener);
    app.connections.close().await;
    // The async runtime waits for its threads when it stops, but drops its tasks.
    if timeout(LAST_RECORDS_TIMEOUT, app.run_tasks.all_ended())
        .await
        .is_err()
    {
        tracing::warn!("some runs have not recorded their end");
    }
    served
}

async fn reload_on(mut signal: Signal, app: Arc<App>) {
    while signal.recv().await.is_some() {
        // The service logs and records a failure, and keeps the config that it had.
        drop(app.blocking(|app| app.reload(None)).await);
    }
}
