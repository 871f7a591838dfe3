//! Shows a list as a table that can be searched, sorted and paged.
//!
//! Only the rows of the current page become JSON and markup. The search, the order and the page are
//! in the URL, so every view of a list can be linked to.

use axum::http::StatusCode;
use maud::{Markup, html};
use serde_json::Value;

use super::search;
use super::widgets::{live, text};
use crate::management::Result;
use crate::management::console::link::Link;
use crate::management::console::page_request::PageRequest;
use crate::management::documents::listing::{Paging, Selected, Selection};
use crate::management::documents::projection::Document;
use crate::management::format::amount;

const PAGE_SIZE: usize = 50;

#[derive(Clone, Copy)]
pub(crate) struct Column {
    title: &'static str,
    /// The path of the field that the column sorts by. Empty if it cannot be sorted.
    sort_field: &'static str,
    /// Further fields that its cells show, with commas. A search looks at these, and at the field that a
    /// text column sorts by.
    other_fields: &'static str,
    /// Whether it is left out on a lone node.
    needs_cluster: bool,
    cell: RenderCell,
    is_number: bool,
    /// A minor column is left out on a narrow screen, and whenever all its cells are empty.
    is_minor: bool,
}

/// Renders one cell from the JSON document of its row.
type RenderCell = fn(&PageRequest, &Value) -> Markup;

impl Column {
    /// Shown only where the rows can be from several vhosts.
    pub(crate) const VHOST: Self =
        Self::text("Vhost", "vhost", |_, row| html! { (text(&row["vhost"])) }).minor();

    pub(crate) const NODE: Self =
        Self::text("Node", "node", |_, row| html! { (text(&row["node"])) })
            .minor()
            .only_in_cluster();

    pub(crate) const fn text(
        title: &'static str,
        sort_field: &'static str,
        cell: RenderCell,
    ) -> Self {
        Self {
            title,
            sort_field,
            other_fields: "",
            needs_cluster: false,
            cell,
            is_number: false,
            is_minor: false,
        }
    }

    /// A column that is aligned to the right, and sorts the largest first.
    pub(crate) const fn number(
        title: &'static str,
        sort_field: &'static str,
        cell: RenderCell,
    ) -> Self {
        Self {
            is_number: true,
            ..Self::text(title, sort_field, cell)
        }
    }

    pub(crate) const fn minor(self) -> Self {
        Self {
            is_minor: true,
            ..self
        }
    }

    pub(crate) const fn also_showing(self, other_fields: &'static str) -> Self {
        Self {
            other_fields,
            ..self
        }
    }

    pub(crate) const fn only_in_cluster(self) -> Self {
        Self {
            needs_cluster: true,
            ..self
        }
    }
}

pub(crate) struct Table<'a> {
    /// What the rows are, in the plural.
    noun: &'a str,
    columns: &'a [Column],
    offers_vhost_choice: bool,
}

impl<'a> Table<'a> {
    pub(crate) fn new(noun: &'a str, columns: &'a [Column]) -> Self {
        Self {
            noun,
            columns,
            offers_vhost_choice: false,
        }
    }

    /// Adds a choice of vhost to the search. The page must narrow its items by the query's `vhost`.
    pub(crate) fn with_vhost_choice(self) -> Self {
        Self {
            offers_vhost_choice: true,
            ..self
        }
    }

