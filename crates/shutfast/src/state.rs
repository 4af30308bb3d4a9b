//! The `--state` flag, and the store in the folder that it names.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use shutfast_api::Error;
use shutfast_store::Store;

use crate::output;

#[derive(Args)]
pub struct StateFlag {
    /// The server's folder [default: ~/.local/state/shutfast]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    state: Option<PathBuf>,
}

impl StateFlag {
    pub fn folder(&self) -> Result<PathBuf, Error> {
        if let Some(folder) = &self.state {
            return Ok(folder.clone());
        }
        if let Some(state_home) = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from)
            && state_home.is_absolute()
        {
            return Ok(state_home.join("shutfast"));
        }
        match std::env::home_dir() {
            Some(home) => Ok(home.join(".local/state/shutfast")),
            None => Err(Error::invalid(
                "there is no home folder",
                "give --state DIR",
            )),
        }
    }

    pub fn open(&self) -> Result<Store, Error> {
        Store::open(&self.folder()?)
    }
}

/// Names, on standard error, each damaged row that the store has left out of its answers.
pub fn report_unreadable_rows(store: &Store) {
    for message in store.unreadable_rows() {
        output::say(&message);
    }
}
