//! What a tenant may do to a run in progress: write to it, resize its terminal and signal it.
//!
//! Each call first waits for a queued run to start. The futures hold no thread while they wait, but their other
//! work blocks, so they must be polled on a thread that may block.

use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_backends::{ProgramSource, capabilities_of};
use shutfast_runtime::RunControl;
use shutfast_store::Token;

use crate::handle::RunHandle;
use crate::run_launch::Terminal;
use crate::runs::Runs;
use crate::signals::RunSignal;

impl RunHandle {
    /// Waits while the program is not reading. Input for a run that has just ended is discarded.
    pub async fn write_input(&self, bytes: &[u8]) -> Result<(), Error> {
        let input = self.input().await?;
        if input.is_input_closed() && !bytes.is_empty() {
            return Err(Error::new(
                Code::Conflict,
                "this run's input has been closed",
                "start another run",
            ));
        }
        input.send_input(bytes).await;
        Ok(())
    }

    /// In a terminal this types Ctrl-D, and more input can follow.
    pub async fn close_input(&self) -> Result<(), Error> {
        let input = self.input().await?;
        match self.launch().terminal {
            Some(_) => input.type_end_of_input(),
            None => input.close_input(),
        }
        Ok(())
    }

    async fn input(&self) -> Result<&RunControl, Error> {
        self.started().await;
        if self.control.takes_input() {
            return Ok(&self.control);
        }
        Err(if self.is_approved() {
            Error::new(
                Code::Conflict,
                "this run's input is not open, because a person approved the run and would not see what is sent later",
                "give the input as `stdin`, or send each command as a run of its own",
            )
        } else {
            Error::new(
                Code::Conflict,
                "this run's input is not open",
                "start it with its input open: with `open_stdin`, or in Python with no `stdin`",
            )
        })
    }

    pub async fn resize(&self, terminal: Terminal) -> Result<(), Error> {
        let size = terminal.checked_size()?;
        self.started().await;
        if self.launch().terminal.is_none() {
            return Err(Error::new(
                Code::Conflict,
                "this run has no terminal",
                "start it with `terminal`",
            ));
        }
        self.control.resize(size);
        self.note_terminal(terminal);
        Ok(())
    }
}

impl Runs {
    /// Call this before steering a run. If the run is paused, this resumes its sandbox or fails, as any use does.
    pub fn wake(&self, who: &Token, run: &RunHandle) -> Result<(), Error> {
        match &run.summary.sandbox {
            Some(sandbox) if run.control.is_paused() => self.sandboxes.wake(who, sandbox),
            _ => Ok(()),
        }
    }

    /// Records a signal, and sends it to the run's program and all that descend from it.
    pub async fn signal(
        &self,
        who: &Token,
        run: &RunHandle,
        signal: RunSignal,
    ) -> Result<(), Error> {
        let Some(started) = run.started().await else {
            return Ok(());
        };
        self.wake(who, run)?;
        let backend = started.enforcement.backend;
        if capabilities_of(backend).programs == ProgramSource::Server {
            return Err(Error::invalid(
                format!("the `{backend}` back end cannot send signals"),
                "cancel the run instead",
            ));
        }
        let details = json!({
            "run": run.id(),
            "sandbox": run.summary.sandbox,
            "signal": signal.name(),
        });
        self.store.record("run_signaled", who.actor(), &details)?;
        run.control.signal(signal.number());
        Ok(())
    }
}
