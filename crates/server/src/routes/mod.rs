//! Every route, and the OpenAPI document that is generated from them.

mod approvals;
mod events;
mod files;
mod operations;
mod runs;
mod sandboxes;

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router, middleware};
use shutfast_api::{Cause, Code, Error};
use shutfast_service::{Executed, PendingRun};
use shutfast_store::Token;
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use crate::App;
use crate::body::{Json, stored};
use crate::error::ApiError;
use crate::guard::{Access, Guard, guard};

type Routes = OpenApiRouter<Arc<App>>;
type Shared = axum::extract::State<Arc<App>>;
/// Put there by the guard.
type Who = Extension<Token>;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "shutfast",
        description = "The sandbox for code that AI agents write."
    ),
    components(schemas(ApiError))
)]
struct Description;

pub(crate) fn router(app: &Arc<App>) -> Router {
    let all = [
        runs::routes(),
        sandboxes::routes(),
        files::routes(),
        approvals::routes(),
        operations::routes(),
    ];
    let described = Routes::with_openapi(<Description as utoipa::OpenApi>::openapi());
    let (router, mut document) = all
        .into_iter()
        .fold(described, Routes::merge)
        .split_for_parts();
    let parameters = complete(&mut document);
    let document = operations::Document(
        document
            .to_json()
            .expect("the document is plain data")
            .into(),
    );
    let refuse = |code, message| async move {
        ApiError::from(
            Error::new(code, message, "/openapi.json lists the routes")
                .caused_by(Cause::SchemaMismatch),
        )
    };
    router
        .merge(crate::compat::routes())
        .fallback(move || refuse(Code::NotFound, "there is no such route"))
        .method_not_allowed_fallback(move || {
            refuse(
                Code::MethodNotAllowed,
                "this route does not take that method",
            )
        })
        .layer(Extension(document))
        .layer(middleware::from_fn_with_state(
            Arc::new(Guard {
                app: app.clone(),
                parameters,
            }),
            guard,
        ))
        .with_state(app.clone())
}

/// Adds what all routes share, and returns each one's query parameters.
fn complete(document: &mut OpenApi) -> HashMap<String, Vec<String>> {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", bearer);
    let error = Content::new(Some(Ref::from_schema_name("ApiError")));
    let error = ResponseBuilder::new()
        .description("A refusal or failure")
        .content("application/json", error)
        .build();
    let mut parameters = HashMap::new();
    for (path, item) in &mut document.paths.paths {
        let methods = [
            ("GET", &mut item.get),
            ("POST", &mut item.post),
            ("PUT", &mut item.put),
            ("DELETE", &mut item.delete),
        ];
        for (method, operation) in methods {
            let Some(operation) = operation else { continue };
            operation.tags = None;
            operation
                .responses
                .responses
                .insert("default".into(), error.clone().into());
            if Access::of(path) != Access::Open {
                operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
            }
            let in_query = operation
                .parameters
                .iter()
                .flatten()
                .filter_map(|parameter| match parameter {
                    RefOr::T(parameter) if parameter.parameter_in == ParameterIn::Query => {
                        Some(parameter.name.clone())
                    }
                    _ => None,
                });
            parameters.insert(format!("{method} {path}"), in_query.collect());
        }
    }
    parameters
}

/// A route's `{id}`, and whatever follows it.
pub(crate) struct Ids(pub String, pub Option<String>);

impl<S: Send + Sync> FromRequestParts<S> for Ids {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let malformed = || Error::new(Code::NotFound, "the id is not text", "check the URL");
        let given = RawPathParams::from_request_parts(request, state)
            .await
            .map_err(|_| malformed())?;
        let mut values = given.iter().map(|(_, value)| value.to_owned());
        Ok(Self(values.next().ok_or_else(malformed)?, values.next()))
    }
}

fn respond(executed: Executed) -> Response {
    match executed {
        Executed::Ended(ended) => stored(ended.answer),
        Executed::Waiting(approval) => (
            StatusCode::ACCEPTED,
            Json(PendingRun::waiting_for(&approval)),
        )
            .into_response(),
    }
}
