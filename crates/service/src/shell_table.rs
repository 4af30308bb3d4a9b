//! The named shells of one sandbox. Each takes one run at a time.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use shutfast_api::{Code, Error, HumanDuration};
use shutfast_runtime::ShellStates;

use crate::turns::{Turn, TurnTimeout, Turns};

const MAX_SHELLS: usize = 1000;

#[derive(Default)]
pub(crate) struct ShellTable {
    shells: Mutex<HashMap<String, Arc<NamedShell>>>,
    pub states: Arc<ShellStates>,
}

#[derive(Default)]
pub(crate) struct NamedShell {
    turns: Turns,
}

impl ShellTable {
    pub fn get_or_add(&self, name: &str) -> Result<Arc<NamedShell>, Error> {
        let mut shells = self.shells.lock();
        if shells.len() >= MAX_SHELLS && !shells.contains_key(name) {
            return Err(Error::new(
                Code::Conflict,
                format!(
                    "nothing ran: the sandbox has {MAX_SHELLS} named shells, which is the most"
                ),
                "use one of their names, or a new sandbox",
            ));
        }
        Ok(shells.entry(name.into()).or_default().clone())
    }

    /// Forgets a shell and its state, once its runs have ended.
    pub fn remove(&self, name: &str, timeout: HumanDuration) -> Result<(), Error> {
        let Some(shell) = self.shells.lock().get(name).cloned() else {
            return Ok(());
        };
        let _turn = shell.turns.wait(timeout.into(), || false).map_err(|_| {
            Error::new(
                Code::Conflict,
                "the shell is busy",
                "wait for its run, or cancel that",
            )
        })?;
        self.states.remove(name);
        self.shells.lock().remove(name);
        Ok(())
    }
}

impl NamedShell {
    /// Returns when the runs that came earlier have ended.
    pub fn take_turn(
        &self,
        timeout: TurnTimeout,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Turn<'_>, Error> {
        self.turns.wait(timeout, &is_cancelled).map_err(|error| {
            if is_cancelled() {
                return error;
            }
            Error::new(
                Code::Conflict,
                format!(
                    "nothing ran: the shell was busy for all of this run's timeout of {}",
                    timeout.length
                ),
                "wait for the earlier run, cancel it, or name another shell",
            )
        })
    }
}
