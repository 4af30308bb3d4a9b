//! `shutfast serve` and `shutfast mcp`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use shutfast_api::Error;
use shutfast_policy::parse_address;

use crate::output;
use crate::policy_flags::PolicyFlags;
use crate::state::State;

#[derive(Args)]
pub struct ServeArguments {
    #[command(flatten)]
    state: State,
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
}

pub fn serve(arguments: ServeArguments) -> Result<u8, Error> {
    let ServeArguments {
        state,
        listen,
        config,
        unsafe_host,
        private,
    } = arguments;
    if private {
        return shutfast_server::serve_privately(config, unsafe_host, output::print_json)
            .map(|()| 0);
    }
    shutfast_server::serve(&shutfast_server::Options {
        state: state.folder()?,
        listen,
        config,
        unsafe_host,
    })
    .map(|()| 0)
}

pub fn mcp(flags: PolicyFlags) -> Result<u8, Error> {
    let (config, unsafe_host) = (flags.config.clone(), flags.unsafe_host);
    shutfast_server::serve_mcp(flags.resolve()?.0, config, unsafe_host).map(|()| 0)
}
