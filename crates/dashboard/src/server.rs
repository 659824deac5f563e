//! The HTTP server: sign-in, routes and security headers. Every request is read-only.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde::Deserialize;
use sunward_client::Error;
use sunward_protocol::api::ErrorCode;
use tokio::net::TcpListener;

use crate::layout::{self, ICON, SCRIPT, STYLE};
use crate::pages::{self, Params};
use crate::visitors::Visitors;

const SECURITY_HEADERS: [(header::HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

struct Dashboard {
    visitors: Visitors,
    /// The name of the session cookie. It includes the port, because browsers share cookies between
    /// the ports of a host.
    cookie: String,
}

#[derive(Deserialize)]
struct SignIn {
    token: Option<String>,
}

/// Serves the dashboard until the future is dropped. `clients` lists the client files, or folders
/// of them, whose users may sign in.
pub async fn serve(listener: TcpListener, clients: Vec<PathBuf>) -> std::io::Result<()> {
    let cookie = format!("sunward-{}", listener.local_addr()?.port());
    let asset = |kind: &'static str, content: &'static str| get(([(header::CONTENT_TYPE, kind)], content));
    let routes = Router::new()
        .route("/style.css", asset("text/css; charset=utf-8", STYLE))
        .route("/live.js", asset("text/javascript; charset=utf-8", SCRIPT))
        .route("/icon.svg", asset("image/svg+xml", ICON))
        .fallback_service(
            get(page).with_state(Arc::new(Dashboard { visitors: Visitors::new(clients), cookie })),
        )
        .layer(axum::middleware::map_response(async |response: Response| (SECURITY_HEADERS, response)));
    axum::serve(listener, routes).await
}

async fn page(
    State(dashboard): State<Arc<Dashboard>>,
    Query(SignIn { token: offered }): Query<SignIn>,
    Query(choices): Query<Params>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let token = offered.as_deref().or_else(|| cookie(&headers, &dashboard.cookie)).unwrap_or_default();
    let Some(visitor) = dashboard.visitors.with_token(token).await else {
        return (StatusCode::UNAUTHORIZED, layout::signed_out(!token.is_empty())).into_response();
    };
    let (status, page) = match pages::at(uri.path(), &choices, &visitor).await {
        Ok(page) => (StatusCode::OK, page),
        Err(error) => (status_of(&error), pages::error_page(&error)),
    };
    let mut response = (status, layout::wrap_page(&page, uri.path(), &visitor)).into_response();
    if offered.is_some() {
        let is_https = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
        let secure = if is_https { "; Secure" } else { "" };
        let cookie = format!("{}={token}; Path=/; HttpOnly; SameSite=Lax{secure}", dashboard.cookie);
        response
            .headers_mut()
            .insert(header::SET_COOKIE, HeaderValue::try_from(cookie).expect("a token is hex"));
    }
    response
}

fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let lines = headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(';')).find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

fn status_of(error: &Error) -> StatusCode {
    match error {
        Error::Api(error) if error.code == ErrorCode::NotFound => StatusCode::NOT_FOUND,
        Error::Api(error) if error.code == ErrorCode::InvalidRequest => StatusCode::BAD_REQUEST,
        Error::Refused { .. } => StatusCode::FORBIDDEN,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}
