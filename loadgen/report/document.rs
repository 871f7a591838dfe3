//! A report's content, and its forms as text, Markdown and a web page that needs no other file.

use maud::{DOCTYPE, PreEscaped, html};

use super::{Chart, Trend};

const STYLE: &str = "
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { font-size: 1.4rem }
p { margin: .3rem 0; overflow-wrap: anywhere }
.problem { border-left: 4px solid #c2410c; background: #fff7ed; padding: .4rem .8rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; margin: 1.2rem 0; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #d8dee4 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
svg { display: block; max-width: 100%; height: auto; margin: 1.5rem 0 }
";

#[derive(Default)]
pub struct Document {
    pub title: String,
    /// What was run.
    pub preface: Vec<String>,
    pub tables: Vec<Table>,
    pub notes: Vec<String>,
    /// Warnings and errors.
    pub problems: Vec<String>,
    pub charts: Vec<Chart>,
    pub trends: Vec<Trend>,
}

/// The first column names each row, and the others hold numbers.
pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Document {
    /// Without the problems, which belong on standard error.
    pub fn to_text(&self) -> String {
        let head = [std::slice::from_ref(&self.title), &self.preface]
            .concat()
            .join("\n");
        let trends = Trend::table(&self.trends);
        let tables = self
            .tables
            .iter()
            .chain(&trends)
            .map(|table| table.lines(str::to_owned, "  ").join("\n"));
        paragraphs(
            [head]
                .into_iter()
                .chain(tables)
                .chain([self.notes.join("\n")]),
        )
    }

    pub fn to_markdown(&self) -> String {
        let trends = Trend::table(&self.trends);
        let tables = self.tables.iter().chain(&trends).map(|table| {
            let mut lines = table.lines(escape_markdown, " | ");
            lines.insert(1, format!("---{}", " | --:".repeat(table.header.len() - 1)));
            lines
                .iter()
                .map(|line| format!("| {line} |"))
                .collect::<Vec<_>>()
                .join("\n")
        });
        let remarks = self.preface.iter().chain(&self.notes).chain(&self.problems);
        let list = remarks
            .map(|line| format!("- {}", escape_markdown(line)))
            .collect::<Vec<_>>()
            .join("\n");
        let title = format!("## {}", escape_markdown(&self.title));
        paragraphs([title].into_iter().chain(tables).chain([list]))
    }

    pub fn to_html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { (self.title) }
                    @for line in &self.preface { p { (line) } }
                    @for problem in &self.problems { p.problem { (problem) } }
                    @for table in &self.tables {
                        .scroll { table {
                            thead { tr { @for cell in &table.header { th { (cell) } } } }
                            tbody { @for row in &table.rows { tr { @for cell in row { td { (cell) } } } } }
                        } }
                    }
                    @for line in &self.notes { p { (line) } }
                    @for chart in &self.charts { (chart.to_svg()) }
                    @for trend in &self.trends { (trend.to_chart().to_svg()) }
                }
            }
        };
        page.into_string()
    }
}

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            header: header.into_iter().map(Into::into).collect(),
            rows: Vec::new(),
        }
    }

    pub fn push(&mut self, name: &str, cells: impl IntoIterator<Item = String>) {
        let row: Vec<_> = [name.to_owned()].into_iter().chain(cells).collect();
        debug_assert_eq!(row.len(), self.header.len());
        self.rows.push(row);
    }

    fn lines(&self, escape: fn(&str) -> String, separator: &str) -> Vec<String> {
        let rows = std::iter::once(&self.header).chain(&self.rows);
        let rows: Vec<Vec<_>> = rows
            .map(|row| row.iter().map(|cell| escape(cell)).collect())
            .collect();
        let width = |column: usize| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.header.len()).map(width).collect();
        let pad = |(column, cell): (usize, &String)| match (column, widths[column]) {
            (0, width) => format!("{cell:<width$}"),
            (_, width) => format!("{cell:>width$}"),
        };
        rows.iter()
            .map(|row| {
                row.iter()
                    .enumerate()
                    .map(pad)
                    .collect::<Vec<_>>()
                    .join(separator)
            })
            .collect()
    }
}

fn paragraphs(parts: impl Iterator<Item = String>) -> String {
    parts
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
        + "\n"
}

/// Keeps text on one line, and from becoming markup.
fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.replace(char::is_control, " ").trim().chars() {
        if "\\|*_`<>[]&~#$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    if let Some((first_word, _)) = escaped.split_once(' ') {
        let after_digits = first_word.trim_start_matches(|c: char| c.is_ascii_digit());
        let starts_list = matches!(first_word, "-" | "+") || matches!(after_digits, "." | ")");
        if starts_list {
            escaped.insert(first_word.len() - 1, '\\');
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::escape_markdown;

    #[test]
    fn text_cannot_become_markup_in_markdown() {
        for (text, escaped) in [
            ("a|b\n# <i>[c]", r"a\|b \# \<i\>\[c\]"),
            ("    - a", r"\- a"),
            ("12. a", r"12\. a"),
            ("1.2 ms", "1.2 ms"),
        ] {
            assert_eq!(escape_markdown(text), escaped);
        }
    }
}
