//! Lists. The API searches, sorts and pages them, so a page costs the same however long its list is.

use axum::http::StatusCode;
use maud::{Markup, html};
use serde_json::Value;

use super::link::Link;
use super::page_request::PageRequest;
use super::widgets::{items, live, text, whole};
use crate::management::Result;
use crate::management::format::amount;

const PAGE_SIZE: u64 = 50;

#[derive(Clone, Copy)]
pub(crate) struct Column {
    title: &'static str,
    /// The field that it sorts by. Empty if it does not.
    field: &'static str,
    cell: Cell,
    is_number: bool,
    /// Whether it is left out on a narrow screen, and when it has nothing to say.
    is_minor: bool,
}

type Cell = fn(&PageRequest, &Value) -> Markup;

/// A list of the API.
pub(crate) struct Table<'a> {
    /// In the plural.
    pub(crate) noun: &'a str,
    pub(crate) source: Link,
    pub(crate) columns: &'a [Column],
}

impl Column {
    /// It is shown only where there is more than one.
    pub(crate) const VHOST: Self =
        Self::text("Vhost", "vhost", |_, row| html! { (text(&row["vhost"])) }).minor();

    /// It is shown only in a cluster.
    pub(crate) const NODE: Self = Self::text(
        "Node",
        "node",
        |visit, row| html! { @if !visit.nodes.is_lone() { (text(&row["node"])) } },
    )
    .minor();

    pub(crate) const fn text(title: &'static str, field: &'static str, cell: Cell) -> Self {
        Self {
            title,
            field,
            cell,
            is_number: false,
            is_minor: false,
        }
    }

    pub(crate) const fn number(title: &'static str, field: &'static str, cell: Cell) -> Self {
        Self {
            is_number: true,
            ..Self::text(title, field, cell)
        }
    }

    pub(crate) const fn minor(self) -> Self {
        Self {
            is_minor: true,
            ..self
        }
    }
}

impl Table<'_> {
    /// As the whole of a page, with a search. `in_vhost` is the list's route for one vhost, if it has one.
    pub(crate) async fn searchable(
        mut self,
        visit: &PageRequest,
        in_vhost: Option<&str>,
    ) -> Result<Markup> {
        let vhost = visit.query("vhost");
        if let Some(template) = in_vhost.filter(|_| !vhost.is_empty()) {
            self.source = Link::api(template, &[vhost]);
        }
        self.source = self.source.with("name", visit.query("q").trim());
        let vhosts: Vec<_> = visit.vhosts().map(|vhost| &*vhost.name).collect();
        let table = self.render(visit, "").await?;
        let prompt = match self.noun {
            "bindings" => "Search by destination",
            "connections" | "channels" => "Search by address",
            "consumers" => "Search by tag",
            _ => "Search by name",
        };
        Ok(html! {
            form.search role="search" action=(Link::to(visit.route.path)) {
                input type="search" name="q" value=(visit.query("q")) placeholder=(prompt) aria-label=(prompt)
                    aria-keyshortcuts="/" autocomplete="off" autocapitalize="off" spellcheck="false";
                @if in_vhost.is_some() && vhosts.len() > 1 {
                    select name="vhost" aria-label="In vhost" {
                        option value="" { "All vhosts" }
                        @for name in vhosts { option value=(name) selected[name == vhost] { (name) } }
                    }
                }
                noscript { button { "Search" } }
            }
            (live("list", html! { .card { (table) } }))
        })
    }

    /// As one of several on a page. Each has its own order and page in the URL.
    pub(crate) async fn embedded(self, visit: &PageRequest) -> Result<Markup> {
        self.render(visit, &format!("{}-", self.noun.replace(' ', "-")))
            .await
    }

    async fn render(&self, visit: &PageRequest, prefix: &str) -> Result<Markup> {
        let [sort_key, page_key] = ["sort", "page"].map(|name| format!("{prefix}{name}"));
        let order = visit.query(&sort_key);
        let (field, is_reversed) = order
            .strip_prefix('-')
            .map_or((order, false), |field| (field, true));
        let source = self
            .source
            .clone()
            .with("page_size", PAGE_SIZE)
            .with("sort", field)
            .with("sort_reverse", is_reversed);
        let wanted = visit.query(&page_key).parse().unwrap_or(1_u64);
        let page = match visit.api.get(&source.clone().with("page", wanted)).await {
            // The list may have become shorter.
            Err(error) if wanted != 1 && error.status == StatusCode::BAD_REQUEST => {
                visit.api.get(&source.with("page", 1)).await?
            }
            page => page?,
        };
        let heading = |column: &Column| {
            let is_sorted = column.field == field;
            let descends = if is_sorted {
                !is_reversed
            } else {
                column.is_number
            };
            let order = format!("{}{}", if descends { "-" } else { "" }, column.field);
            let sorted = is_sorted.then_some(if is_reversed {
                "descending"
            } else {
                "ascending"
            });
            (!column.field.is_empty()).then(|| {
                (
                    visit.here().with(&sort_key, order).with(&page_key, ""),
                    sorted,
                )
            })
        };
        Ok(html! {
            @if whole(&page["filtered_count"]) > 0 {
                (grid(visit, self.columns, items(&page["items"]), heading))
                @if prefix.is_empty() || whole(&page["page_count"]) > 1 { (pager(visit, &page, &page_key)) }
            } @else if whole(&page["total_count"]) > 0 {
                p.empty { "No " (self.noun) " match." }
            } @else {
                p.empty { "No " (self.noun) "." }
            }
        })
    }
}

