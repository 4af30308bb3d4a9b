//! Carries input, output and signals between the caller and a run. The workload is never handed
//! the caller's own descriptors: through one it could reopen, rewind or type into what is behind it.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{FileType, Stat, makedev};
use rustix::io::Errno;
use rustix::process::Signal;
use shutfast_api::{Code, Error};
use shutfast_runtime::{Control, Run, Stream, Streams};
use shutfast_sys::signals;
use shutfast_sys::signals::Signals;

use super::escapes::Filter;
use super::terminal::{self, Keys, RawMode};
use crate::output::{Descriptor, cannot_write};

const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// Caught so that they do not stop this process, which would stop it keeping the limits.
const STOPPING: [Signal; 3] = [Signal::TSTP, Signal::TTIN, Signal::TTOU];
/// The sandbox is gone well before this. What is left is a reader that does not read.
const EXIT_TIMEOUT: Duration = Duration::from_secs(4);
const SMALL_STACK: usize = 128 << 10;

fn cannot_relay(error: io::Error) -> Error {
    let remedy = "check ulimit -u and ulimit -n; the code may have run in part";
    Error::new(
        Code::SandboxLost,
        format!("could not connect the run to its caller: {error}"),
        remedy,
    )
}

pub fn catch_signals() -> Result<Signals, Error> {
    let ending = ENDING
        .into_iter()
        .filter(|signal| *signal != Signal::HUP || !signals::is_ignored(*signal));
    Signals::catch(
        &ending
            .chain(STOPPING)
            .chain([Signal::WINCH])
            .collect::<Vec<_>>(),
    )
    .map_err(cannot_relay)
}

/// Starts to pass on signals and input. A terminal stays raw until the returned guard is dropped.
pub fn start(
    run: &Run,
    signals: Signals,
    streams: Streams,
    input_is_spent: bool,
) -> Result<Option<RawMode>, Error> {
    let is_terminal = matches!(streams, Streams::Terminal { .. });
    let raw_mode = is_terminal
        .then(RawMode::enter)
        .transpose()
        .map_err(cannot_relay)?;
    let spawn = |work: Box<dyn FnOnce() + Send>| {
        std::thread::Builder::new()
            .stack_size(SMALL_STACK)
            .spawn(work)
            .map(drop)
            .map_err(cannot_relay)
    };
    let control = run.control();
    let is_null = |stat: Stat| {
        FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == makedev(1, 3)
    };
    if input_is_spent || rustix::fs::fstat(rustix::stdio::stdin()).is_ok_and(is_null) {
        control.close_input();
    } else {
        spawn(Box::new(move || {
            pass_input(&control, is_terminal.then(Keys::default))
        }))?;
    }
    let control = run.control();
    spawn(Box::new(move || pass_signals(&control, &signals)))?;
    Ok(raw_mode)
}

fn pass_signals(control: &Control, signals: &Signals) {
    while let Ok(signal) = signals.wait() {
        if signal == Signal::WINCH.as_raw() {
            terminal::size()
                .into_iter()
                .for_each(|size| control.resize(size));
        } else if ENDING.iter().any(|ending| ending.as_raw() == signal) {
            control.cancel(signal);
            std::thread::sleep(EXIT_TIMEOUT);
            std::process::exit(128 + signal);
        }
    }
}

fn pass_input(control: &Control, mut keys: Option<Keys>) {
    let stdin = rustix::stdio::stdin();
    let mut bytes = Vec::with_capacity(64 << 10);
    loop {
        bytes.clear();
        match rustix::io::read(stdin, rustix::buffer::spare_capacity(&mut bytes)) {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN)
                if shutfast_sys::is_ready(stdin, PollFlags::IN, Duration::MAX).is_ok() => {}
            // A job in the background may not read the terminal, until it is brought back.
            Err(Errno::IO) if terminal::in_background() => {
                std::thread::sleep(Duration::from_millis(200))
            }
            Ok(0) | Err(_) => return control.close_input(),
            Ok(_) => {
                keys.iter_mut().for_each(|keys| keys.watch(&bytes, control));
                if !control.write_input(&bytes) {
                    return;
                }
            }
        }
    }
}

/// Copies the run's output as it comes, until the run ends.
pub fn pass_output(run: &mut Run, interactive: bool) -> Result<(), Error> {
    let mut outlets = [rustix::stdio::stdout(), rustix::stdio::stderr()].map(|to| {
        Some((
            Descriptor(to),
            to.is_terminal().then(|| Filter::new(interactive)),
        ))
    });
    let mut failure = Ok(());
    while let Some((stream, bytes)) = run.next_output() {
        let outlet = &mut outlets[usize::from(stream == Stream::Stderr)];
        let Some((to, filter)) = outlet else { continue };
        let shown = filter
            .as_mut()
            .map_or(&*bytes, |filter| filter.apply(&bytes));
        if let Err(error) = to.write_all(shown) {
            // As a program in a pipeline dies when its reader has gone.
            run.control().cancel(Signal::PIPE.as_raw());
            *outlet = None;
            if error.kind() != io::ErrorKind::BrokenPipe {
                failure = Err(cannot_write(error));
            }
        }
    }
    for (to, filter) in outlets.iter_mut().flatten() {
        if let Some(filter) = filter {
            std::thread::sleep(filter.answers_due_within());
            failure = failure.and(to.write_all(&filter.undo()).map_err(cannot_write));
        }
    }
    failure
}
