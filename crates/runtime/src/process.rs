//! A process in an instance: its owner, a handle to steer it, and the subscriber to its output.
//!
//! A process has no thread on the host. The instance's monitor buffers its output and notes its end, and wakes
//! whatever awaits them. A caller that wants to block uses `pollster::block_on`.

use std::ffi::OsString;
use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::Signal;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_protocol::{
    CHUNK, FileOp, HostMessage, Lifetime, ProcessId, Start, Task, TerminalSize, WINDOW,
};

use crate::clock::ProcessClock;
use crate::exit::{ProcessExit, StopReason};
use crate::gauge::DemandGauge;
use crate::instance::Instance;
use crate::link::{GuestLink, ProcessEntry, ProcessEvents};
use crate::output::OutputChunk;

/// Owns a process, and kills it if it is dropped before the process ends.
pub struct Process {
    control: ProcessControl,
    /// Present until what the process did to the granted folders has been checked.
    pending_check: Option<GrantCheck>,
    instance: Arc<Instance>,
}

/// Steers a process from any thread. Once the process has ended, this has no effect.
#[derive(Clone)]
pub struct ProcessControl {
    id: ProcessId,
    pub(crate) link: Arc<GuestLink>,
    events: Arc<Mutex<ProcessEvents>>,
}

/// Reads a process's output, and misses none. The process is held up while its subscriber is
/// a whole window behind, so one that will not read must be dropped.
pub struct Subscriber {
    process: ProcessControl,
}

/// How the granted folders are checked when a process ends.
#[derive(PartialEq)]
enum GrantCheck {
    /// The instance ends with the process, so it is closed first.
    CloseInstance,
    AfterProgram,
    /// The operation fails if a change to one of these host paths is undone.
    AfterFileOp(Vec<PathBuf>),
}

impl Process {
    /// Starts a process that is killed after `timeout`, and returns it with a subscriber to all of its output.
    /// `id` comes from [`Instance::next_process_id`], and `start.streams` says whether it gets a terminal.
    pub fn start(
        instance: Arc<Instance>,
        id: ProcessId,
        start: Start,
        timeout: Duration,
    ) -> Result<(Self, Subscriber), Error> {
        let mut pending_check = None;
        if let Some(check) = GrantCheck::of(&start)
            && let Some(mut guard) = instance.guard()
        {
            guard.begin_run()?;
            pending_check = Some(check);
        }
        let file_op = match &start.task {
            Task::FileOp { call, .. } => Some(call),
            _ => None,
        };
        let control = ProcessControl {
            id,
            link: instance.link.clone(),
            events: Arc::default(),
        };
        let clock = ProcessClock::start(timeout, matches!(start.task, Task::Cell { .. }));
        let entry = ProcessEntry {
            events: control.events.clone(),
            deadline: clock.deadline(),
            clock,
            kill_ordered: false,
            stop: None,
            lifetime: if start.is_one_shot {
                Lifetime::OneShot
            } else {
                Lifetime::Persistent
            },
            is_file_op: file_op.is_some(),
            may_fill_disk: file_op.is_none_or(FileOp::stores_content),
            unacknowledged_input: 0,
        };
        let subscriber = Subscriber {
            process: control.clone(),
        };
        let process = Self {
            control,
            pending_check,
            instance,
        };
        let link = &process.control.link;
        if !link.add_process(id, entry) {
            let error = Error::unavailable("the sandbox ended before the work began", "try again");
            // Dropping the process waits for its end.
            ProcessEvents::publish_end(&process.control.events, Err(error.clone()));
            return Err(error);
        }
        link.send(id, &HostMessage::Start(Box::new(start)));
        link.wake_monitor();
        Ok((process, subscriber))
    }

    pub fn control(&self) -> &ProcessControl {
        &self.control
    }

    /// Waits for the end, and then checks the granted folders. That check blocks the thread that polls.
    pub async fn wait(&mut self) -> Result<ProcessExit, Error> {
        let end = poll_fn(|context| self.control.poll_end(context)).await;
        self.check_grants()?;
        end
    }

    /// Undoes what the process left in the granted folders that would run on the host.
    fn check_grants(&mut self) -> Result<(), Error> {
        let Some(check) = self.pending_check.take() else {
            return Ok(());
        };
        // An instance that was lost may still have processes that are being killed.
        if check == GrantCheck::CloseInstance || !self.instance.is_alive() {
            return self.instance.close_and_undo();
        }
        let Some(mut guard) = self.instance.guard() else {
            return Ok(());
        };
        let undone = guard.end_run()?;
        let GrantCheck::AfterFileOp(named) = check else {
            return Ok(());
        };
        let was_named = |undone: &Path| {
            named
                .iter()
                .any(|path| path.starts_with(undone) || undone.starts_with(path))
        };
        match undone.iter().find(|each| was_named(each.path.as_ref())) {
            None => Ok(()),
            Some(first) => Err(Error::new(
                Code::Denied,
                format!(
                    "{} could run on the host unasked, so the change to it was undone",
                    quoted(&first.path)
                ),
                "the operator can allow it by naming that path in a writable grant",
            )),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.control.kill();
        if self.pending_check.is_none() {
            return;
        }
        // No one is left to hear how the process ended, but the check must come after that.
        let _end = pollster::block_on(poll_fn(|context| self.control.poll_end(context)));
        if let Err(error) = self.check_grants() {
            tracing::warn!("{error}");
        }
    }
}

impl GrantCheck {
    /// `None` for an operation that changes no file.
    fn of(start: &Start) -> Option<Self> {
        let Task::FileOp { call, folder } = &start.task else {
            return Some(if start.is_one_shot {
                Self::CloseInstance
            } else {
                Self::AfterProgram
            });
        };
        let named = match call {
            FileOp::Read(_)
            | FileOp::Stat(_)
            | FileOp::List(_)
            | FileOp::Walk { .. }
            | FileOp::Pack(_)
            | FileOp::PackWorkspace
            | FileOp::Processes => return None,
            FileOp::Kill { .. } | FileOp::EndInterpreter(_) => Vec::new(),
            FileOp::Move { from, to } => vec![from, to],
            FileOp::MakeFolder(path)
            | FileOp::Unpack(path)
            | FileOp::SetAttributes { path, .. }
            | FileOp::Write { path, .. }
            | FileOp::Delete { path, .. } => vec![path],
        };
        let on_host = |path: &OsString| {
            let path = Path::new(path);
            Path::new(folder).join(path.strip_prefix("/workspace").unwrap_or(path))
        };
        Some(Self::AfterFileOp(named.into_iter().map(on_host).collect()))
    }
}

impl ProcessControl {
    pub(crate) fn gauge(&self) -> DemandGauge {
        DemandGauge::new(&self.link)
    }

