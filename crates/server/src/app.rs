//! The state that every request shares.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::RwLock;
use rustix::process::{Resource, Rlimit};
use shutfast_api::{Code, Error};
use shutfast_service::{Permit, Service, Setup};
use shutfast_store::Token;
use tokio::sync::Notify;

use crate::connections::ClientConnections;
use crate::error::{cannot_start, internal_error};
use crate::metrics::Metrics;
use crate::ports::table::PortUrls;
use crate::run_tasks::RunTasks;
use crate::transport::Transport;

/// A sandbox takes several, and a connection one. Workloads inherit the limit, and some loop up to it.
const MAX_OPEN_FILES: u64 = 65_536;

tokio::task_local! {
    /// The place in its tenant's quota of the request that this task is answering.
    pub(crate) static REQUEST_PERMIT: Arc<Permit>;
}

pub(crate) struct App {
    pub service: Service,
    pub transport: RwLock<Transport>,
    /// The `--listen` flag, which overrides the config at each reload too.
    listen_flag: Option<SocketAddr>,
    pub connections: ClientConnections,
    pub port_urls: PortUrls,
    pub metrics: Metrics,
    /// Notified whenever a run ends.
    pub run_ended: Notify,
    /// Notified whenever this process creates or decides an approval. `shutfast approvals` writes to
    /// the database instead, so waiters must also poll.
    pub approvals_changed: Notify,
    /// The background runs and approved runs in progress.
    pub run_tasks: RunTasks,
}

impl App {
    pub fn start(setup: Setup, listen_flag: Option<SocketAddr>) -> Result<Arc<Self>, Error> {
        set_open_file_limit()?;
        let mut transport = None;
        let service = Service::start(setup, |settings| {
            transport = Some(Transport::new(settings, listen_flag)?);
            Ok(())
        })?;
        let metrics = Metrics::new().with_queue(service.runs().queue().clone());
        Ok(Arc::new(Self {
            service,
            transport: RwLock::new(transport.expect("the service checked its config")),
            listen_flag,
            connections: ClientConnections::default(),
            port_urls: PortUrls::default(),
            metrics,
            run_ended: Notify::new(),
            approvals_changed: Notify::new(),
            run_tasks: RunTasks::default(),
        }))
    }

    /// Runs `work` on a thread that may block. It starts at once, and goes on even if no one waits for it.
    pub fn blocking<T: Send + 'static, F: FnOnce(&Self) -> Result<T, Error> + Send + 'static>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        let app = self.clone();
        // The thread counts as an open request, or a tenant could take every thread by hanging up on slow calls.
        let permit = REQUEST_PERMIT.try_with(Arc::clone).ok();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(&app)
        });
        // The task fails only if it panics, which the panic hook logs, or if the server is stopping.
        async { task.await.unwrap_or_else(|_| Err(internal_error())) }
    }

    /// Reads the config file again. This blocks.
    pub fn reload(&self, who: Option<&Token>) -> Result<(), Error> {
        let transport = self.service.profiles().reload(who, |settings| {
            self.transport.read().reloaded(settings, self.listen_flag)
        })?;
        *self.transport.write() = transport;
        Ok(())
    }

    /// Adds a refused request to the audit log, unless the tenant is over its rate of such entries.
    pub async fn record_refusal(self: &Arc<Self>, who: Option<Token>, route: String, code: Code) {
        if code == Code::AuditUnavailable {
            return;
        }
        let tenant = who.as_ref().map(|who| who.tenant.as_str());
        let Some(skipped) = self.service.quotas().refusal_is_due(tenant) else {
            return;
        };
        let recorded = self.blocking(move |app| {
            app.service
                .callers()
                .record_refusal(who.as_ref(), &route, code, skipped);
            Ok(())
        });
        // The refusal stands whether or not it could be recorded, and the service logs a failure.
        drop(recorded.await);
    }
}

fn set_open_file_limit() -> Result<(), Error> {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let wanted = limit
        .maximum
        .map_or(MAX_OPEN_FILES, |hard| hard.min(MAX_OPEN_FILES));
    let new_limit = Rlimit {
        current: Some(wanted),
        ..limit
    };
    rustix::process::setrlimit(Resource::Nofile, new_limit).map_err(cannot_start)
}
