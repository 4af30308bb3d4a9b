//! Carries input, output and signals between the caller and a run. The workload is never handed
//! the caller's own descriptors: through one it could reopen, rewind or type into what is behind it.

use std::io::{self, IsTerminal, Write};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{FileType, Stat, makedev};
use rustix::io::Errno;
use rustix::process::Signal;
use shutfast_api::{Code, Enforcement, Error};
use shutfast_runtime::{Observer, RunControl, Stream, Streams};
use shutfast_sys::signals;
use shutfast_sys::signals::Signals;

use super::escapes::EscapeFilter;
use super::terminal::{self, Keys, RawMode};
use crate::output::{BlockingWriter, cannot_write};

const ENDING_SIGNALS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// These are caught so that they do not stop this process, which must go on keeping the limits.
const STOPPING_SIGNALS: [Signal; 3] = [Signal::TSTP, Signal::TTIN, Signal::TTOU];
/// How long after an ending signal this process exits anyway. The instance is gone well before that, so only a
/// reader that does not read can be holding things up.
const EXIT_TIMEOUT: Duration = Duration::from_secs(4);
const THREAD_STACK_BYTES: usize = 128 << 10;

/// The relay's threads outlive the run, and a question may follow it.
static RUN_IS_OVER: AtomicBool = AtomicBool::new(false);
static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);

fn cannot_relay(error: io::Error) -> Error {
    let remedy = "check ulimit -u and ulimit -n; the code may have run in part";
    Error::new(
        Code::SandboxLost,
        format!("could not connect the run to its caller: {error}"),
        remedy,
    )
}

/// Observes a run for the command line. It begins to pass on input and signals once the run has started.
pub struct Relay {
    control: RunControl,
    /// The caught signals, until their thread takes them.
    signals: Option<Signals>,
    has_terminal: bool,
    stdin_is_used_up: bool,
    /// What is typed after the run is left unread, for the question that follows.
    pub leaves_input_after_run: bool,
    /// False if the output is to go into the result instead.
    passes_output: bool,
    /// Each is `None` once a write to it has failed.
    stdout: Option<Outlet>,
    stderr: Option<Outlet>,
    raw_mode: Option<RawMode>,
    failure: Option<Error>,
}

/// One of the caller's output streams.
struct Outlet {
    descriptor: BlockingWriter,
    /// Present if the stream is a terminal.
    filter: Option<EscapeFilter>,
}

impl Relay {
    /// Catches signals from now on. It starts no thread yet, because the first instance is forked.
    pub fn new(
        control: &RunControl,
        streams: Streams,
        stdin_is_used_up: bool,
        passes_output: bool,
    ) -> Result<Self, Error> {
        let has_terminal = matches!(streams, Streams::Terminal { .. });
        Ok(Self {
            control: control.clone(),
            signals: Some(catch_signals().map_err(cannot_relay)?),
            has_terminal,
            stdin_is_used_up,
            leaves_input_after_run: false,
            passes_output,
            stdout: Some(Outlet::new(rustix::stdio::stdout(), has_terminal)),
            stderr: Some(Outlet::new(rustix::stdio::stderr(), has_terminal)),
            raw_mode: None,
            failure: None,
        })
    }

    fn connect(&mut self) -> io::Result<()> {
        if self.has_terminal {
            self.raw_mode = Some(RawMode::enter()?);
        }
        if self.stdin_is_used_up || stdin_is_null() {
            self.control.close_input();
        } else {
            let control = self.control.clone();
            let keys = self.has_terminal.then(Keys::default);
            let waits_first = self.leaves_input_after_run;
            spawn(move || pass_input(&control, keys, waits_first))?;
        }
        if let Some(signals) = self.signals.take() {
            let control = self.control.clone();
            spawn(move || pass_signals(&control, &signals))?;
        }
        Ok(())
    }

    /// Puts the terminal back as it was, and reports any failure to relay. Returns whether a signal has told
    /// this process to end.
    pub fn finish(mut self) -> Result<bool, Error> {
        for outlet in [&mut self.stdout, &mut self.stderr] {
            if let Some(outlet) = outlet
                && let Err(error) = outlet.reset_terminal()
            {
                self.failure.get_or_insert(cannot_write(error));
            }
        }
        RUN_IS_OVER.store(self.leaves_input_after_run, Ordering::SeqCst);
        drop(self.raw_mode);
        let was_signalled = WAS_SIGNALLED.load(Ordering::SeqCst);
        self.failure.map_or(Ok(was_signalled), Err)
    }
}

