//! Notes about a connection that failed because the sandbox has no network, or reaches it only by the proxy.

use shutfast_api::text::quoted;
use shutfast_api::{Guarantee, PolicyOption, policy_advice};
use shutfast_backends::{PROXY, ProgramSource};
use shutfast_policy::Destination;

use super::destinations::{is_loopback, is_metadata_service, urls_in, wanted};
use super::failure::{FailedRun, after, has_any, request_text};
use super::host_files::HostFiles;
use super::package_hosts::{self, PIP_REFUSES};
use crate::request::Work;

const MAX_HOSTS: usize = 4;
/// From this version on, `fetch` uses the proxy.
const FIRST_NODE_WITH_PROXY: u32 = 24;
/// Failures that only the lack of a network causes.
#[rustfmt::skip]
const NO_ROUTE: [&str; 22] = [
    "Temporary failure in name resolution", "Name or service not known", "Temporary failure resolving",
    "not resolve host", "n't resolve host", "Could not resolve '", "unable to resolve host address", "EAI_AGAIN",
    "ENOTFOUND", "UnknownHostException", "UnresolvedAddressException", "Unknown host ", "no such host",
    "dial tcp: lookup", "failed to lookup address", "bad address '", "socket.gaierror", "etwork is unreachable",
    "ENETUNREACH", "ERR_NAME_NOT_RESOLVED", "ERR_INTERNET_DISCONNECTED", "ERR_ADDRESS_UNREACHABLE",
];
/// Failures that a server inside the sandbox may cause as well.
#[rustfmt::skip]
const NO_CONNECTION: [&str; 7] = [
    "onnection refused", "ECONNREFUSED", "Failed to connect to", "Couldn't connect to server", "ConnectException",
    "ERR_CONNECTION_REFUSED", "All connection attempts failed",
];
const JAVA: [&str; 3] = [
    "java.net.",
    "java.nio.channels.",
    "Could not transfer artifact",
];
const OTHER_PROTOCOLS: [&str; 7] = [
    "ssh: ", "psql: ", "psycopg", "redis.", "Redis", "MySQL", "pymongo",
];
/// PHP's streams, which `file_get_contents` uses, read no proxy variable.
const PHP_STREAMS: [&str; 2] = ["php_network_getaddresses", "ailed to open stream: "];
/// Go and Ruby go round the proxy for localhost, whatever the variables say.
const DIRECT_TO_LOCALHOST: [&str; 3] = [
    "dial tcp ",
    "Failed to open TCP connection",
    "Errno::ECONNREFUSED",
];
const PYTHON_SOCKET: [&str; 3] = [
    "socket.gaierror",
    "OSError: [Errno 101]",
    "ConnectionRefusedError",
];
const PYTHON_HTTP: [&str; 4] = ["urllib", "requests", "httpx", "httpcore"];

/// Whether the program would use the proxy.
#[derive(Clone, Copy, PartialEq)]
enum ProxyUse {
    ByItself,
    /// Java reads properties, not variables.
    WithJavaOptions,
    /// It opens its own sockets, in a language whose HTTP clients would.
    NotAsWritten,
    /// It does not speak HTTP, or it is a client that takes no proxy for this host.
    Never,
}

pub(super) fn explain(run: &FailedRun, line: &str) -> Option<String> {
    let view = run.view;
    let has_hosts = !view.report.grants.hosts.is_empty();
    let lacks_route = has_any(line, &NO_ROUTE) || (!has_hosts && line.contains(PIP_REFUSES));
    let is_about_network = lacks_route || has_any(line, &NO_CONNECTION);
    if !is_about_network || !view.holds(Guarantee::Network) || !run.may_search() {
        return None;
    }
    let wanted = wanted(run, line);
    let is_local = wanted
        .as_ref()
        .is_some_and(|wanted| is_loopback(&wanted.host));
    if !lacks_route {
        let port = wanted.as_ref()?.port;
        if is_local && HostFiles::for_reader().is_some_and(|host| !host.has_listener(port)) {
            return None;
        }
    }
    if wanted
        .as_ref()
        .is_some_and(|wanted| is_metadata_service(&wanted.host))
    {
        return Some(
            "the sandbox cannot reach a cloud's metadata service, which hands out credentials"
                .into(),
        );
    }
    let mut hosts = package_hosts::needed(run, wanted);
    hosts.retain(|each| !is_metadata_service(&each.host));
    hosts.truncate(MAX_HOSTS);
    let cause = match hosts.first() {
        Some(local) if is_local => format!(
            "the sandbox has a localhost of its own, so a service at {} on the host is out of reach",
            quoted(&local.to_string())
        ),
        _ if has_hosts => {
            "the program did not use the proxy, which is the sandbox's only way out".into()
        }
        Some(first) => format!(
            "the sandbox has no network, so {} is out of reach",
            quoted(&first.host.to_string())
        ),
        None => "the sandbox has no network".into(),
    };
    Some(format!("{cause}; {}", fix(run, &hosts, is_local)))
}

