//! Docker, Podman and nerdctl, each through its own command, whose streams carry the channel.

mod arguments;
mod client;
mod container;
mod record;

use std::path::Path;

use parking_lot::Mutex;
use shutfast_api::{BackendName, Error, Guarantee, Held, Strength};
use shutfast_launcher::{MountTree, ResolvedGrants, WORKSPACE};
use shutfast_meter::{ContainerGrantMeter, DiskMeter};
use shutfast_policy::{Overlays, Policy};

use self::arguments::Shares;
use self::client::Client;
use self::container::Container;
use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::contained::{self, Failure};
use crate::container::{Found, Staged, Wanted};
use crate::jailed;
use crate::own_binary::OwnBinary;
use crate::verified::Verified;

pub(crate) struct ContainerEngine {
    name: BackendName,
    /// Whether this server has removed the containers that an earlier one left.
    is_swept: Mutex<bool>,
}

/// Whether an engine is installed and answers.
pub fn reach_engine(engine: BackendName) -> Result<(), Error> {
    Client::find(engine)?.reach()
}

impl Backend for ContainerEngine {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            programs: ProgramSource::Image,
            is_local: true,
            allow_list: true,
            terminal: true,
            preload: false,
            pooled: true,
            own_generations: None,
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let spec = launch.spec;
        let is_server = launch.host.is_server;
        let grants = mounted_by_engine(&launch.grants, launch.overlays)?;
        Ok(Box::new(move || {
            let mut verified =
                self.open(spec.policy, &grants, spec.workspace.stored(), is_server)?;
            if spec.policy.workspace.is_some() {
                verified.enforcement.workspace =
                    grants.workspace_inside.to_string_lossy().into_owned();
                verified.layout.workspace = grants.workspace_inside;
            }
            verified.read_only = grants.read_only;
            Ok(verified)
        }))
    }
}

impl ContainerEngine {
    pub fn new(name: BackendName) -> Self {
        Self {
            name,
            is_swept: Mutex::new(false),
        }
    }

    fn open(
        &self,
        policy: &Policy,
        visible: &ResolvedGrants,
        lasting: Option<&Path>,
        is_server: bool,
    ) -> Result<Verified, Error> {
        let engine = self.name;
        let client = Client::find(engine)?;
        if is_server && !*self.is_swept.lock() {
            client.remove_orphans()?;
            *self.is_swept.lock() = true;
        }
        let (random, shares) = (contained::random()?, Shares::of(policy, lasting.is_some()));
        let staged = Staged::new(visible, random as u32)?;
        let own = OwnBinary::find().map_err(|error| {
            Error::unavailable(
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
            Error::unavailable(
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
            Error::unavailable(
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
        Ok(Verified {
            channel,
            enforcement,
            layout: contained::layout(&found),
            handle: Box::new(container),
            proxy_listener: None,
            read_only: Vec::new(),
        })
    }
}

/// Whoever names one of these wants a second kernel, whatever the engine has under that name.
fn check_runtime(policy: &Policy, found: &Found) -> Result<(), Error> {
    let promises_a_kernel = |runtime: &&String| {
        ["runsc", "gvisor", "kata"]
            .iter()
            .any(|name| runtime.contains(name))
    };
    match policy.runtime.as_ref().filter(promises_a_kernel) {
        Some(runtime) if found.is_hosts_kernel => Err(Error::unavailable(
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

/// The mounts to ask of an engine. It can stack no mounts and make no link, so the workspace is mounted twice.
fn mounted_by_engine(
    grants: &ResolvedGrants,
    overlays: &Overlays,
) -> Result<ResolvedGrants, Error> {
    grants.mounted(overlays, MountTree::in_path_order, |place| {
        place.as_os_str() == WORKSPACE || !place.starts_with(WORKSPACE)
    })
}
