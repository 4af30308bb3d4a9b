//! Starts a container, and verifies it against both the engine's record and the guest's readback.

use std::ffi::OsString;
use std::path::Path;

use parking_lot::Mutex;
use shutfast_api::{BackendName, Error, Guarantee, Held, Mechanism, Strength};
use shutfast_launcher::{MountTree, ResolvedGrants, WORKSPACE};
use shutfast_meter::{ContainerGrantMeter, DiskMeter};
use shutfast_policy::{Overlays, Policy};

use super::client::EngineClient;
use super::container::Container;
use super::disk::DiskShares;
use super::{arguments, record};
use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::container;
use crate::container::{ContainerPlan, ContainerReadback, HandshakeError, OwnBinary, Staged};
use crate::report::MEASURED_DISK_CAVEAT;
use crate::verified::Verified;

pub(crate) struct ContainerEngine {
    name: BackendName,
    /// Whether this server has removed the containers that an earlier one left.
    is_swept: Mutex<bool>,
}

/// Whether an engine is installed and answers.
pub fn reach_engine(engine: BackendName) -> Result<(), Error> {
    EngineClient::find(engine)?.reach()
}

/// Has an engine pull the policy's image, if it lacks that.
pub(crate) fn fetch_with_engine(engine: BackendName, policy: &Policy) -> Result<(), Error> {
    let client = EngineClient::find(engine)?;
    let image = policy.image.as_deref().unwrap_or_default();
    if client.lacks(image)? {
        client.pull(image, policy.pull != Some(false))?;
    }
    Ok(())
}

impl Backend for ContainerEngine {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            makes_namespaces: false,
            programs: ProgramSource::Image,
            is_local: true,
            allow_list: true,
            terminal: true,
            preload: false,
            pooled: true,
            layers: false,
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
        grants: &ResolvedGrants,
        stored_workspace: Option<&Path>,
        is_server: bool,
    ) -> Result<Verified, Error> {
        let engine = self.name;
        let client = EngineClient::find(engine)?;
        if is_server && !*self.is_swept.lock() {
            client.remove_orphans()?;
            *self.is_swept.lock() = true;
        }
        let random = container::random()?;
        let shares = DiskShares::of(policy, stored_workspace.is_some());
        let staged = Staged::new(grants, random as u32)?;
        let own = OwnBinary::find().map_err(|error| {
            Error::unavailable(
                format_args!("could not find shutfast's own binary: {error}"),
                "restart shutfast",
            )
        })?;
        let measured = stored_workspace.filter(|_| policy.requires(Guarantee::Disk));
        let measures_grants = ContainerGrantMeter::is_needed(policy, grants);
        let plan = ContainerPlan {
            binds: staged.binds.clone(),
            scratch: shares.scratch.iter().map(|(path, _)| path.into()).collect(),
            // A limit on file size would apply in the operator's folders too.
            max_file_bytes: (measured.is_some() && !measures_grants).then_some(shares.measured),
            measured: measured.is_some() || measures_grants,
            ..container::base_plan(policy, staged.uid)
        };
        let name = format!("shutfast-{random:016x}");
        let words = arguments::run(&client, &name, policy, &staged, &shares, &own)?;
        let mut container = start_or_pull(&client, &name, words, policy)
            .map_err(|failure| client.explain(failure))?;
        // The engine fetches its record while the guest verifies itself.
        let await_record = client.inspect(&name)?;
        let readback = container::exchange_plan(&container.channel, &plan)
            .map_err(|failure| client.explain(failure))?;
        let record = await_record()?;
        let on_record = record::check(engine, &record, policy, &staged, &own)?;
        check_runtime(policy, &readback)?;

        let unmeasurable = |error| {
            Error::unavailable(
                format_args!("could not measure the workspace: {error}"),
                "check the state folder",
            )
        };
        if let Some(folder) = measured {
            let meter =
                DiskMeter::from_outside(folder.into(), shares.measured).map_err(unmeasurable)?;
            container.disk = Some((meter, policy.limits.disk.0 - shares.measured));
        }
        let guest = record::first_process(&record).filter(|_| readback.is_host_kernel);
        container.grants = ContainerGrantMeter::new(policy, grants, guest).map_err(|error| {
            Error::unavailable(
                format_args!("could not measure the granted folders: {error}"),
                "check that they are still there and can be read",
            )
        })?;
        let disk = disk(policy, &readback, &shares, plan.measured);
        let mut enforcement =
            container::report(engine, policy, &readback, network(&readback), disk);
        for (guarantee, held) in &mut enforcement.guarantees {
            if !on_record.contains(guarantee) {
                *held = Held::NOT;
            }
        }
        enforcement.grants = grants.listed.clone();
        enforcement.caveats.extend_from_slice(&staged.caveats);
        enforcement.caveats.extend_from_slice(&grants.caveats);
        enforcement
            .caveats
            .extend(caveats(&shares, &plan, &readback));
        let channel = container
            .channel
            .try_clone()
            .map_err(|error| client.explain(HandshakeError::NoAnswer(error)))?;
        Ok(Verified {
            channel,
            enforcement,
            layout: container::layout(&readback),
            handle: Box::new(container),
            proxy_listener: None,
            read_only: Vec::new(),
        })
    }
}