/// `curl -s` and `wget -q` print nothing, but their exit status says that they made no connection.
pub(super) fn explain_status(run: &FailedRun) -> Option<String> {
    let program = match run.exit_code {
        6 | 7 => "curl ",
        4 => "wget ",
        _ => return None,
    };
    let (_, words) = run.request.rsplit_once(program)?;
    let url = urls_in(words)
        .next()
        .map(|url| format!("Failed to connect to {url}"));
    explain(run, url.as_deref().unwrap_or(NO_ROUTE[0]))
}

/// With no network npm retries in silence for longer than a default run lasts, and so never names its host.
pub(crate) fn variable_to_fail_fast(work: &Work) -> Option<(String, String)> {
    let request = request_text(work);
    let mut words = request.split(|c: char| !c.is_ascii_alphanumeric());
    let starts_npm = words.any(|word| ["npm", "npx", "pnpm"].contains(&word));
    starts_npm.then(|| ("NPM_CONFIG_FETCH_RETRIES".into(), "0".into()))
}

fn fix(run: &FailedRun, hosts: &[Destination], is_local: bool) -> String {
    let view = run.view;
    if view.capabilities.programs == ProgramSource::Server {
        return "the other server's profile decides that".into();
    }
    let has_hosts = !view.report.grants.hosts.is_empty();
    let proxy_use = proxy_use(run, is_local);
    if !view.capabilities.allow_list || proxy_use == ProxyUse::Never {
        return whole_network(run);
    }
    let unlisted = hosts
        .iter()
        .filter(|host| !view.policy.network.allows(host));
    let unlisted: Vec<_> = unlisted.map(Destination::grant).collect();
    let mut options = Vec::new();
    if !unlisted.is_empty() {
        options.push(PolicyOption::AllowHost.set_to_all(unlisted));
    } else if hosts.is_empty() && !has_hosts {
        options.push(PolicyOption::AllowHost.set_to("HOST"));
    }
    if proxy_use == ProxyUse::WithJavaOptions {
        options.push(java_options(is_local));
    }
    let option = PolicyOption::together(&options);
    // Clients go round the proxy for localhost until a port there is allowed.
    let ignores_proxy = match proxy_use {
        ProxyUse::ByItself => has_hosts && (!is_local || options.is_empty()),
        other => other == ProxyUse::NotAsWritten,
    };
    let point = format!("connect through the HTTP proxy at http://{PROXY}");
    match (ignores_proxy, options.is_empty()) {
        (true, true) => point,
        (true, false) => format!(
            "{}, and {point}",
            policy_advice(format_args!("allow it with {option}"))
        ),
        (false, _) if hosts.is_empty() => {
            policy_advice(format_args!("allow each host that it needs with {option}"))
        }
        (false, _) => policy_advice(format_args!("allow it with {option}")),
    }
}

fn whole_network(run: &FailedRun) -> String {
    let view = run.view;
    let why = match view.capabilities.allow_list {
        true => "this program cannot use the proxy for allowed hosts".into(),
        false => format!(
            "the `{}` back end cannot allow single hosts",
            view.report.backend
        ),
    };
    let instead = match view.report.grants.hosts.is_empty() {
        true => "",
        false => " in place of the allowed hosts",
    };
    let waiver = PolicyOption::Waive.set_to(Guarantee::Network);
    let advice = policy_advice(format_args!(
        "open the whole network with {waiver}{instead}"
    ));
    format!("{why}, so {advice}")
}

fn proxy_use(run: &FailedRun, is_local: bool) -> ProxyUse {
    let node_version = run.lines.iter().rev().find_map(|line| {
        let major = after(line, "Node.js v")?.split('.').next()?;
        major.parse::<u32>().ok()
    });
    let is_old_node = node_version.is_some_and(|version| version < FIRST_NODE_WITH_PROXY);
    let goes_direct = run.says(&PHP_STREAMS) || (is_local && run.says(&DIRECT_TO_LOCALHOST));
    if is_old_node || goes_direct || run.says(&OTHER_PROTOCOLS) {
        ProxyUse::Never
    } else if run.says(&JAVA) {
        ProxyUse::WithJavaOptions
    } else if run.says(&PYTHON_SOCKET) && !run.says(&PYTHON_HTTP) {
        ProxyUse::NotAsWritten
    } else {
        ProxyUse::ByItself
    }
}

fn java_options(is_local: bool) -> String {
    let (host, port) = (PROXY.ip(), PROXY.port());
    let mut options = ["http", "https"]
        .map(|scheme| format!("-D{scheme}.proxyHost={host} -D{scheme}.proxyPort={port}"))
        .join(" ");
    if is_local {
        options += " -Dhttp.nonProxyHosts=";
    }
    PolicyOption::Env.set_to(format_args!("JAVA_TOOL_OPTIONS={options}"))
}
