//! The `--state` flag.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use shutfast_api::Error;
use shutfast_store::Store;

#[derive(Args)]
pub struct State {
    /// The server's folder [default: ~/.local/state/shutfast]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    state: Option<PathBuf>,
}

impl State {
    pub fn folder(&self) -> Result<PathBuf, Error> {
        let chosen = std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|folder| folder.is_absolute());
        let usual = || {
            Some(
                chosen
                    .or(std::env::home_dir().map(|home| home.join(".local/state")))?
                    .join("shutfast"),
            )
        };
        self.state
            .clone()
            .or_else(usual)
            .ok_or_else(|| Error::invalid("there is no home folder", "give --state DIR"))
    }

    pub fn open(&self) -> Result<Store, Error> {
        Store::open(&self.folder()?)
    }
}
