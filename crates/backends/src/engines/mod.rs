//! Docker, Podman and nerdctl, each through its own command, whose streams carry the channel.

mod arguments;
mod client;
mod container;
mod record;

use std::collections::BTreeSet;
use std::path::Path;

use parking_lot::Mutex;
use shutfast_jail::container::{Found, Staged, Wanted};
use shutfast_jail::{ContainerGrantMeter, DiskMeter, Visible};
use shutfast_policy::{Backend, Guarantee, Held, Policy, Refusal, Strength};

use self::arguments::Shares;
use self::client::Client;
use self::container::Container;
use crate::contained::{self, Failure};
use crate::own_binary::OwnBinary;
use crate::{Proven, jailed};

#[derive(Default)]
pub(crate) struct Engines {
    swept: Mutex<BTreeSet<Backend>>,
}

pub(crate) fn reach(engine: Backend) -> Result<(), Refusal> {
    Client::find(engine)?.reach()
}

impl Engines {
    pub fn open(
        &self,
        engine: Backend,
        policy: &Policy,
        visible: &Visible,
        lasting: Option<&Path>,
        is_server: bool,
    ) -> Result<Proven, Refusal> {
        let client = Client::find(engine)?;
        if is_server && !self.swept.lock().contains(&engine) {
            client.remove_orphans()?;
            self.swept.lock().insert(engine);
        }
        let (random, shares) = (contained::random()?, Shares::of(policy, lasting.is_some()));
        let staged = Staged::new(visible, random as u32)?;
        let own = OwnBinary::find().map_err(|error| {
            Refusal::unavailable(
                format_args!("could not find shutfast's own binary: {error}"),
                "restart shutfast",
            )
        })?;
        let measured = lasting.filter(|_| policy.requires(Guarantee::Disk));
        let measures_grants = ContainerGrantMeter::is_needed(policy, visible);
        let wanted = Wanted {
            binds: staged.binds.clone(),
            scratch: shares.scratch.iter().map(|(path, _)| path.into()).collect(),
            // It would apply in the operator's folders too.
            most_file_bytes: (measured.is_some() && !measures_grants).then_some(shares.measured),
            measured: measured.is_some() || measures_grants,
            ..contained::wanted(policy, staged.uid)
        };
        let name = format!("shutfast-{random:016x}");
        let words = arguments::run(&client, &name, policy, &staged, &shares, &own)?;
        let image = policy.image.as_deref().unwrap_or_default();
        let start = || Container::start(&client, &name, &words);
        let mut container = start()
            .or_else(|failure| match failure {
                Failure::Silent(_) if client.lacks(image).map_err(Failure::Refused)? => client
                    .pull(image, policy.pull != Some(false))
                    .map_err(Failure::Refused)
                    .and_then(|()| start()),
                failure => Err(failure),
            })
            .map_err(|failure| client.explain(failure))?;
        let record = client.inspect(&name)?;
        let found = contained::question(&container.channel, &wanted)
            .map_err(|failure| client.explain(failure))?;
        let record = record()?;
        let on_record = record::check(engine, &record, policy, &staged, &own)?;
        check_runtime(policy, &found)?;

        let unmeasurable = |error| {
            Refusal::unavailable(
                format_args!("could not measure the workspace: {error}"),
                "check the state folder",
            )
        };
        let meter = measured.map(|folder| DiskMeter::from_outside(folder.into(), shares.measured));
        container.disk = meter
            .transpose()
            .map_err(unmeasurable)?
            .map(|meter| (meter, policy.limits.disk.0 - shares.measured));
        let guest = record::first_process(&record).filter(|_| found.is_hosts_kernel);
        container.grants = ContainerGrantMeter::new(policy, visible, guest).map_err(|error| {
            Refusal::unavailable(
                format_args!("could not measure the granted folders: {error}"),
                "check that they are still there and can be read",
            )
        })?;
        let disk = disk(policy, &found, &shares, wanted.measured);
        let mut enforcement = contained::report(engine, policy, &found, network(&found), disk);
        for guarantee in Guarantee::ALL
            .iter()
            .filter(|guarantee| !on_record.contains(guarantee))
        {
            enforcement.guarantees.insert(*guarantee, Held::NOT);
        }
        enforcement.grants = visible.listed.clone();
        enforcement
            .caveats
            .extend(staged.caveats.iter().chain(&visible.caveats).cloned());
        let has_grants = !staged.binds.is_empty();
        enforcement.caveats.extend(shares.caveat());
        enforcement.caveats.extend(jailed::those_that_apply([
            (wanted.measured, jailed::MEASURED_DISK_CAVEAT),
            (
                has_grants && wanted.private_network && !found.denies_outside_sockets,
                "a Unix socket inside a granted folder may be granted with it",
            ),
        ]));
        let channel = container
            .channel
            .try_clone()
            .map_err(|error| client.explain(Failure::Silent(error)))?;
        Ok(Proven {
            channel,
            enforcement,
            layout: contained::layout(&found),
            keeper: Box::new(container),
            proxy_door: None,
        })
    }
}

/// Whoever names one of these wants a second kernel, whatever the engine has under that name.
fn check_runtime(policy: &Policy, found: &Found) -> Result<(), Refusal> {
    let promises_a_kernel = |runtime: &&String| {
        ["runsc", "gvisor", "kata"]
            .iter()
            .any(|name| runtime.contains(name))
    };
    match policy.runtime.as_ref().filter(promises_a_kernel) {
        Some(runtime) if found.is_hosts_kernel => Err(Refusal::unavailable(
            format_args!("the runtime `{runtime}` left the container on the host's own kernel"),
            "check what the engine has registered under that name",
        )),
        _ => Ok(()),
    }
}

fn network(found: &Found) -> Held {
    let landlock = found.denies_outside_sockets.then_some("landlock");
    if found.no_route_out {
        jailed::kernel(&["network namespace", "seccomp"], landlock)
    } else {
        Held::NOT
    }
}

fn disk(policy: &Policy, found: &Found, shares: &Shares, is_measured: bool) -> Held {
    if found.scratch_bytes.saturating_add(shares.measured) > policy.limits.disk.0 {
        Held::NOT
    } else if is_measured {
        Held::by(Strength::Supervised, ["tmpfs size", "supervisor"])
    } else {
        jailed::kernel(&["tmpfs size"], None)
    }
}
