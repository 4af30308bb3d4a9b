//! The caller's terminal. The workload gets one of its own, and keys and text are relayed.

use std::io::{self, IsTerminal};

use rustix::process::Signal;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, QueueSelector, Termios};
use shutfast_runtime::{RunControl, Streams, TerminalSize};

const CTRL_C: u8 = 0x03;
const CTRL_BRACKET: u8 = 0x1D;

/// Gives the workload a terminal or pipes, to match the caller's own streams.
pub fn choose_streams(no_keyboard: bool) -> Streams {
    let identity = |stream| rustix::fs::fstat(stream).map(|stat| (stat.st_dev, stat.st_ino));
    let is_same_file = identity(stdout()).is_ok_and(|file| identity(stderr()) == Ok(file));
    match size() {
        Ok(size) if !no_keyboard && stdin().is_terminal() && !in_background() => {
            Streams::Terminal {
                size,
                with_errors: is_same_file,
            }
        }
        _ if is_same_file => Streams::Merged,
        _ => Streams::Separate,
    }
}

/// The variables that describe the terminal, if the workload gets one.
pub fn environment(streams: Streams) -> Vec<(String, String)> {
    let mut env = Vec::new();
    if let Streams::Terminal { .. } = streams {
        for name in ["TERM", "COLORTERM"] {
            // A variable that is unset, or is not text, is not passed on.
            if let Ok(value) = std::env::var(name) {
                env.push((name.to_owned(), value));
            }
        }
    }
    env
}

pub fn size() -> io::Result<TerminalSize> {
    let size = rustix::termios::tcgetwinsize(stdout())?;
    Ok(TerminalSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

pub fn in_background() -> bool {
    rustix::termios::tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

/// Keeps the caller's terminal raw, so that every key reaches the workload's.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let usual = rustix::termios::tcgetattr(stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        rustix::termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(usual))
    }

    fn restore(&self) -> io::Result<()> {
        rustix::termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0)?;
        // Answers to the workload's queries must not reach the caller's shell.
        rustix::termios::tcflush(stdin(), QueueSelector::IFlush)?;
        Ok(())
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only once the terminal has gone, when there is nothing to restore and no one to tell.
        let _ = self.restore();
    }
}

/// Watches typed keys for the ones that end a run.
#[derive(Default)]
pub struct Keys {
    /// Someone is talking to the workload, so Ctrl-C is for it to handle, as in a shell or a REPL.
    conversing: bool,
    brackets: u8,
}

impl Keys {
    pub fn watch(&mut self, typed: &[u8], control: &RunControl) {
        for key in typed {
            self.brackets = if *key == CTRL_BRACKET {
                self.brackets.saturating_add(1)
            } else {
                0
            };
            match *key {
                b'\r' | b'\n' => self.conversing = true,
                CTRL_C if !self.conversing => control.interrupt(),
                CTRL_BRACKET if self.brackets == 3 => control.cancel(Signal::INT.as_raw()),
                _ => {}
            }
        }
    }
}
