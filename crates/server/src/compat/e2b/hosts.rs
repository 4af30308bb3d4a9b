//! The hosts that E2B's clients dial: `api.DOMAIN`, and `PORT-ID.DOMAIN` for a sandbox.

use axum::extract::Request;
use axum::http::header;

use super::credentials::{SANDBOX_ID_HEADER, header_text};
use super::paths::{BASE, E2bService, ENVD_PORT, INTERPRETER_PORT};
use crate::virtual_hosts::VirtualHost;

/// Puts our base before the path of a request that is meant for E2B's protocol and lacks it.
/// Returns whether it did.
pub(crate) fn move_beneath_e2b(host: &VirtualHost, request: &mut Request) -> bool {
    let Some(service) = E2bService::of_bare_path(request.uri().path()) else {
        return false;
    };
    let is_for_e2b = match (host, service) {
        (VirtualHost::SandboxPort { .. }, E2bService::Control) => false,
        (VirtualHost::SandboxPort { port, name }, _) => {
            [ENVD_PORT, INTERPRETER_PORT].contains(port) && address_to(name, request)
        }
        (_, E2bService::Control) => is_api_host(request),
        // Clients leave the base out of a signed URL.
        (_, E2bService::Files) => true,
        _ => false,
    };
    if is_for_e2b
        && let Some(target) = request.uri().path_and_query()
        && let Ok(moved) = format!("{BASE}{target}").parse()
    {
        *request.uri_mut() = moved;
        return true;
    }
    false
}

/// The host's id takes the place of any that a header gives.
fn address_to(id: &str, request: &mut Request) -> bool {
    let Ok(id) = id.parse() else {
        return false;
    };
    request.headers_mut().insert(SANDBOX_ID_HEADER, id);
    true
}

fn is_api_host(request: &Request) -> bool {
    let host = header_text(request.headers(), header::HOST.as_str());
    let first_label = host.and_then(|host| host.split_once('.'));
    first_label.is_some_and(|(label, _)| label.eq_ignore_ascii_case("api"))
}
