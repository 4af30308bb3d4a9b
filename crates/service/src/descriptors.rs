//! Divides the server's limit on open files, so that no tenant can use it up.
//!
//! Clients' connections may take a quarter of it, and the proxies' connections an eighth. Instances leave them
//! that much, or under a large limit just enough for the server to go on answering.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};
use rustix::process::{Resource, getrlimit};
use shutfast_api::{Code, Error, Guarantee, Strength};
use shutfast_backends::capabilities_of;
use shutfast_policy::Policy;
use shutfast_protocol::Lifetime;
use shutfast_runtime::Instance;

const MAX_CONNECTIONS: usize = 8192;
/// For the database, the listener, the async runtimes and the like.
const OWN_DESCRIPTORS: usize = 40;
/// The most that instances must leave for connections.
const MAX_KEPT_FOR_CONNECTIONS: usize = 1024;
const PER_INSTANCE: usize = 6;
const MORE_FOR_SUPERVISED_MEMORY: usize = 3;
/// For its network namespace, and the line to its template's fork.
const MORE_FOR_RESIDENT_LAUNCHER: usize = 3;
const MORE_FOR_GRANTS: usize = 3;
const MORE_FOR_PROXY: usize = 2;
/// What a launch holds until its instance is verified.
const PER_LAUNCH: usize = 24;
/// A tenant may hold this many times what is left for the others.
const SHARE_RATIO: usize = 5;
/// It may also hold any number while this many are left.
const ENOUGH_FOR_OTHERS: usize = 800;
const RAISE_THE_LIMIT: &str =
    "raise the server's limit on open files (ulimit -Hn, or LimitNOFILE under systemd)";

fn open_file_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    limit.map_or(u32::MAX as usize, |limit| limit as usize)
}

/// How many connections from clients the server can hold.
pub fn max_client_connections() -> usize {
    MAX_CONNECTIONS.min(open_file_limit() / 4)
}

/// How many of those one tenant's open requests may take, on a shared server.
pub(crate) fn max_requests_per_tenant() -> u64 {
    (max_client_connections() * SHARE_RATIO / (SHARE_RATIO + 1)) as u64
}

/// How many of the clients' connections may lead to sandboxes' ports. Each takes two more descriptors.
pub(crate) fn max_port_connections() -> u64 {
    max_client_connections() as u64 / 4
}

/// Each takes two descriptors.
pub(crate) fn max_proxy_connections() -> usize {
    MAX_CONNECTIONS.min(open_file_limit() / 16)
}

fn for_instances() -> usize {
    let connections = max_client_connections() + 2 * max_proxy_connections();
    let others = connections.min(MAX_KEPT_FOR_CONNECTIONS) + OWN_DESCRIPTORS;
    open_file_limit().saturating_sub(others)
}

/// Fails if the process could not now open as many files as a launch does.
pub(crate) fn check_some_are_free() -> Result<(), Error> {
    let opened: io::Result<Vec<_>> = (0..PER_LAUNCH).map(|_| File::open("/")).collect();
    let errno = opened
        .err()
        .as_ref()
        .and_then(rustix::io::Errno::from_io_error);
    match errno {
        Some(rustix::io::Errno::MFILE) => Err(used_up()),
        Some(rustix::io::Errno::NFILE) => Err(Error::unavailable(
            "the host has reached its limit on open files",
            "the operator must raise fs.file-max",
        )),
        _ => Ok(()),
    }
}

fn used_up() -> Error {
    Error::unavailable(
        format!(
            "the server's limit of {} open files has no room for another sandbox",
            open_file_limit()
        ),
        format!("delete a sandbox, or {RAISE_THE_LIMIT}"),
    )
}

/// What each tenant's instances hold of the descriptors.
#[derive(Default)]
pub(crate) struct DescriptorShares {
    by_tenant: Mutex<HashMap<String, TenantShare>>,
    launch_ended: Condvar,
}

#[derive(Default)]
struct TenantShare {
    launches: usize,
    /// Each instance, with the number of descriptors that it is counted as.
    instances: Vec<(Weak<Instance>, usize)>,
    /// The sum of those numbers.
    by_instances: usize,
}

/// Counts a launch against its tenant until it is dropped.
struct LaunchInProgress<'a> {
    shares: &'a DescriptorShares,
    tenant: &'a str,
}

impl TenantShare {
    fn held(&self) -> usize {
        self.by_instances + self.launches * PER_LAUNCH
    }

