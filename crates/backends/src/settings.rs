//! Which settings each back end can take.

use shutfast_api::text::quoted;
use shutfast_api::{Error, Guarantee};
use shutfast_policy::Policy;

use crate::capabilities::{Capabilities, ProgramSource};

/// Refuses a setting that its back end would have to ignore.
pub(crate) fn check_settings(policy: &Policy, capabilities: Capabilities) -> Result<(), Error> {
    let backend = policy.backend;
    let needs_image = capabilities.programs == ProgramSource::Image;
    let is_a_name = |name: &String| {
        !name.starts_with('-')
            && !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_graphic())
    };
    let has_grants =
        policy.workspace.is_some() || !policy.read.is_empty() || !policy.write.is_empty();
    let has_hosts = !policy.network.allow.is_empty();
    let (fault, remedy) = if policy.image.is_none() && (needs_image || policy.runtime.is_some()) {
        (
            "needs an image".into(),
            "name one with --image, or `image` in the config",
        )
    } else if policy.image.is_some() && !needs_image {
        (
            "takes no image".into(),
            "remove the image, or choose docker, podman, nerdctl or kubernetes",
        )
    } else if let Some(name) = policy
        .image
        .iter()
        .chain(&policy.runtime)
        .find(|name| !is_a_name(name))
    {
        (
            format!("cannot use the name {}", quoted(name)),
            "write one such as python:3.12-slim",
        )
    } else if has_grants && !capabilities.is_local {
        (
            "runs on another machine, so it cannot be given this one's folders".into(),
            "remove them, and send the files with the request",
        )
    } else if capabilities.programs == ProgramSource::Server && policy.python.is_some() {
        (
            "uses the other server's Python".into(),
            "set python.interpreter there instead",
        )
    } else if has_hosts && !policy.requires(Guarantee::Network) {
        (
            "cannot keep to an allow-list while `network` is waived".into(),
            "remove the waiver, or the allowed hosts",
        )
    } else if let Some(name) = policy
        .network
        .secret_variables()
        .find(|name| policy.env.contains_key(*name))
    {
        let message = format!(
            "nothing ran: {} is both a secret and a plain variable",
            quoted(name)
        );
        return Err(Error::invalid(
            message,
            "remove it from `env`, where code could read it",
        ));
    } else {
        return Ok(());
    };
    let subject = if needs_image || policy.runtime.is_none() || policy.image.is_some() {
        format!("the `{backend}` back end")
    } else {
        "a runtime".into()
    };
    Err(Error::invalid(
        format!("nothing ran: {subject} {fault}"),
        remedy,
    ))
}
