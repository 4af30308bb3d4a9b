//! `shutfast serve` and `shutfast mcp`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use shutfast_api::{Entrance, Error};
use shutfast_policy::parse_address;
use shutfast_server::ServeOptions;

use crate::output;
use crate::policy_flags::PolicyFlags;
use crate::state::StateFlag;

#[derive(Args)]
pub struct ServeArguments {
    #[command(flatten)]
    state: StateFlag,
    /// [default: 127.0.0.1:7878]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Profiles, tenants and the server's settings, in TOML
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    /// Allow profiles on the `host` back end, which confines nothing
    #[arg(long)]
    unsafe_host: bool,
    /// Serve only the program that started it: print a Unix socket and tokens as JSON, keep nothing, and
    /// stop when standard input ends
    #[arg(long, conflicts_with_all = ["state", "listen"])]
    pub private: bool,
    /// The Python package says here whose words the notes are to use.
    #[arg(long, hide = true, requires = "private")]
    pub entrance: Option<Entrance>,
}

pub fn serve(arguments: ServeArguments) -> Result<u8, Error> {
    let ServeArguments {
        state,
        listen,
        config,
        unsafe_host,
        private,
        ..
    } = arguments;
    if private {
        shutfast_server::serve_privately(config, unsafe_host, output::print_json)?;
    } else {
        let state = state.folder()?;
        shutfast_server::serve(&ServeOptions {
            state,
            listen,
            config,
            unsafe_host,
        })?;
    }
    Ok(0)
}

pub fn mcp(flags: PolicyFlags) -> Result<u8, Error> {
    let config = flags.config.clone();
    let unsafe_host = flags.unsafe_host;
    // The server reads the config file again, and then keeps it out of reach itself.
    let (policy, _) = flags.resolve()?;
    shutfast_server::serve_mcp(policy, config, unsafe_host)?;
    Ok(0)
}