    fn forget_gone(&mut self) {
        self.instances
            .retain(|(instance, _)| instance.strong_count() > 0);
        self.by_instances = self.instances.iter().map(|(_, count)| count).sum();
    }
}

impl DescriptorShares {
    /// Calls `launch` if the tenant's share has room, and counts its instance for as long as that lives.
    pub fn launch(
        &self,
        tenant: &str,
        policy: &Policy,
        lifetime: Lifetime,
        launch: impl FnOnce() -> Result<Arc<Instance>, Error>,
    ) -> Result<Arc<Instance>, Error> {
        let _in_progress = self.admit(tenant)?;
        let instance = launch()?;
        let mut by_tenant = self.by_tenant.lock();
        let share = by_tenant.entry(tenant.into()).or_default();
        let count = descriptors_of(&instance, policy, lifetime);
        share.instances.push((Arc::downgrade(&instance), count));
        share.by_instances += count;
        Ok(instance)
    }

    /// Fails if not even a tenant that holds nothing could launch, once the launches in progress have ended.
    pub fn check_room(&self) -> Result<(), Error> {
        let mut by_tenant = self.by_tenant.lock();
        let free = count_free(&mut by_tenant);
        let launches: usize = by_tenant.values().map(|share| share.launches).sum();
        if free < PER_LAUNCH && launches == 0 {
            return Err(used_up());
        }
        Ok(())
    }

    fn admit<'a>(&'a self, tenant: &'a str) -> Result<LaunchInProgress<'a>, Error> {
        let mut by_tenant = self.by_tenant.lock();
        loop {
            let left = count_free(&mut by_tenant).checked_sub(PER_LAUNCH);
            let share = by_tenant.entry(tenant.into()).or_default();
            if left
                .is_some_and(|left| left >= ENOUGH_FOR_OTHERS || share.held() <= SHARE_RATIO * left)
            {
                share.launches += 1;
                return Ok(LaunchInProgress {
                    shares: self,
                    tenant,
                });
            }
            if share.launches == 0 {
                return Err(match left {
                    Some(_) => over_share(share.instances.len()),
                    None => used_up(),
                });
            }
            // A launch gives most of its descriptors back. No tenant waits for another's.
            self.launch_ended.wait(&mut by_tenant);
        }
    }
}

impl Drop for LaunchInProgress<'_> {
    fn drop(&mut self) {
        if let Some(share) = self.shares.by_tenant.lock().get_mut(self.tenant) {
            share.launches -= 1;
        }
        self.shares.launch_ended.notify_all();
    }
}

/// Exact if few are free. Otherwise it may still count instances that have gone, since finding those takes time.
fn count_free(by_tenant: &mut HashMap<String, TenantShare>) -> usize {
    let free = |by_tenant: &HashMap<String, TenantShare>| {
        let held = by_tenant.values().map(TenantShare::held).sum();
        for_instances().saturating_sub(held)
    };
    if free(by_tenant) < ENOUGH_FOR_OTHERS + PER_LAUNCH {
        by_tenant.values_mut().for_each(TenantShare::forget_gone);
        by_tenant.retain(|_, share| share.held() > 0);
    }
    free(by_tenant)
}

fn descriptors_of(instance: &Instance, policy: &Policy, lifetime: Lifetime) -> usize {
    let mut count = PER_INSTANCE;
    let memory = instance.enforcement.guarantees.get(&Guarantee::Memory);
    // The other back ends are counted as the largest.
    let has_namespaces = capabilities_of(instance.enforcement.backend).makes_namespaces;
    if !has_namespaces || memory.is_some_and(|held| held.strength == Strength::Supervised) {
        count += MORE_FOR_SUPERVISED_MEMORY;
    }
    if !has_namespaces || lifetime == Lifetime::OneShot || !policy.preload.is_empty() {
        count += MORE_FOR_RESIDENT_LAUNCHER;
    }
    if policy.workspace.is_some() || !policy.read.is_empty() || !policy.write.is_empty() {
        count += MORE_FOR_GRANTS;
    }
    if !policy.network.allow.is_empty() {
        count += MORE_FOR_PROXY;
    }
    count
}

fn over_share(instances: usize) -> Error {
    Error::new(
        Code::QuotaExceeded,
        format!(
            "nothing ran: this tenant's {instances} running sandboxes take its whole share of the server's limit of {} open files",
            open_file_limit()
        ),
        format!("delete one, or ask the operator to {RAISE_THE_LIMIT}"),
    )
}