/// Starts the container. If that fails for an unknown option or for lack of the image, mends that and tries again.
fn start_or_pull(
    client: &EngineClient,
    name: &str,
    mut words: Vec<OsString>,
    policy: &Policy,
) -> Result<Container, HandshakeError> {
    let mut started = Container::start(client, name, &words);
    if matches!(started, Err(HandshakeError::NoAnswer(_)))
        && let Some(option) = client.unknown_option()
    {
        words.retain(|word| word != option);
        started = Container::start(client, name, &words);
    }
    if !matches!(started, Err(HandshakeError::NoAnswer(_))) {
        return started;
    }
    let image = policy.image.as_deref().unwrap_or_default();
    if !client.lacks(image).map_err(HandshakeError::Refused)? {
        return started;
    }
    let may_pull = policy.pull != Some(false);
    client
        .pull(image, may_pull)
        .map_err(HandshakeError::Refused)?;
    Container::start(client, name, &words)
}

/// Whoever names gVisor or Kata wants a second kernel, whatever the engine has under that name.
fn check_runtime(policy: &Policy, readback: &ContainerReadback) -> Result<(), Error> {
    let promises_a_kernel = |runtime: &&String| {
        ["runsc", "gvisor", "kata"]
            .iter()
            .any(|name| runtime.contains(name))
    };
    match policy.runtime.as_ref().filter(promises_a_kernel) {
        Some(runtime) if readback.is_host_kernel => Err(Error::unavailable(
            format_args!("the runtime `{runtime}` left the container on the host's own kernel"),
            "check what the engine has registered under that name",
        )),
        _ => Ok(()),
    }
}

fn caveats(shares: &DiskShares, plan: &ContainerPlan, readback: &ContainerReadback) -> Vec<String> {
    let mut caveats = Vec::new();
    if let Some(caveat) = shares.caveat() {
        caveats.push(caveat);
    }
    if plan.measured {
        caveats.push(MEASURED_DISK_CAVEAT.into());
    }
    if !plan.binds.is_empty() && plan.private_network && !readback.denies_outside_sockets {
        caveats.push("a Unix socket inside a granted folder may be granted with it".into());
    }
    caveats
}

fn network(readback: &ContainerReadback) -> Held {
    if readback.no_route_out {
        Held::by_kernel([Mechanism::NetworkNamespace, Mechanism::Seccomp])
            .and_if(readback.denies_outside_sockets, Mechanism::Landlock)
    } else {
        Held::NOT
    }
}

fn disk(
    policy: &Policy,
    readback: &ContainerReadback,
    shares: &DiskShares,
    is_measured: bool,
) -> Held {
    if readback.scratch_bytes.saturating_add(shares.measured) > policy.limits.disk.0 {
        Held::NOT
    } else if is_measured {
        Held::by(
            Strength::Supervised,
            [Mechanism::TmpfsSize, Mechanism::Supervisor],
        )
    } else {
        Held::by_kernel([Mechanism::TmpfsSize])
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
