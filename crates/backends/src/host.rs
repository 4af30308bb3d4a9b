//! No confinement: the guest as a plain child process. Only the timeout and the output limit apply.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use shutfast_jail::Birth;
use shutfast_jail::process::Child;
use shutfast_policy::{
    Backend, Enforcement, Feature, Grants, Guarantee, Held, Isolation, Policy, Refusal,
};
use tempfile::TempDir;

use crate::{Check, Keeper, Layout, Occasion, Proven};

const INHERITED: [&str; 4] = ["PATH", "HOME", "USER", "LOGNAME"];

struct Unconfined {
    guest: Child,
    channel: UnixStream,
    scratch: TempDir,
}

pub(crate) fn open(
    policy: &Policy,
    lasting: Option<&Path>,
    birth: Birth,
) -> Result<Proven, Refusal> {
    start(policy, lasting, birth).map_err(|error| {
        Refusal::unavailable(
            format_args!("could not start a process on the host: {error}"),
            "check TMPDIR and ulimit",
        )
    })
}

fn start(policy: &Policy, lasting: Option<&Path>, birth: Birth) -> io::Result<Proven> {
    let scratch = tempfile::Builder::new().prefix("shutfast-").tempdir()?;
    let (guest, channel) = birth.unconfined()?;
    let keeper = Unconfined {
        guest,
        channel: channel.try_clone()?,
        scratch,
    };
    let workspace = policy
        .workspace
        .clone()
        .or(lasting.map(Into::into))
        .unwrap_or_else(|| keeper.scratch.path().join("workspace"));
    fs::create_dir_all(&workspace)?;
    let env = INHERITED
        .into_iter()
        .flat_map(|name| std::env::var(name).map(|value| (name.into(), value)));
    let everything = || vec!["/".to_owned()];
    Ok(Proven {
        channel,
        enforcement: Enforcement {
            backend: Backend::Host,
            isolation: Isolation::None,
            waived: Guarantee::ALL.into(),
            caveats: vec!["the code runs on the host with all of the caller's rights".into()],
            policy_digest: policy.digest(),
            guarantees: Guarantee::ALL
                .iter()
                .map(|guarantee| (*guarantee, Held::NOT))
                .collect(),
            features: vec![Feature::Loopback, Feature::UnixSockets, Feature::Terminal],
            grants: Grants {
                read: everything(),
                write: everything(),
                ..Grants::default()
            },
            workspace: workspace.to_string_lossy().into_owned(),
            warm: false,
        },
        layout: Layout {
            workspace,
            scripts: keeper.scratch.path().join("scripts"),
            env: env.collect(),
        },
        keeper: Box::new(keeper),
        proxy_door: None,
    })
}

impl Keeper for Unconfined {
    fn check_limits(&mut self, _: Occasion) -> io::Result<Check> {
        Ok(Check::Within(Duration::from_secs(1)))
    }

    /// Only the guest knows its workloads, and it ends them when its channel closes.
    fn kill(&self) -> io::Result<()> {
        self.channel.shutdown(Shutdown::Both)
    }
}

impl Drop for Unconfined {
    fn drop(&mut self) {
        if !self
            .kill()
            .and_then(|()| self.guest.ends_within(Duration::from_secs(2)))
            .is_ok_and(|ended| ended)
        {
            eprintln!(
                "shutfast: some of the workload's processes may still be running on the host"
            );
        }
    }
}
