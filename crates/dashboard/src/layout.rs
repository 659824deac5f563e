//! The layout that surrounds every page: the HTML head, the navigation bar and the sign-in page.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use sunward_domain::text::plain;
use sunward_protocol::api::Caller;

use crate::pages::{Page, SECTIONS};
use crate::visitors::Visitor;

pub(crate) const STYLE: &str = include_str!("../assets/style.css");
pub(crate) const SCRIPT: &str = include_str!("../assets/live.js");
pub(crate) const ICON: &str = include_str!("../assets/icon.svg");

pub(crate) fn document(title: &str, head: &Markup, body: &Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (plain(title)) " · Sunward" }
                (head)
            }
            body { (body) }
        }
    }
}

pub(crate) fn brand() -> Markup {
    html! { span.brand { span aria-hidden="true" { (PreEscaped(ICON)) } "Sunward" } }
}

fn served_head() -> Markup {
    html! {
        link rel="icon" href="/icon.svg";
        link rel="stylesheet" href="/style.css";
    }
}

pub(crate) fn wrap_page(page: &Page, path: &str, visitor: &Visitor) -> Markup {
    let is_current = |section: &str| path == section || (section != "/" && path.starts_with(section));
    let body = html! {
        a.skip href="#main" { "Skip to the page" }
        header.top {
            (brand())
            nav aria-label="Sections" {
                @for (section, name) in SECTIONS {
                    a href=(section) aria-current=[is_current(section).then_some("page")] { (name) }
                }
            }
            span.who {
                @match &visitor.caller {
                    Caller::Member(member) => { (member.user) " of " (member.team) }
                    Caller::Operator(name) => { (name) ", all teams" }
                }
                " · via " (visitor.region)
            }
            button #live type="button" title="Pause or resume the updates" hidden { "Live" }
        }
        p #offline .warning role="status" hidden {}
        main #main tabindex="-1" data-refresh-ms=(page.refresh.millis()) { (page.body) }
        script src="/live.js" {}
    };
    document(&page.title, &served_head(), &body)
}

pub(crate) fn signed_out(has_tried: bool) -> Markup {
    let body = html! {
        header.top { (brand()) }
        main #main {
            h1 { "Sign in" }
            section.card {
                @if has_tried { p { "That link is not valid for this dashboard, or its login has changed." } }
                p { "Run " code { "sunward dashboard" } " and open the link that it prints." }
                p.muted { "For a dashboard that your team shares, add " code { "--link" } " and this page's address." }
            }
        }
    };
    document("Sign in", &served_head(), &body)
}
