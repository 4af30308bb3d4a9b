//! The HTTP API. It only translates to and from the engine's service.

mod body;
mod connections;
mod error;
mod guard;
mod logging;
mod metrics;
mod query;
mod routes;
mod transport;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use rustix::process::{Resource, Rlimit};
use shutfast_engine::service::Service;
use shutfast_policy::text::shell_word;
use shutfast_policy::{Code, Refusal};
use shutfast_store::Token;
use tokio::signal::unix::{SignalKind, signal};

use crate::metrics::Metrics;
use crate::transport::Transport;

/// Each run and file call in progress has a thread. Tenants' quotas are the real limit.
const MOST_BLOCKING_THREADS: usize = 16_384;
/// A sandbox takes four, and a connection one. Workloads inherit the limit, and some loop up to it.
const MOST_OPEN_FILES: u64 = 65_536;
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
    run_ended: tokio::sync::Notify,
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(options: &Options) -> Result<(), Refusal> {
    let _flush_at_exit = logging::start();
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let wanted = limit.maximum.map_or(MOST_OPEN_FILES, |hard| hard.min(MOST_OPEN_FILES));
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit })
        .map_err(cannot_start)?;

    let mut transport = None;
    let service =
        Service::start(&options.state, options.config.as_deref(), options.unsafe_host, |settings| {
            transport = Some(Transport::new(settings, options.listen)?);
            Ok(())
        })?;
    let transport = RwLock::new(transport.expect("the service checked its config"));
    let app = Arc::new(App {
        service,
        transport,
        listen: options.listen,
        metrics: Metrics::new(),
        run_ended: Default::default(),
    });
    if !app.service.store().tokens()?.iter().any(Token::is_valid) {
        let state = shell_word(&options.state.to_string_lossy()).into_owned();
        tracing::warn!(
            "every request needs a token, and there is none yet: shutfast token create --state {state} --tenant NAME"
        );
    }
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime =
        builder.max_blocking_threads(MOST_BLOCKING_THREADS).enable_all().build().map_err(cannot_start)?;
    let served = runtime.block_on(run(app));
    runtime.shutdown_timeout(Duration::from_secs(2));
    served
}

async fn run(app: Arc<App>) -> Result<(), Refusal> {
    let [terminate, interrupt, hang_up] =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let (mut terminate, mut interrupt) = (terminate.map_err(cannot_start)?, interrupt.map_err(cannot_start)?);
    let (mut hang_up, reloader) = (hang_up.map_err(cannot_start)?, app.clone());
    tokio::spawn(async move {
        while hang_up.recv().await.is_some() {
            // The service has logged and recorded a failure.
            drop(reloader.blocking(|app| app.reload(None)).await);
        }
    });
    tokio::spawn(app.clone().every(TIDY_EVERY, Service::tidy));
    tokio::spawn(app.clone().every(EXPIRE_RESULTS_EVERY, Service::expire_results));

    let stopped = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("shutting down");
        app.blocking(|app| {
            app.service.shut_down();
            Ok(())
        })
        .await
    };
    connections::serve(&app, routes::router(&app), stopped).await
}

impl App {
    /// Runs `work` on a thread that may block. It starts at once, and goes on even if no one waits for it.
    fn blocking<T: Send + 'static, F: FnOnce(&Self) -> Result<T, Refusal> + Send + 'static>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = Result<T, Refusal>> + use<T, F> {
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

    fn reload(&self, who: Option<&Token>) -> Result<(), Refusal> {
        let transport =
            self.service.reload(who, |settings| self.transport.read().successor(settings, self.listen))?;
        *self.transport.write() = transport;
        Ok(())
    }
}

fn cannot_start(error: impl Into<std::io::Error>) -> Refusal {
    Refusal::new(
        Code::Internal,
        format!("the server could not start: {}", error.into()),
        "check ulimit -n and ulimit -u",
    )
}
