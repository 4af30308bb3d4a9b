//! Lists, adds and ends the interpreters of a tenant's sandbox.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde_json::json;
use shutfast_api::{Code, Error, HumanDuration, Language};
use shutfast_protocol::FileOp;
use shutfast_runtime::call::Source;
use shutfast_store::Token;

use crate::interpreter_table::{
    InterpreterInfo, InterpreterStart, InterpreterTable, NamedInterpreter, check_interpreter_name,
};
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;

/// How long the run that an interpreter was busy with may take to end.
const END_TIMEOUT: Duration = Duration::from_secs(10);
const KILL_INTERVAL: HumanDuration = HumanDuration(Duration::from_millis(200));

impl Sandboxes {
    /// The oldest is first. This is quick enough for any thread.
    pub fn interpreters(&self, who: &Token, id: &str) -> Result<Vec<InterpreterInfo>, Error> {
        Ok(self.find(who, id)?.interpreters.list())
    }

    /// The languages that the sandbox's runs may name. An image may lack some of them. This is as quick.
    pub fn languages(&self, who: &Token, id: &str) -> Result<Vec<Language>, Error> {
        let (profile, policy) = self.find(who, id)?.policy(&self.settings.get())?;
        Ok(profile.tools_for(&policy).languages())
    }

    /// Takes a name for an interpreter, which its first run starts.
    pub fn add_interpreter(
        &self,
        who: &Token,
        id: &str,
        name: &str,
        start: InterpreterStart,
    ) -> Result<(), Error> {
        check_interpreter_name(name)?;
        self.find(who, id)?
            .interpreters
            .get_or_add(name, Some(start))?;
        Ok(())
    }

    /// Ends the interpreter and the run that it is busy with, and frees its name. There need be none.
    pub fn remove_interpreter(&self, who: &Token, id: &str, name: &str) -> Result<(), Error> {
        self.end_interpreter(who, id, name, InterpreterTable::remove)
    }

    /// The same, but it keeps its place in the list.
    pub fn restart_interpreter(&self, who: &Token, id: &str, name: &str) -> Result<(), Error> {
        self.end_interpreter(who, id, name, InterpreterTable::renew)
    }

    fn end_interpreter(
        &self,
        who: &Token,
        id: &str,
        name: &str,
        update: fn(&InterpreterTable, &Arc<NamedInterpreter>),
    ) -> Result<(), Error> {
        let sandbox = self.find(who, id)?;
        check_interpreter_name(name)?;
        let Some(interpreter) = sandbox.interpreters.get(name) else {
            return Ok(());
        };
        let details = json!({ "sandbox": id, "interpreter": name });
        self.store
            .record("interpreter_ended", who.actor(), &details)?;
        if interpreter.is_ending.swap(true, Ordering::SeqCst) {
            let message = "the interpreter is being ended by another request";
            return Err(Error::new(Code::Conflict, message, "wait for that one"));
        }
        let killed = match interpreter.is_shell() {
            true => sandbox.shells.remove(name, HumanDuration(END_TIMEOUT)),
            false => self.kill_until_idle(who, &sandbox, name, &interpreter),
        };
        match killed {
            Ok(()) => update(&sandbox.interpreters, &interpreter),
            Err(_) => interpreter.is_ending.store(false, Ordering::SeqCst),
        }
        killed
    }

    /// A run that already has its turn may start the interpreter again, so the last kill comes after its end.
    fn kill_until_idle(
        &self,
        who: &Token,
        sandbox: &Sandbox,
        name: &str,
        interpreter: &NamedInterpreter,
    ) -> Result<(), Error> {
        let started = Instant::now();
        loop {
            let turn = interpreter.turns.wait(KILL_INTERVAL.into(), || false);
            if sandbox.state.instance().is_some() {
                let kill = FileOp::EndInterpreter(name.into());
                self.call_admitted(who, sandbox, kill, Source::Nothing, &mut |_| Ok(()))?;
            }
            if turn.is_ok() {
                return Ok(());
            }
            if started.elapsed() >= END_TIMEOUT {
                let message = "the interpreter was killed, but its run has not ended";
                let remedy = "read that run's output or cancel it, and try again";
                return Err(Error::new(Code::Conflict, message, remedy));
            }
        }
    }
}
