//! Instances, their processes, and the one path of a run.
//!
//! A [`WorkRequest`] is [`Judged`] by the gate and, once [`Admitted`], becomes a [`RunPlan`]. [`run()`] carries
//! out that plan in an [`Instance`], as one [`Process`] after another.

mod admission;
mod both_ends;
pub mod call;
mod capture;
mod clock;
pub mod command_forms;
pub mod config;
mod control;
mod cookie_screen;
mod demand;
mod denials;
mod early_interpreter;
mod exit;
mod forking;
mod forward;
mod gauge;
mod grant_notes;
mod instance;
mod limit_notes;
mod line_ends;
mod link;
mod local;
mod monitor;
mod named_shell;
mod opening;
mod outbox;
mod outcome;
mod output;
pub mod packages;
mod pause;
mod pause_state;
mod plan;
mod pool;
mod port_orders;
mod port_tunnels;
mod ports;
mod prepare;
mod process;
mod progress;
mod protection;
mod publish;
mod python_support;
mod request;
mod review;
mod run;
mod tools;
mod tunnels;
mod usage_gauge;
mod usage_probe;
mod watch;
mod watch_table;

pub use admission::{Admitted, Judged};
pub use capture::{Capture, parse_result};
pub use config::load_config;
pub use control::RunControl;
pub use cookie_screen::CONSOLE_COOKIE;
pub use demand::Demand;
pub use denials::{CalledPaths, explain_file_error, paths_of};
pub use early_interpreter::start_interpreter;
pub use exit::{InstanceLoss, InstanceLossCause, ProcessExit, StopReason, lost};
pub use forking::{files_suit_a_fork, start_template, wants_template};
pub use gauge::DemandGauge;
pub use instance::{Instance, SealedReport};
pub use line_ends::with_line_feeds;
pub use local::LocalRunner;
pub use named_shell::run::ShellRun;
pub use named_shell::state::ShellStates;
pub use output::OutputChunk;
pub use plan::RunPlan;
pub use pool::{InstancePool, PoolKey, PooledUse};
pub use ports::{PortConnector, ResetOnDrop, check_port, port_unreachable};
pub use process::{Process, ProcessControl, Subscriber};
pub use publish::HostListeners;
pub use request::{
    CellOptions, DEFAULT_INTERPRETER, ExecMode, ProcessOptions, RunData, RunStep, Submission, Work,
    WorkRequest,
};
pub use run::{Observer, OutputPause, run};
pub use shutfast_protect::{WATCHDOG, check_links, run_watchdog};
pub use shutfast_protocol::{
    FileAttribute, FileDetails, FileKind, FileOp, FileStatus, Lifetime, ListedProcess,
    MAX_SCRIPT_BYTES, Stream, Streams, TerminalSize, WatchTarget, WatchedChange, WatchedChangeKind,
};
pub use shutfast_toolchain::HostEnvironment;
pub use tools::Tools;
pub use usage_probe::{UsageProbe, live_usage};
pub use watch::{Watch, WatchReport};
