//! The HTTP API. It only translates to and from the engine's service.

mod approvals;
mod body;
mod compat;
mod connections;
mod console;
mod error;
mod files;
mod guard;
mod logging;
mod metrics;
mod private;
mod query;
mod revocation;
mod routes;
mod runs;
mod transport;
mod webhook;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use rustix::process::{Resource, Rlimit};
use shutfast_api::text::shell_word;
use shutfast_api::{Code, Error};
use shutfast_service::{Service, Setup};
use shutfast_store::Token;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

pub use crate::compat::serve_mcp;
use crate::connections::Listener;
use crate::metrics::Metrics;
pub use crate::private::serve_privately;
use crate::transport::Transport;

/// Each run and file call in progress has a thread. Tenants' quotas are the real limit.
const MAX_BLOCKING_THREADS: usize = 16_384;
/// A sandbox takes four, and a connection one. Workloads inherit the limit, and some loop up to it.
const MAX_OPEN_FILES: u64 = 65_536;
const TIDY_EVERY: Duration = Duration::from_millis(500);
const EXPIRE_RESULTS_EVERY: Duration = Duration::from_secs(3);

pub struct Options {
    pub state: PathBuf,
    pub listen: Option<SocketAddr>,
    pub config: Option<PathBuf>,
    pub unsafe_host: bool,
}

struct App {
    service: Service,
    transport: RwLock<Transport>,
    listen: Option<SocketAddr>,
    metrics: Metrics,
    /// Told whenever a run ends.
    run_ended: Notify,
    /// Told whenever an approval is asked for or decided here. The operator's command tells no one.
    approvals_changed: Notify,
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(options: &Options) -> Result<(), Error> {
    let _flush_at_exit = logging::start();
    let Options {
        state,
        listen,
        config,
        unsafe_host,
    } = options;
    let setup = Setup {
        state: state.clone(),
        config: config.clone(),
        unsafe_host: *unsafe_host,
        private: false,
        only_policy: None,
    };
    let app = App::start(setup, *listen)?;
    if !app.service.store().tokens()?.iter().any(Token::is_valid) {
        let state = shell_word(&state.to_string_lossy()).into_owned();
        tracing::warn!(
            "every request needs a token, and there is none yet: shutfast token create --state {state} --tenant NAME"
        );
    }
    let transport = app.transport.read().clone();
    block_on(async {
        run(
            app,
            Listener::tcp(&transport).await?,
            std::future::pending(),
        )
        .await
    })
}

fn block_on(serving: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
        .map_err(cannot_start)?;
    let served = runtime.block_on(serving);
    runtime.shutdown_timeout(Duration::from_secs(2));
    served
}

/// Serves until a signal, or until `abandoned` completes.
async fn run(
    app: Arc<App>,
    listener: Listener,
    abandoned: impl Future<Output = ()>,
) -> Result<(), Error> {
    let [terminate, interrupt, hang_up] = [
        SignalKind::terminate(),
        SignalKind::interrupt(),
        SignalKind::hangup(),
    ]
    .map(signal);
    let (mut terminate, mut interrupt) = (
        terminate.map_err(cannot_start)?,
        interrupt.map_err(cannot_start)?,
    );
    let (mut hang_up, reloader) = (hang_up.map_err(cannot_start)?, app.clone());
    tokio::spawn(async move {
        while hang_up.recv().await.is_some() {
            // The service has logged and recorded a failure.
            drop(reloader.blocking(|app| app.reload(None)).await);
        }
    });
    tokio::spawn(app.clone().every(TIDY_EVERY, Service::flush));
    tokio::spawn(
        app.clone()
            .every(TIDY_EVERY, |service| service.expire_sandboxes(None)),
    );
    tokio::spawn(app.clone().every(TIDY_EVERY, Service::stop_idle_sandboxes));
    tokio::spawn(app.clone().every(TIDY_EVERY, Service::expire_pools));
    tokio::spawn(app.clone().every(TIDY_EVERY, Service::recheck_grants));
    tokio::spawn(approvals::start_approved_runs(app.clone()));
    tokio::spawn(
        app.clone()
            .every(EXPIRE_RESULTS_EVERY, Service::expire_results),
    );

    let stopped = async {
        let is_awaited = tokio::select! {
            _ = terminate.recv() => true,
            _ = interrupt.recv() => true,
            () = abandoned => false,
        };
        tracing::info!("shutting down");
        app.blocking(move |app| {
            app.service.shut_down(is_awaited);
            Ok(())
        })
        .await
    };
    connections::serve(
        &app,
        listener,
        console::beside(&app, routes::router(&app)),
        stopped,
    )
    .await
}

impl App {
    fn start(setup: Setup, listen: Option<SocketAddr>) -> Result<Arc<Self>, Error> {
        let limit = rustix::process::getrlimit(Resource::Nofile);
        let wanted = limit
            .maximum
            .map_or(MAX_OPEN_FILES, |hard| hard.min(MAX_OPEN_FILES));
        rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(wanted),
                ..limit
            },
        )
        .map_err(cannot_start)?;
        let mut transport = None;
        let service = Service::start(setup, |settings| {
            transport = Some(Transport::new(settings, listen)?);
            Ok(())
        })?;
        Ok(Arc::new(Self {
            service,
            transport: RwLock::new(transport.expect("the service checked its config")),
            listen,
            metrics: Metrics::new(),
            run_ended: Notify::new(),
            approvals_changed: Notify::new(),
        }))
    }

    /// Runs `work` on a thread that may block. It starts at once, and goes on even if no one waits for it.
    fn blocking<T: Send + 'static, F: FnOnce(&Self) -> Result<T, Error> + Send + 'static>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        let app = self.clone();
        let task = tokio::task::spawn_blocking(move || work(&app));
        async { task.await.unwrap_or_else(|_| Err(error::internal())) }
    }

    async fn every(self: Arc<Self>, pause: Duration, chore: fn(&Service)) {
        loop {
            tokio::time::sleep(pause).await;
            let done = self.blocking(move |app| {
                chore(&app.service);
                Ok(())
            });
            // A panic has been logged, and the next round may do better.
            drop(done.await);
        }
    }

    fn reload(&self, who: Option<&Token>) -> Result<(), Error> {
        let transport = self.service.reload(who, |settings| {
            self.transport.read().successor(settings, self.listen)
        })?;
        *self.transport.write() = transport;
        Ok(())
    }
}

fn cannot_start(error: impl Into<std::io::Error>) -> Error {
    Error::new(
        Code::Internal,
        format!("the server could not start: {}", error.into()),
        "check ulimit -n and ulimit -u",
    )
}
