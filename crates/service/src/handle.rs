//! A run as other requests see it while it is in progress.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use shutfast_api::{Error, Outcome, Time};
use shutfast_policy::Limits;
use shutfast_runtime::RunControl;
use shutfast_store::{Approval, Token, new_id};
use tokio::sync::Notify;
use utoipa::ToSchema;

use crate::feed::{ReaderOptions, RunFeed, RunReader, StartedRun};
use crate::profile::Profile;
use crate::run_launch::{RunLaunch, Terminal};
use crate::sandbox::Halt;

/// How much of each stream a pending run shows, so that a look costs little however much it has printed.
const MAX_PENDING_BYTES: usize = 1 << 20;

pub struct RunHandle {
    pub(crate) who: Token,
    pub(crate) summary: RunSummary,
    pub(crate) control: RunControl,
    pub(crate) feed: Arc<RunFeed>,
    launch: Mutex<RunLaunch>,
    is_approved: AtomicBool,
    /// Present if the run was cancelled because its whole sandbox was being ended.
    halted: Mutex<Option<Halt>>,
    cancel_cause: OnceLock<CancelCause>,
    /// Present once the run has left the queue.
    pub(crate) terms: OnceLock<RunTerms>,
    is_queued: AtomicBool,
    on_cancel: Notify,
}

/// What a run was started under, to be compared with a later config.
pub(crate) struct RunTerms {
    pub profile: Arc<Profile>,
    pub limits: Limits,
    /// The image that a one-shot run named.
    pub image: Option<String>,
    pub since: Instant,
}

/// Why a run was cancelled, if not by its own caller or with its sandbox.
#[derive(Clone, Copy)]
pub(crate) enum CancelCause {
    Shutdown,
    Operator,
    ProfileNarrowed,
    TimeoutLowered,
}

impl CancelCause {
    pub fn note(self) -> &'static str {
        match self {
            Self::Shutdown => {
                "the run was cancelled because the server is shutting down; check what it did, and send it again when the server is back"
            }
            Self::Operator => {
                "the server's operator cancelled the run; ask them before you send it again"
            }
            Self::ProfileNarrowed => {
                "the run was cancelled because its profile no longer allows all that it was started with; check what it did, and send it again"
            }
            Self::TimeoutLowered => {
                "the run was cancelled because the server's operator lowered its timeout, and it has taken longer than the new one"
            }
        }
    }
}

/// A run in progress. Only its own tenant is shown `pid`, `name`, `command`, `cwd` and `terminal`.
#[derive(Clone, Serialize, ToSchema)]
pub struct RunSummary {
    pub id: String,
    pub(crate) sandbox: Option<String>,
    background: bool,
    pub started_at: Time,
    /// True while it waits for memory or a CPU, and otherwise absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queued: Option<bool>,
    /// The program's id inside a persistent sandbox, once it has started.
    pid: Option<u32>,
    name: Option<String>,
    /// Null for `code` and a `message`.
    command: Option<Vec<String>>,
    cwd: Option<String>,
    /// Its present size, if it has one.
    terminal: Option<Terminal>,
}

/// A run that has not ended, with its output so far.
#[derive(Serialize, ToSchema)]
pub struct PendingRun {
    id: String,
    // A result has all the other fields too, so only this tells them apart.
    #[schema(value_type = String, pattern = "^pending$")]
    outcome: Outcome,
    /// The program's id inside a persistent sandbox, once it has started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    pub stdout: String,
    pub stderr: String,
    truncated: bool,
    /// Present until the run starts, if a person must decide.
    #[serde(skip_serializing_if = "Option::is_none")]
    approval: Option<PendingApproval>,
}

#[derive(Serialize, ToSchema)]
struct PendingApproval {
    id: String,
    reason: String,
    expires_at: Time,
}

impl PendingRun {
    pub fn waiting_for(approval: &Approval) -> Self {
        Self {
            id: approval.run.clone(),
            outcome: Outcome::Pending,
            pid: None,
            stdout: String::new(),
            stderr: String::new(),
            truncated: false,
            approval: Some(PendingApproval {
                id: approval.id.clone(),
                reason: approval.question.reason.clone(),
                expires_at: approval.expires_at,
            }),
        }
    }
}

impl RunHandle {
    /// A handle is made before its run, so that a caller who hangs up at any point can cancel it.
    pub fn new(who: Token, sandbox: Option<String>, background: bool) -> Result<Arc<Self>, Error> {
        Ok(Self::with_id(new_id("run")?, who, sandbox, background))
    }

