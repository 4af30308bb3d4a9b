//! The middleware around every route but the console's. It checks a request's token, rate, role and
//! query, and then counts and logs its answer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use shutfast_api::{Code, Error};
use shutfast_policy::Role;
use shutfast_store::Token;

use crate::access::{NO_ROUTE, RouteAccess};
use crate::app::App;
use crate::compat::{self, Credentials};
use crate::connections::MAX_HEADER_BYTES;
use crate::error::ApiError;
use crate::query::Query;
use crate::revocation::{RequestSlot, answer_while_valid};

/// Any other method is counted as `OTHER`, so that a client cannot choose a label or a log field.
const KNOWN_METHODS: [Method; 5] = [
    Method::GET,
    Method::POST,
    Method::PUT,
    Method::PATCH,
    Method::DELETE,
];

pub(crate) struct RequestGuard {
    pub app: Arc<App>,
    /// The query parameters that each `METHOD /route` takes. A route that is absent takes any.
    pub query_parameters: HashMap<String, Vec<String>>,
}

pub(crate) async fn guard(
    State(guard): State<Arc<RequestGuard>>,
    mut request: Request,
    next: Next,
) -> Response {
    let app = &guard.app;
    let started = Instant::now();
    let matched = request.extensions().get::<MatchedPath>();
    let path = matched.map_or(NO_ROUTE, MatchedPath::as_str);
    let route = format!("{} {path}", method_label(request.method()));
    let access = RouteAccess::of(request.method().as_str(), path);
    let protocol = compat::protocol_of(request.uri().path());
    if let Some(protocol) = protocol {
        request.extensions_mut().insert(protocol);
    }

    let handler = |request| async { compat::reshape_error(protocol, next.run(request).await) };
    let mut who = None;
    let answered = match guard.authenticate(&mut request, access).await {
        Ok(Some(token)) => {
            who = Some(token.clone());
            guard.answer(token, &route, access, request, handler).await
        }
        Ok(None) => Ok(handler(request).await),
        Err(error) => Err(error),
    };
    let mut response = answered.unwrap_or_else(|error| {
        compat::reshape_error(protocol, ApiError::from(error).into_response())
    });
    let headers = response.headers_mut();
    headers.insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));

    let status = response.status().as_u16();
    let code = response.extensions().get::<Code>().copied();
    app.metrics
        .count_request(&route, status, started.elapsed(), code);
    if access != RouteAccess::Open {
        let tenant = who.as_ref().map(|who| &*who.tenant);
        let ms = started.elapsed().as_millis() as u64;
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

impl RequestGuard {
    /// Returns the request's token, or `None` if the route is open to all.
    async fn authenticate(
        &self,
        request: &mut Request,
        access: RouteAccess,
    ) -> Result<Option<Token>, Error> {
        check_header_size(request.headers())?;
        if access == RouteAccess::Open {
            return Ok(None);
        }
        let protocol = compat::protocol_of(request.uri().path());
        let in_url = match protocol.map(|protocol| protocol.credentials) {
            None | Some(Credentials::Bearer) => None,
            Some(Credentials::BearerOrUrl(find)) => find(request.uri()),
            Some(Credentials::Custom(find)) => return find(&self.app, request).await.map(Some),
        };
        let Some(secret) = bearer_token(request.headers()).or(in_url.as_deref()) else {
            let remedy = "send `Authorization: Bearer TOKEN`; the operator makes one with `shutfast token create`";
            return Err(Error::new(
                Code::Unauthorized,
                "the request has no token",
                remedy,
            ));
        };
        self.app.service.callers().authenticate(secret).map(Some)
    }

    /// Checks the rate, the role and the query, and runs the handler for as long as the token is valid.
    async fn answer<F: Future<Output = Response>>(
        &self,
        token: Token,
        route: &str,
        access: RouteAccess,
        mut request: Request,
        handler: impl FnOnce(Request) -> F,
    ) -> Result<Response, Error> {
        let quotas = self.app.service.quotas();
        let permit = match compat::protocol_of(request.uri().path()) {
            Some(protocol) if protocol.is_patient => quotas.admit_patient_request(&token)?,
            _ => quotas.admit_request(&token)?,
        };
        if let RouteAccess::Role(needed) = access {
            check_role(&token, needed)?;
        }
        if let Some(known) = self.query_parameters.get(route) {
            Query::of(request.uri()).check(known)?;
        }
        let slot = RequestSlot::new(permit, &request);
        let app = self.app.clone();
        let token_id = token.id.clone();
        let check = Arc::new(move || app.service.callers().check_still_valid(&token_id));
        request.extensions_mut().insert(token);
        answer_while_valid(check, request, handler, slot).await
    }
}

fn method_label(method: &Method) -> &str {
    if KNOWN_METHODS.contains(method) {
        method.as_str()
    } else {
        "OTHER"
    }
}

/// The parser's own limit is looser than this one, by as much as one read brings.
fn check_header_size(headers: &HeaderMap) -> Result<(), Error> {
    let sizes = headers
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len());
    if sizes.sum::<usize>() > MAX_HEADER_BYTES {
        return Err(Error::new(
            Code::TooLarge,
            "the headers are over 64K",
            "send less in them",
        ));
    }
    Ok(())
}

fn check_role(token: &Token, needed: Role) -> Result<(), Error> {
    if token.has_role(needed) {
        return Ok(());
    }
    Err(Error::new(
        Code::Denied,
        format!(
            "this route needs the role `{needed}`, and the token has `{}`",
            token.role
        ),
        format!("use a token made with --role {needed}"),
    ))
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    // A header that is not ASCII cannot hold a token.
    let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = value.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
