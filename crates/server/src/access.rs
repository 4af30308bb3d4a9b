//! Which token each route needs. A route needs an admin's unless it is listed here.

use shutfast_policy::Role;

use crate::compat;

/// Stands for the route of a request that matched none.
pub(crate) const NO_ROUTE: &str = "(no route)";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RouteAccess {
    Open,
    AnyToken,
    Role(Role),
}

impl RouteAccess {
    pub fn of(method: &str, route: &str) -> Self {
        if let Some(protocol) = compat::protocol_of(route) {
            let is_open = protocol.open_routes.contains(&route);
            return if is_open {
                Self::Open
            } else {
                Self::Role(Role::Run)
            };
        }
        let beneath = |prefixes: &[&str]| prefixes.iter().any(|prefix| route.starts_with(prefix));
        match route {
            "/healthz" | "/readyz" | "/openapi.json" => Self::Open,
            "/v1/runtime" | NO_ROUTE => Self::AnyToken,
            _ if beneath(&["/v1/runs", "/v1/batches", "/v1/sandboxes", "/v1/snapshots"]) => {
                Self::Role(Role::Run)
            }
            _ if beneath(&["/v1/changes"]) => Self::Role(Role::Run),
            _ if beneath(&["/v1/approvals"]) => Self::Role(Role::Approve),
            _ if method == "GET" && beneath(&["/v1/admin/", "/v1/audit", "/metrics"]) => {
                Self::Role(Role::Audit)
            }
            _ => Self::Role(Role::Admin),
        }
    }
}