    pub(crate) fn with_id(
        id: String,
        who: Token,
        sandbox: Option<String>,
        background: bool,
    ) -> Arc<Self> {
        let summary = RunSummary {
            id,
            sandbox,
            background,
            started_at: Time::now(),
            queued: None,
            pid: None,
            name: None,
            command: None,
            cwd: None,
            terminal: None,
        };
        Arc::new(Self {
            who,
            summary,
            control: RunControl::default(),
            feed: Arc::default(),
            launch: Mutex::default(),
            is_approved: AtomicBool::new(false),
            halted: Mutex::default(),
            cancel_cause: OnceLock::new(),
            terms: OnceLock::new(),
            is_queued: AtomicBool::new(false),
            on_cancel: Notify::new(),
        })
    }

    pub fn id(&self) -> &str {
        &self.summary.id
    }

    pub fn caller(&self) -> &Token {
        &self.who
    }

    pub(crate) fn is_background(&self) -> bool {
        self.summary.background
    }

    pub fn cancel(&self) {
        self.control.kill();
        self.feed.note_cancel();
        self.on_cancel.notify_one();
    }

    /// Completes once the run has been cancelled. Only one task may wait for this.
    pub(crate) async fn cancelled(&self) {
        self.on_cancel.notified().await;
    }

    /// Whether it is waiting for memory or a CPU.
    pub fn is_queued(&self) -> bool {
        self.is_queued.load(Ordering::SeqCst)
    }

    pub(crate) fn set_queued(&self, is_queued: bool) {
        self.is_queued.store(is_queued, Ordering::SeqCst);
    }

    pub(crate) fn current_summary(&self) -> RunSummary {
        RunSummary {
            queued: self.is_queued().then_some(true),
            ..self.summary.clone()
        }
    }

    /// Cancels the run because its whole sandbox is being ended.
    pub(crate) fn halt(&self, why: Halt) {
        self.halted.lock().get_or_insert(why);
        self.cancel();
    }

    /// Cancels the run for a reason that its result will give, unless it has been cancelled already.
    pub(crate) fn cancel_for(&self, cause: CancelCause) {
        if !self.is_cancelled() {
            self.cancel_cause.get_or_init(|| cause);
        }
        self.cancel();
    }

    pub(crate) fn cancel_cause(&self) -> Option<CancelCause> {
        self.cancel_cause.get().copied()
    }

    pub(crate) fn halted(&self) -> Option<Halt> {
        *self.halted.lock()
    }

    /// Whether it was cancelled because its sandbox was deleted, or expired.
    pub fn has_lost_its_sandbox(&self) -> bool {
        matches!(self.halted(), Some(Halt::Deleted | Halt::Expired))
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.control.cancelled_by().is_some()
    }

    /// The program's id inside a persistent sandbox, once it has started. The guest names it, so it is only a label.
    pub fn pid(&self) -> Option<u32> {
        self.control.pid()
    }

    /// What it was started with. Do not hold this across a wait.
    pub fn launch(&self) -> MutexGuard<'_, RunLaunch> {
        self.launch.lock()
    }

    pub(crate) fn note_launch(&self, launch: RunLaunch) {
        *self.launch() = launch;
    }

    pub(crate) fn note_terminal(&self, terminal: Terminal) {
        self.launch().terminal = Some(terminal);
    }

    pub(crate) fn note_approval(&self) {
        self.is_approved.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_approved(&self) -> bool {
        self.is_approved.load(Ordering::SeqCst)
    }

    pub(crate) fn listed(&self) -> RunSummary {
        let pid = self.pid();
        let summary = self.current_summary();
        let launch = self.launch();
        RunSummary {
            pid,
            name: launch.name.clone(),
            command: launch.command.clone(),
            cwd: launch.cwd.clone(),
            terminal: launch.terminal,
            ..summary
        }
    }

    /// A reader of the run's events. One that is made before the run starts has all of its output.
    pub fn follow(&self, options: ReaderOptions) -> RunReader {
        RunReader::new(self.feed.clone(), options)
    }

    /// Waits until the run has started, or has ended without starting. This never blocks.
    pub async fn started(&self) -> Option<Arc<StartedRun>> {
        self.feed.wait_for_start().await
    }

    /// The run with the end of its output so far.
    pub fn pending(&self) -> PendingRun {
        let pid = self.pid();
        let capture = self.control.capture();
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        let longest = capture.stdout.total().max(capture.stderr.total());
        PendingRun {
            id: self.id().into(),
            outcome: Outcome::Pending,
            pid,
            stdout: text(capture.stdout.last(MAX_PENDING_BYTES)),
            stderr: text(capture.stderr.last(MAX_PENDING_BYTES)),
            truncated: capture.truncated || longest > MAX_PENDING_BYTES,
            approval: None,
        }
    }
}