/// Rows that are already at hand.
pub(crate) fn rows(visit: &PageRequest, columns: &[Column], rows: &[Value]) -> Markup {
    if rows.is_empty() {
        return html! { p.empty { "None." } };
    }
    let shown = &rows[..rows.len().min(PAGE_SIZE as usize)];
    html! {
        (grid(visit, columns, shown, |_| None))
        @if rows.len() > shown.len() { p.empty { "And " (amount((rows.len() - shown.len()) as u64)) " more." } }
    }
}

/// `heading` gives the link that sorts by a column, and how the rows are sorted by it now.
fn grid(
    visit: &PageRequest,
    columns: &[Column],
    rows: &[Value],
    heading: impl Fn(&Column) -> Option<(Link, Option<&'static str>)>,
) -> Markup {
    let has_one_vhost = !visit.query("vhost").is_empty() || visit.catalog.vhosts().nth(1).is_none();
    let is_needless = |column: &Column| {
        column.is_minor
            && (column.title == Column::VHOST.title && has_one_vhost
                || rows
                    .iter()
                    .all(|row| (column.cell)(visit, row).0.is_empty()))
    };
    let columns: Vec<_> = columns
        .iter()
        .filter(|column| !is_needless(column))
        .collect();
    html! {
        .scroll { table {
            thead { tr {
                @for column in &columns {
                    @let (link, sorted) = heading(column).unzip();
                    th.number[column.is_number].minor[column.is_minor] scope="col" aria-sort=[sorted.flatten()] {
                        @if let Some(link) = link { (link.labelled(column.title)) } @else { (column.title) }
                    }
                }
            } }
            tbody {
                @for row in rows { tr {
                    @for column in &columns {
                        td.number[column.is_number].minor[column.is_minor] { ((column.cell)(visit, row)) }
                    }
                } }
            }
        } }
    }
}

fn pager(visit: &PageRequest, page: &Value, key: &str) -> Markup {
    let (number, last) = (whole(&page["page"]), whole(&page["page_count"]));
    let skipped = number.saturating_sub(1) * PAGE_SIZE;
    let steps = [
        ("First", 1),
        ("Previous", number.saturating_sub(1)),
        ("Next", number + 1),
        ("Last", last),
    ];
    let steps = steps
        .into_iter()
        .filter(|&(_, target)| target != number && (1..=last).contains(&target));
    html! {
        nav.pager aria-label="Pages" {
            span {
                (amount(skipped + 1)) "–" (amount(skipped + whole(&page["item_count"])))
                " of " (amount(whole(&page["filtered_count"])))
            }
            @for (label, target) in steps {
                a.button href=(visit.here().with(key, target)) { (label) }
            }
        }
    }
}