    /// The process's number in its instance. It is not a pid.
    pub fn id(&self) -> ProcessId {
        self.id
    }

    /// The process's id inside a persistent instance, once the guest has named it. It is only a label.
    pub fn pid(&self) -> Option<u32> {
        self.events.lock().pid
    }

    /// Waits until the guest of a persistent instance has named the process's id, or the process has ended.
    pub(crate) async fn wait_for_pid(&self) {
        poll_fn(|context| {
            let mut events = self.events.lock();
            if events.pid.is_some() || events.end.is_some() {
                return Poll::Ready(());
            }
            events.wake_at_next_event(context.waker());
            Poll::Pending
        })
        .await
    }

    /// Blocks while the program is not reading. Returns false once the process has ended.
    pub fn write_input(&self, bytes: &[u8]) -> bool {
        pollster::block_on(self.send_input(bytes))
    }

    /// As [`Self::write_input`], but holds no thread while the program is not reading.
    pub async fn send_input(&self, bytes: &[u8]) -> bool {
        for chunk in bytes.chunks(CHUNK) {
            let is_running = poll_fn(|context| self.poll_input_room(context, chunk.len())).await;
            if !is_running {
                return false;
            }
            self.send(&HostMessage::Input(chunk.to_vec()));
        }
        true
    }

    /// Takes room in the input window. Gives false once the process has ended.
    fn poll_input_room(&self, context: &Context, bytes: usize) -> Poll<bool> {
        // The events stay locked until the waker is in place, so that no wake is missed.
        let mut events = self.events.lock();
        let reserved = self.link.with_process(self.id, |entry| {
            let has_room = entry.unacknowledged_input < WINDOW;
            if has_room {
                entry.unacknowledged_input += bytes;
            }
            has_room
        });
        if reserved == Some(false) {
            events.wake_at_next_event(context.waker());
            return Poll::Pending;
        }
        Poll::Ready(reserved.is_some())
    }

    pub fn close_input(&self) {
        self.send(&HostMessage::CloseInput);
    }

    /// Changes the size of the process's terminal, if it has one.
    pub fn resize(&self, size: TerminalSize) {
        self.send(&HostMessage::Resize(size));
    }

    /// Reports that Ctrl-C was typed. The process is soon cancelled, unless it manages its terminal itself.
    pub fn interrupt(&self) {
        self.send(&HostMessage::Interrupt);
    }

    /// Sends a signal to the program and its descendants, which may handle it. The guest ignores a number that
    /// names no signal.
    pub fn signal(&self, signal: i32) {
        self.send(&HostMessage::Signal(signal));
    }

    pub fn kill(&self) {
        self.cancel(Signal::KILL.as_raw());
    }

    /// Kills the program and its descendants, and reports that as a cancellation by `signal`.
    pub fn cancel(&self, signal: i32) {
        let stop = |entry: &mut ProcessEntry| {
            entry.stop(StopReason::Cancelled { signal }, Instant::now());
        };
        if self.link.with_process(self.id, stop).is_some() {
            self.link.wake_monitor();
        }
    }

    fn send(&self, message: &HostMessage) {
        let is_running = self.link.with_process(self.id, |_| ()).is_some();
        if is_running {
            self.link.send(self.id, message);
        }
    }

    fn poll_end(&self, context: &Context) -> Poll<Result<ProcessExit, Error>> {
        let mut events = self.events.lock();
        if let Some(end) = &events.end {
            return Poll::Ready(end.clone());
        }
        events.wake_at_next_event(context.waker());
        Poll::Pending
    }
}

impl Subscriber {
    /// Waits for more output. `None` once the process has ended and all of its output has been read.
    pub async fn read(&mut self) -> Option<OutputChunk> {
        let chunk = poll_fn(|context| self.poll_read(context)).await?;
        self.acknowledge();
        Some(chunk)
    }

    fn poll_read(&self, context: &Context) -> Poll<Option<OutputChunk>> {
        let mut events = self.process.events.lock();
        let chunk = events.output.read();
        if chunk.is_none() && events.end.is_none() {
            events.wake_at_next_event(context.waker());
            return Poll::Pending;
        }
        Poll::Ready(chunk)
    }

    /// Sending may block, so the buffer is unlocked first.
    fn acknowledge(&self) {
        let due = self.process.events.lock().output.take_acknowledgement();
        if let Some(bytes) = due {
            self.process.send(&HostMessage::Ack(bytes));
        }
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.process.events.lock().output.abandon();
        self.acknowledge();
    }
}