impl Observer for Relay {
    fn started(&mut self, _: &Enforcement) {
        if let Err(error) = self.connect() {
            self.failure = Some(cannot_relay(error));
            self.control.kill();
        }
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        if !self.passes_output {
            return;
        }
        let slot = match stream {
            Stream::Stderr => &mut self.stderr,
            Stream::Stdout | Stream::Results => &mut self.stdout,
        };
        let Some(outlet) = slot else { return };
        if let Err(error) = outlet.write(bytes) {
            // The run ends as a program in a pipeline does when its reader has gone.
            self.control.cancel(Signal::PIPE.as_raw());
            *slot = None;
            if error.kind() != io::ErrorKind::BrokenPipe {
                self.failure = Some(cannot_write(error));
            }
        }
    }

    fn wants_output_in_result(&self) -> bool {
        !self.passes_output
    }
}

impl Outlet {
    fn new(descriptor: BorrowedFd<'static>, interactive: bool) -> Self {
        let is_terminal = descriptor.is_terminal();
        Self {
            descriptor: BlockingWriter(descriptor),
            filter: is_terminal.then(|| EscapeFilter::new(interactive)),
        }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match &mut self.filter {
            Some(filter) => self.descriptor.write_all(filter.apply(bytes)),
            None => self.descriptor.write_all(bytes),
        }
    }

    /// Waits for the terminal's answers to the workload's queries, and undoes the modes that the workload set.
    fn reset_terminal(&mut self) -> io::Result<()> {
        let Some(filter) = &self.filter else {
            return Ok(());
        };
        std::thread::sleep(filter.answers_due_within());
        self.descriptor.write_all(&filter.undo())
    }
}

fn catch_signals() -> io::Result<Signals> {
    let mut caught = Vec::from(ENDING_SIGNALS);
    // Under `nohup`, a hang-up stays ignored.
    if signals::is_ignored(Signal::HUP) {
        caught.retain(|signal| *signal != Signal::HUP);
    }
    caught.extend(STOPPING_SIGNALS);
    caught.push(Signal::WINCH);
    Signals::catch(&caught)
}

fn stdin_is_null() -> bool {
    let is_null = |stat: Stat| {
        FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == makedev(1, 3)
    };
    rustix::fs::fstat(rustix::stdio::stdin()).is_ok_and(is_null)
}

/// The thread is never joined: it ends with this process.
fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let builder = std::thread::Builder::new().stack_size(THREAD_STACK_BYTES);
    builder.spawn(work)?;
    Ok(())
}

fn pass_signals(control: &RunControl, signals: &Signals) {
    while let Ok(signal) = signals.wait() {
        if signal == Signal::WINCH.as_raw() {
            // With no terminal there is no size to pass on.
            if let Ok(size) = terminal::size() {
                control.resize(size);
            }
        } else if ENDING_SIGNALS
            .iter()
            .any(|ending| ending.as_raw() == signal)
        {
            WAS_SIGNALLED.store(true, Ordering::SeqCst);
            control.cancel(signal);
            if !RUN_IS_OVER.load(Ordering::SeqCst) {
                std::thread::sleep(EXIT_TIMEOUT);
            }
            std::process::exit(128 + signal);
        }
    }
}

fn pass_input(control: &RunControl, mut keys: Option<Keys>, waits_first: bool) {
    let stdin = rustix::stdio::stdin();
    let mut bytes = Vec::with_capacity(64 << 10);
    loop {
        bytes.clear();
        // A read that was already waiting would take the answer. If the wait fails, so does the read.
        if waits_first {
            drop(shutfast_sys::is_ready(stdin, PollFlags::IN, Duration::MAX));
        }
        if RUN_IS_OVER.load(Ordering::SeqCst) {
            return;
        }
        match rustix::io::read(stdin, rustix::buffer::spare_capacity(&mut bytes)) {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN)
                if shutfast_sys::is_ready(stdin, PollFlags::IN, Duration::MAX).is_ok() => {}
            // A job in the background may not read the terminal, until it is brought back.
            Err(Errno::IO) if terminal::in_background() => {
                std::thread::sleep(Duration::from_millis(200))
            }
            // Input that cannot be read has ended, as far as the workload can tell.
            Ok(0) | Err(_) => return control.close_input(),
            Ok(_) => {
                if let Some(keys) = &mut keys {
                    keys.watch(&bytes, control);
                }
                if !control.write_input(&bytes) {
                    return;
                }
            }
        }
    }
}
