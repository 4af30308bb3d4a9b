//! What every request passes: its token, role, rate and query are checked, and its answer is counted.
//! A route is closed unless it is listed as open here.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use shutfast_api::{Code, Error};
use shutfast_policy::Role;
use shutfast_service::Permit;
use shutfast_store::Token;

use crate::App;
use crate::compat::{Protocol, reword};
use crate::connections::{Busy, Connection, MAX_HEADER_BYTES};
use crate::error::ApiError;
use crate::query::Query;
use crate::revocation::answer_while_valid;

const NO_ROUTE: &str = "(no route)";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Open,
    AnyToken,
    Role(Role),
}

impl Access {
    pub fn of(route: &str) -> Self {
        let beneath = |prefixes: &[&str]| prefixes.iter().any(|prefix| route.starts_with(prefix));
        match route {
            "/healthz" | "/readyz" | "/openapi.json" => Self::Open,
            // AstrBot sends no token with its health check.
            "/shipyard/health" | "/shipyard-neo/health" => Self::Open,
            "/v1/runtime" | NO_ROUTE => Self::AnyToken,
            _ if beneath(&["/v1/runs", "/v1/sandboxes", "/v1/snapshots"]) => Self::Role(Role::Run),
            _ if Protocol::of(route).is_some() => Self::Role(Role::Run),
            _ if beneath(&["/v1/approvals"]) => Self::Role(Role::Approve),
            _ => Self::Role(Role::Admin),
        }
    }
}

pub(crate) struct Guard {
    pub app: Arc<App>,
    /// The query parameters of each `METHOD /route`.
    pub parameters: HashMap<String, Vec<String>>,
}

pub(crate) async fn guard(
    State(guard): State<Arc<Guard>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (app, started) = (&guard.app, Instant::now());
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let path = matched.as_ref().map_or(NO_ROUTE, MatchedPath::as_str);
    // A made-up method must not become a label or a log field.
    let method = [
        Method::GET,
        Method::POST,
        Method::PUT,
        Method::PATCH,
        Method::DELETE,
    ]
    .into_iter()
    .find(|known| known == request.method());
    let route = format!("{} {path}", method.as_ref().map_or("OTHER", Method::as_str));

    let (mut who, access, protocol) = (None, Access::of(path), Protocol::of(request.uri().path()));
    let admitted = guard.admit(&mut request, &route, access, &mut who);
    let answered = match (admitted, &who) {
        (Ok(admitted), Some(token)) => {
            let app = app.clone();
            let token_id = token.id.clone();
            let check = Arc::new(move || app.service.check_still_valid(&token_id));
            let answer = |request| async { reword(protocol, next.run(request).await) };
            // The request counts until its answer has been taken, or a slow reader's answers would pile up.
            answer_while_valid(check, request, answer, admitted).await
        }
        (Ok(_), None) => Ok(reword(protocol, next.run(request).await)),
        (Err(refusal), _) => Err(refusal),
    };
    let mut response = answered
        .unwrap_or_else(|refusal| reword(protocol, ApiError::from(refusal).into_response()));
    response.headers_mut().insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    response
        .headers_mut()
        .insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));

    let (status, code) = (
        response.status().as_u16(),
        response.extensions().get::<Code>().copied(),
    );
    app.metrics
        .count_request(&route, status, started.elapsed(), code);
    if access != Access::Open {
        let (tenant, ms) = (
            who.as_ref().map(|who| &*who.tenant),
            started.elapsed().as_millis() as u64,
        );
        tracing::info!(
            route,
            status,
            tenant,
            code = code.map(Code::name),
            ms,
            "request"
        );
        if let Some(code) = code {
            app.record_refusal(who, route, code).await;
        }
    }
    response
}

impl App {
    pub(crate) async fn record_refusal(
        self: &Arc<Self>,
        who: Option<Token>,
        route: String,
        code: Code,
    ) {
        if code != Code::AuditUnavailable
            && let Some(skipped) = self.service.refusal_is_due(who.as_ref())
        {
            let record = move |app: &App| {
                app.service
                    .record_refusal(who.as_ref(), &route, code, skipped);
                Ok(())
            };
            // The refusal stands whether or not it could be recorded.
            drop(self.blocking(record).await);
        }
    }
}

impl Guard {
    fn admit(
        &self,
        request: &mut Request,
        route: &str,
        access: Access,
        who: &mut Option<Token>,
    ) -> Result<Option<(Permit, Option<Busy>)>, Error> {
        // The parser's own limit is looser than this by as much as one read brings.
        let header_bytes = request
            .headers()
            .iter()
            .map(|(name, value)| name.as_str().len() + value.len());
        if header_bytes.sum::<usize>() > MAX_HEADER_BYTES {
            return Err(Error::new(
                Code::TooLarge,
                "the headers are over 64K",
                "send less in them",
            ));
        }
        if access == Access::Open {
            return Ok(None);
        }
        let token = who.insert(self.app.service.authenticate(bearer(request.headers())?)?);
        let permit = self.app.service.admit(token)?;
        if let Access::Role(needed) = access
            && ![needed, Role::Admin].contains(&token.role)
        {
            let message = format!(
                "this route needs the role `{needed}`, and the token has `{}`",
                token.role
            );
            return Err(Error::new(
                Code::Denied,
                message,
                format!("use a token made with --role {needed}"),
            ));
        }
        self.parameters
            .get(route)
            .map(|known| Query::of(request.uri()).check(known))
            .transpose()?;
        request.extensions_mut().insert(token.clone());
        Ok(Some((
            permit,
            request.extensions().get().map(Connection::mark_busy),
        )))
    }
}

fn bearer(headers: &HeaderMap) -> Result<&str, Error> {
    let given = headers
        .get(header::AUTHORIZATION)
        .into_iter()
        .flat_map(HeaderValue::to_str);
    let mut given = given
        .filter_map(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    given.next().map(|(_, token)| token.trim()).ok_or_else(|| {
        let remedy =
            "send `Authorization: Bearer TOKEN`; the operator makes one with `shutfast token create`";
        Error::new(Code::Unauthorized, "the request has no token", remedy)
    })
}
