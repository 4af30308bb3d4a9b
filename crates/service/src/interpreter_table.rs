//! The interpreters of one sandbox, by name. Each keeps its own state, and takes one run at a time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::Serialize;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Language};
use shutfast_runtime::{DEFAULT_INTERPRETER, Instance};
use utoipa::ToSchema;

use crate::turns::{Turn, TurnTimeout, Turns};

/// Apart from the default one.
const MAX_INTERPRETERS: usize = 32;
const MAX_NAME_BYTES: usize = 64;

/// The oldest is first.
#[derive(Default)]
pub(crate) struct InterpreterTable(Mutex<Vec<Arc<NamedInterpreter>>>);

/// What an interpreter is to be started with, for a caller that names it before its first run.
#[derive(Clone)]
pub struct InterpreterStart {
    pub language: Language,
    pub cwd: String,
}

#[derive(Serialize, ToSchema)]
pub struct InterpreterInfo {
    pub name: String,
    /// How many runs it has been given.
    pub runs: u64,
    #[serde(skip)]
    pub start: Option<InterpreterStart>,
}

pub(crate) struct NamedInterpreter {
    name: String,
    start: Option<InterpreterStart>,
    pub turns: Turns,
    runs: AtomicU64,
    /// Set when it is being ended, which turns away the runs that wait for it.
    pub is_ending: AtomicBool,
    /// Where its last run was.
    instance: Mutex<Option<Weak<Instance>>>,
}

impl InterpreterTable {
    pub fn get(&self, name: &str) -> Option<Arc<NamedInterpreter>> {
        self.0.lock().iter().find(|each| each.name == name).cloned()
    }

    /// `start` is ignored if there is one of this name already.
    pub fn get_or_add(
        &self,
        name: &str,
        start: Option<InterpreterStart>,
    ) -> Result<Arc<NamedInterpreter>, Error> {
        let mut all = self.0.lock();
        if let Some(found) = all.iter().find(|each| each.name == name) {
            return Ok(found.clone());
        }
        let named = all.iter().filter(|each| each.name != DEFAULT_INTERPRETER);
        if name != DEFAULT_INTERPRETER && named.count() >= MAX_INTERPRETERS {
            return Err(Error::new(
                Code::Conflict,
                format!(
                    "nothing ran: the sandbox has {MAX_INTERPRETERS} named interpreters, which is the most"
                ),
                "remove one that you no longer need",
            ));
        }
        let added = NamedInterpreter::new(name, start);
        all.push(added.clone());
        Ok(added)
    }

    /// Puts an interpreter that has had no run in the place of `old`.
    pub fn renew(&self, old: &Arc<NamedInterpreter>) {
        if let Some(place) = self.0.lock().iter_mut().find(|each| Arc::ptr_eq(each, old)) {
            *place = NamedInterpreter::new(&old.name, old.start.clone());
        }
    }

    pub fn remove(&self, old: &Arc<NamedInterpreter>) {
        self.0.lock().retain(|each| !Arc::ptr_eq(each, old));
    }

    pub fn list(&self) -> Vec<InterpreterInfo> {
        let describe = |each: &Arc<NamedInterpreter>| InterpreterInfo {
            name: each.name.clone(),
            runs: each.runs.load(Ordering::SeqCst),
            start: each.start.clone(),
        };
        self.0.lock().iter().map(describe).collect()
    }
}

impl NamedInterpreter {
    fn new(name: &str, start: Option<InterpreterStart>) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            start,
            turns: Turns::default(),
            runs: AtomicU64::new(0),
            is_ending: AtomicBool::new(false),
            instance: Mutex::default(),
        })
    }

    /// Returns when the runs that came earlier have ended.
    pub fn take_turn(
        &self,
        timeout: TurnTimeout,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Turn<'_>, Error> {
        let is_ending = || self.is_ending.load(Ordering::SeqCst);
        let turn = self.turns.wait(timeout, || is_cancelled() || is_ending());
        if is_ending() {
            let message = "nothing ran: the interpreter was ended while this run waited for it";
            return Err(Error::new(Code::Conflict, message, "send it again"));
        }
        turn
    }

    pub fn count_run(&self) {
        self.runs.fetch_add(1, Ordering::SeqCst);
    }

    /// Whether its name stands for the named shell of that name.
    pub fn is_shell(&self) -> bool {
        self.start
            .as_ref()
            .is_some_and(|start| start.language == Language::Bash)
    }

    /// Counts a run. Returns true if the variables of the earlier ones went with another instance.
    ///
    /// The sandbox reports such a loss only to its next run. That is enough for the default interpreter.
    pub fn begin_cell(&self, instance: &Arc<Instance>) -> bool {
        self.count_run();
        let current = Arc::downgrade(instance);
        let last = self.instance.lock().replace(current.clone());
        self.name != DEFAULT_INTERPRETER && last.is_some_and(|last| !last.ptr_eq(&current))
    }
}

pub(crate) fn check_interpreter_name(name: &str) -> Result<(), Error> {
    check_short_name("an interpreter's", name)
}

/// Such a name is fit for a file's name and for a URL.
pub(crate) fn check_short_name(whose: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.bytes().all(is_allowed) {
        return Err(Error::invalid(
            format!("{} is not {whose} name", quoted(name)),
            format!("give 1 to {MAX_NAME_BYTES} letters, digits, `-` and `_`"),
        ));
    }
    Ok(())
}