    /// Renders the table as the main part of a page, under a search form.
    pub(crate) fn searchable<'i, T: Document>(
        &self,
        request: &PageRequest,
        items: impl IntoIterator<Item = &'i T>,
    ) -> Result<Markup> {
        let view = View::of(request, "");
        let items: Vec<&T> = items.into_iter().collect();
        let total_count = items.len();
        let found = search::filter(
            request,
            request.query("q").trim(),
            &self.searched_fields(request),
            items,
        )?;
        let mut selected = view.select(request, found)?;
        selected.rows.total_count = total_count;
        let table = self.render(request, &view, &selected, Pager::Always);
        Ok(html! {
            (self.search_form(request))
            (live("list", html! { .card { (table) } }))
        })
    }

    /// Renders the table as one of several on a page, each with its own order and page in the URL.
    pub(crate) fn embedded<'i, T: Document>(
        &self,
        request: &PageRequest,
        items: impl IntoIterator<Item = &'i T>,
    ) -> Result<Markup> {
        let view = View::of(request, &format!("{}-", self.noun.replace(' ', "-")));
        let selected = view.select(request, items)?;
        Ok(self.render(request, &view, &selected, Pager::IfSeveralPages))
    }

    fn searched_fields(&self, request: &PageRequest) -> String {
        let is_searched = |column: &&Column| !column.is_number && is_possible(request, column);
        let columns = self.columns.iter().filter(is_searched);
        let fields: Vec<_> = columns
            .flat_map(|column| [column.sort_field, column.other_fields])
            .collect();
        fields.join(",")
    }

    fn search_form(&self, request: &PageRequest) -> Markup {
        let prompt = "Search, or type a pattern";
        let vhosts: Vec<_> = request.vhosts().map(|vhost| &*vhost.name).collect();
        let chosen = request.query("vhost");
        html! {
            form.search role="search" action=(Link::to(request.path())) {
                input type="search" name="q" value=(request.query("q")) placeholder=(prompt)
                    aria-label=(prompt) aria-keyshortcuts="/" autocomplete="off"
                    autocapitalize="off" spellcheck="false";
                @if self.offers_vhost_choice && vhosts.len() > 1 {
                    select name="vhost" aria-label="In vhost" {
                        option value="" { "All vhosts" }
                        @for name in vhosts {
                            option value=(name) selected[name == chosen] { (name) }
                        }
                    }
                }
                noscript { button { "Search" } }
            }
        }
    }

    fn render(
        &self,
        request: &PageRequest,
        view: &View,
        page: &PageOfRows,
        pager: Pager,
    ) -> Markup {
        let rows = &page.rows;
        html! {
            @if rows.filtered_count > 0 {
                (grid(request, self.columns, &rows.items, Some(view)))
                @if pager == Pager::Always || rows.page_count > 1 {
                    (pager_links(request, &view.page_parameter, page))
                }
            } @else if rows.total_count > 0 {
                p.empty { "No " (self.noun) " match." }
            } @else {
                p.empty { "No " (self.noun) "." }
            }
        }
    }
}

/// When a table shows its pager.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pager {
    Always,
    IfSeveralPages,
}

/// The order and the page that the URL asks of one table.
struct View<'a> {
    sort_parameter: String,
    page_parameter: String,
    sort_field: &'a str,
    is_descending: bool,
    page: usize,
}

struct PageOfRows {
    number: usize,
    rows: Selected<Value>,
}

impl<'a> View<'a> {
    /// Reads the parameters `{prefix}sort` and `{prefix}page`. A `-` before the field to sort by
    /// makes the order descending.
    fn of(request: &'a PageRequest, prefix: &str) -> Self {
        let sort_parameter = format!("{prefix}sort");
        let page_parameter = format!("{prefix}page");
        let order = request.query(&sort_parameter);
        Self {
            sort_field: order.strip_prefix('-').unwrap_or(order),
            is_descending: order.starts_with('-'),
            page: request.query(&page_parameter).parse().unwrap_or(1),
            sort_parameter,
            page_parameter,
        }
    }

    fn select<'i, T: Document>(
        &self,
        request: &PageRequest,
        items: impl IntoIterator<Item = &'i T>,
    ) -> Result<PageOfRows> {
        let items: Vec<&T> = items.into_iter().collect();
        match self.select_page(request, items.clone(), self.page) {
            // The list may have become shorter since the link to this page was made.
            Err(error) if self.page != 1 && error.status == StatusCode::BAD_REQUEST => {
                self.select_page(request, items, 1)
            }
            result => result,
        }
    }

    fn select_page<T: Document>(
        &self,
        request: &PageRequest,
        items: Vec<&T>,
        page: usize,
    ) -> Result<PageOfRows> {
        let selection = Selection {
            name: "",
            use_regex: false,
            sort: self.sort_field,
            sort_reverse: self.is_descending,
            paging: Some(Paging {
                page,
                page_size: PAGE_SIZE,
            }),
        };
        let selected = selection.apply::<T, _>(request, items)?;
        let documents = selected.items.iter().map(|item| item.to_full_json(request));
        let rows = Selected {
            items: documents.collect(),
            total_count: selected.total_count,
            filtered_count: selected.filtered_count,
            page_count: selected.page_count,
        };
        Ok(PageOfRows { number: page, rows })
    }

    /// The link that sorts by a column, or reverses the order if the rows are sorted by it already.
    fn sort_link(&self, request: &PageRequest, column: &Column) -> Link {
        let descends = if column.sort_field == self.sort_field {
            !self.is_descending
        } else {
            column.is_number
        };
        let sign = if descends { "-" } else { "" };
        let order = format!("{sign}{}", column.sort_field);
        let link = request.here().with(&self.sort_parameter, order);
        link.with(&self.page_parameter, "")
    }

    /// The value of a column's `aria-sort`.
    fn order_of(&self, column: &Column) -> Option<&'static str> {
        if column.sort_field != self.sort_field {
            None
        } else if self.is_descending {
            Some("descending")
        } else {
            Some("ascending")
        }
    }
}

