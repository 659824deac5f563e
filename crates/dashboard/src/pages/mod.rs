//! The dashboard's pages. Each fetches its data from the API and renders it.

mod forecast;
mod job;
mod jobs;
mod log;
mod overview;
mod plan;
mod teams;
mod timeline;

use std::str::FromStr;

use maud::{Markup, html};
use serde::Deserialize;
use sunward_client::Error;
use sunward_domain::{Duration, ParseError};
use sunward_protocol::api::{ApiError, ErrorCode};

use crate::components::{user_text, warning};
use crate::visitors::Visitor;

pub(crate) const SECTIONS: [(&str, &str); 6] = [
    ("/", "Overview"),
    ("/queue", "Queue"),
    ("/jobs", "Jobs"),
    ("/forecast", "Forecast"),
    ("/plan", "Plan"),
    ("/teams", "Teams"),
];

pub(crate) struct Page {
    pub title: String,
    pub body: Markup,
    pub refresh: Duration,
}

impl Page {
    fn new(title: impl Into<String>, body: Markup) -> Self {
        Self { title: title.into(), body, refresh: Duration::seconds(2) }
    }
}

/// The query parameters that a page's tabs and forms set.
#[derive(Deserialize)]
pub(crate) struct Params {
    region: Option<String>,
    state: Option<String>,
    by: Option<String>,
    id: Option<String>,
}

fn parse<T: FromStr<Err = ParseError>>(text: &str) -> Result<T, ApiError> {
    text.parse().map_err(|error| ErrorCode::InvalidRequest.because(error))
}

fn chosen<T: FromStr<Err = ParseError>>(text: &Option<String>) -> Result<Option<T>, ApiError> {
    text.as_deref().map(parse).transpose()
}

pub(crate) async fn at(path: &str, choices: &Params, visitor: &Visitor) -> Result<Page, Error> {
    let region = || chosen(&choices.region).map(|region| region.unwrap_or_else(|| visitor.region.clone()));
    match (path, path.strip_prefix("/jobs/").or(choices.id.as_deref())) {
        ("/", _) => overview::page(visitor).await,
        ("/queue", _) => jobs::queue(visitor).await,
        ("/forecast", _) => forecast::page(visitor, region()?).await,
        ("/plan", _) => plan::page(visitor, region()?).await,
        ("/teams", _) => teams::page(visitor, chosen(&choices.by)?).await,
        (_, Some(id)) => job::page(visitor, &parse(id)?).await,
        ("/jobs", None) => jobs::page(visitor, chosen(&choices.state)?).await,
        _ => Err(ErrorCode::NotFound.because("there is no such page").into()),
    }
}

pub(crate) fn error_page(error: &Error) -> Page {
    let title = if error.is_outage() { "Waiting for the region" } else { "Nothing to show" };
    let body = html! {
        h1 { (title) }
        (warning(user_text(&error.to_string())))
        @if error.is_outage() { p.muted { "Running jobs are not affected. This page reloads automatically." } }
    };
    Page::new(title, body)
}
