//! Which settings each back end can take.

use shutfast_api::text::quoted;
use shutfast_api::{Error, Guarantee, PolicyOption};
use shutfast_policy::{Limits, Policy};

use crate::capabilities::{Capabilities, ProgramSource};

/// Refuses a setting that its back end would have to ignore.
pub(crate) fn check_settings(policy: &Policy, capabilities: Capabilities) -> Result<(), Error> {
    check_image(policy, capabilities)?;
    check_names(policy)?;
    check_grants(policy, capabilities)?;
    check_interpreter(policy, capabilities)?;
    check_cpu_time(policy, &policy.limits, capabilities)?;
    check_allowed_hosts(policy)?;
    check_secrets(policy)
}

fn check_image(policy: &Policy, capabilities: Capabilities) -> Result<(), Error> {
    let name_an_image = || format!("name one with {}", PolicyOption::Image);
    let needs_image = capabilities.programs == ProgramSource::Image;
    let has_image = policy.image.is_some();
    if needs_image && !has_image {
        return Err(unsupported(policy, "needs an image", &name_an_image()));
    }
    if policy.runtime.is_some() && !has_image {
        return Err(Error::invalid(
            "nothing ran: a runtime needs an image",
            name_an_image(),
        ));
    }
    if policy.runtime.is_some() && capabilities.layers {
        return Err(unsupported(
            policy,
            "takes no runtime",
            "remove the runtime, or choose docker, podman, nerdctl or kubernetes",
        ));
    }
    if has_image && !needs_image {
        return Err(unsupported(
            policy,
            "takes no image",
            "remove the image, or choose native, docker, podman, nerdctl or kubernetes",
        ));
    }
    Ok(())
}

/// The names of an image and a runtime go on an engine's command line, so they must not look like options.
fn check_names(policy: &Policy) -> Result<(), Error> {
    for name in [&policy.image, &policy.runtime] {
        let Some(name) = name else { continue };
        let is_printable = name.bytes().all(|byte| byte.is_ascii_graphic());
        if name.is_empty() || name.starts_with('-') || !is_printable {
            return Err(unsupported(
                policy,
                &format!("cannot use the name {}", quoted(name)),
                "write one such as python:3.12-slim",
            ));
        }
    }
    Ok(())
}

fn check_grants(policy: &Policy, capabilities: Capabilities) -> Result<(), Error> {
    let has_grants =
        policy.workspace.is_some() || !policy.read.is_empty() || !policy.write.is_empty();
    if has_grants && !capabilities.is_local {
        return Err(unsupported(
            policy,
            "runs on another machine, so it cannot be given this one's folders",
            "remove them, and send the files with the request",
        ));
    }
    Ok(())
}

fn check_interpreter(policy: &Policy, capabilities: Capabilities) -> Result<(), Error> {
    if capabilities.programs == ProgramSource::Server && policy.python.is_some() {
        return Err(unsupported(
            policy,
            "uses the other server's Python",
            "set python.interpreter there instead",
        ));
    }
    Ok(())
}

/// `limits` are a run's, which may have a limit on CPU time although `policy` has none.
pub fn check_cpu_time(
    policy: &Policy,
    limits: &Limits,
    capabilities: Capabilities,
) -> Result<(), Error> {
    if limits.cpu_time.is_some() && !capabilities.confines {
        return Err(unsupported(
            policy,
            "cannot hold `cpu_time`, since the code could stop the process that counts it",
            &format!(
                "remove {}, or choose a back end that confines",
                PolicyOption::CpuTime
            ),
        ));
    }
    Ok(())
}

fn check_allowed_hosts(policy: &Policy) -> Result<(), Error> {
    if !policy.network.allow.is_empty() && !policy.requires(Guarantee::Network) {
        return Err(unsupported(
            policy,
            "cannot keep to an allow-list while `network` is waived",
            "remove the waiver, or the allowed hosts",
        ));
    }
    Ok(())
}

fn check_secrets(policy: &Policy) -> Result<(), Error> {
    for name in policy.network.secret_variables() {
        if policy.env.contains_key(name) {
            let name = quoted(name);
            return Err(Error::invalid(
                format!("nothing ran: {name} is both a secret and a plain variable"),
                "remove it from `env`, where code could read it",
            ));
        }
    }
    Ok(())
}

fn unsupported(policy: &Policy, fault: &str, remedy: &str) -> Error {
    let backend = policy.backend;
    Error::invalid(
        format!("nothing ran: the `{backend}` back end {fault}"),
        remedy,
    )
}