/// A table of rows that are already JSON. It shows the first page only, and cannot be sorted.
pub(crate) fn rows(request: &PageRequest, columns: &[Column], rows: &[Value]) -> Markup {
    if rows.is_empty() {
        return html! { p.empty { "None." } };
    }
    let shown = &rows[..rows.len().min(PAGE_SIZE)];
    let hidden_count = (rows.len() - shown.len()) as u64;
    html! {
        (grid(request, columns, shown, None))
        @if hidden_count > 0 { p.empty { "And " (amount(hidden_count)) " more." } }
    }
}

/// Without a `view`, no heading is a link.
fn grid(request: &PageRequest, columns: &[Column], rows: &[Value], view: Option<&View>) -> Markup {
    let columns: Vec<_> = columns
        .iter()
        .filter(|column| is_worth_showing(request, column, rows))
        .collect();
    html! {
        .scroll { table {
            thead { tr { @for column in &columns { (heading(request, column, view)) } } }
            tbody {
                @for row in rows { tr {
                    @for column in &columns {
                        td.number[column.is_number].minor[column.is_minor] {
                            ((column.cell)(request, row))
                        }
                    }
                } }
            }
        } }
    }
}

/// Whether the column can say anything on this page, whatever the rows are.
fn is_possible(request: &PageRequest, column: &Column) -> bool {
    let is_about_one_vhost =
        request.optional_query("vhost").is_some() || request.catalog.vhosts().nth(1).is_none();
    let repeats_vhost =
        column.is_minor && column.title == Column::VHOST.title && is_about_one_vhost;
    let lacks_cluster = column.needs_cluster && request.nodes.is_lone();
    !repeats_vhost && !lacks_cluster
}

fn is_worth_showing(request: &PageRequest, column: &Column, rows: &[Value]) -> bool {
    let has_content = |row| !(column.cell)(request, row).0.is_empty();
    is_possible(request, column) && (!column.is_minor || rows.iter().any(has_content))
}

fn heading(request: &PageRequest, column: &Column, view: Option<&View>) -> Markup {
    let view = view.filter(|_| !column.sort_field.is_empty());
    let order = view.and_then(|view| view.order_of(column));
    html! {
        th.number[column.is_number].minor[column.is_minor] scope="col" aria-sort=[order] {
            @if let Some(view) = view {
                (view.sort_link(request, column).labelled(column.title))
            } @else {
                (column.title)
            }
        }
    }
}

fn pager_links(request: &PageRequest, page_parameter: &str, page: &PageOfRows) -> Markup {
    let current = page.number;
    let last = page.rows.page_count;
    let skipped_count = (current - 1) * PAGE_SIZE;
    let first_row = skipped_count as u64 + 1;
    let last_row = (skipped_count + page.rows.items.len()) as u64;
    let links = [
        ("First", 1),
        ("Previous", current - 1),
        ("Next", current + 1),
        ("Last", last),
    ];
    html! {
        nav.pager aria-label="Pages" {
            span {
                (amount(first_row)) "–" (amount(last_row))
                " of " (amount(page.rows.filtered_count as u64))
            }
            @for (label, target) in links {
                @if target != current && (1..=last).contains(&target) {
                    a.button href=(request.here().with(page_parameter, target)) { (label) }
                }
            }
        }
    }
}
