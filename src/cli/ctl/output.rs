//! What a verb returns, and its forms as text, JSON and CSV. Clients choose the names that are
//! shown, so in text a name must never be able to add a row, a column or a terminal escape code.

use std::borrow::Cow;

use serde_json::{Value, json};

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Formatter {
    #[default]
    Table,
    PrettyTable,
    Json,
    Csv,
}

impl Formatter {
    pub(crate) fn is_for_people(self) -> bool {
        matches!(self, Formatter::Table | Formatter::PrettyTable)
    }
}

pub(crate) enum Output {
    /// The verb only changed something.
    Nothing,
    /// Lines for a person, and the same facts for a program.
    Report {
        lines: Vec<String>,
        json: Value,
    },
    Table(Table),
    /// A file's contents, which no formatter changes.
    Verbatim(Vec<u8>),
}

impl Output {
    pub(crate) fn sentence(sentence: impl Into<String>) -> Output {
        let sentence = sentence.into();
        Output::Report {
            json: json!({ "result": "ok", "message": sentence }),
            lines: vec![sentence],
        }
    }

    /// A row for each object of `list`.
    pub(crate) fn table(list: &Value, columns: &[Column]) -> Output {
        Output::Table(Table::new(list, columns))
    }

    /// As [`table`](Self::table), but with borders by default.
    pub(crate) fn bordered_table(list: &Value, columns: &[Column]) -> Output {
        Output::Table(Table {
            has_borders: true,
            ..Table::new(list, columns)
        })
    }

    pub(crate) fn render(self, formatter: Formatter, with_header: bool) -> Vec<u8> {
        let lines = match (self, formatter) {
            (Output::Verbatim(bytes), _) => return bytes,
            (Output::Nothing, Formatter::Json) => vec![json!({ "result": "ok" }).to_string()],
            (Output::Nothing, _) => Vec::new(),
            (Output::Report { json, .. }, Formatter::Json) => vec![json.to_string()],
            (Output::Report { lines, .. }, _) => lines
                .iter()
                .map(|line| one_line(line).into_owned())
                .collect(),
            (Output::Table(table), Formatter::Json) => table.json(),
            (Output::Table(table), _) if table.rows.is_empty() => Vec::new(),
            (Output::Table(table), Formatter::Csv) => return table.csv(with_header),
            (Output::Table(table), Formatter::PrettyTable) => table.bordered(),
            (Output::Table(table), Formatter::Table) if table.has_borders => table.bordered(),
            (Output::Table(table), Formatter::Table) => table.tab_separated(with_header),
        };
        let mut text = String::new();
        for line in lines {
            text += &line;
            text.push('\n');
        }
        text.into_bytes()
    }
}

/// One column of a table: its heading, and where the API has it.
#[derive(Clone, Copy)]
pub(crate) struct Column {
    pub(crate) name: &'static str,
    /// Dots lead into nested objects.
    field: &'static str,
    style: Style,
}

#[derive(Clone, Copy)]
pub(crate) enum Style {
    Plain,
    /// `[a, b]`
    List,
    /// `[{"x-queue-type","quorum"}]`
    Arguments,
    /// JSON text, which `--formatter json` then shows as a string.
    JsonText,
    /// The same text in every row, for a column that the API has no field for.
    Constant(&'static str),
}

pub(crate) const fn column(name: &'static str) -> Column {
    Column {
        name,
        field: name,
        style: Style::Plain,
    }
}

impl Column {
    /// Reads the column from a field of another name.
    pub(crate) const fn from(self, field: &'static str) -> Column {
        Column { field, ..self }
    }

    pub(crate) const fn styled(self, style: Style) -> Column {
        Column { style, ..self }
    }

    /// The top-level field that the API must send for this column.
    pub(crate) fn top_field(&self) -> &'static str {
        self.field
            .split_once('.')
            .map_or(self.field, |(top, _)| top)
    }

    fn read(&self, object: &Value) -> Value {
        let mut value = object;
        for key in self.field.split('.') {
            value = &value[key];
        }
        value.clone()
    }
}

pub(crate) struct Table {
    columns: Vec<Column>,
    rows: Vec<Vec<Value>>,
    has_borders: bool,
}

impl Table {
    fn new(list: &Value, columns: &[Column]) -> Table {
        let rows = items(list)
            .iter()
            .map(|item| columns.iter().map(|column| column.read(item)).collect())
            .collect();
        Table {
            columns: columns.to_vec(),
            rows,
            has_borders: false,
        }
    }

    fn text_rows(&self, with_header: bool) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        if with_header {
            let headings = self.columns.iter().map(|column| column.name.to_owned());
            rows.push(headings.collect());
        }
        for row in &self.rows {
            let cells = self.columns.iter().zip(row);
            rows.push(
                cells
                    .map(|(column, cell)| column.style.text(cell))
                    .collect(),
            );
        }
        rows
    }

    fn escaped_rows(&self, with_header: bool) -> Vec<Vec<String>> {
        let mut rows = self.text_rows(with_header);
        for cell in rows.iter_mut().flatten() {
            *cell = one_line(cell).into_owned();
        }
        rows
    }

    fn tab_separated(&self, with_header: bool) -> Vec<String> {
        let rows = self.escaped_rows(with_header);
        rows.iter().map(|row| row.join("\t")).collect()
    }

    /// A table with borders always has its header.
    fn bordered(&self) -> Vec<String> {
        let rows = self.escaped_rows(true);
        let mut widths = vec![0; self.columns.len()];
        for row in &rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        let border = |left: &str, middle: &str, right: &str| {
            let bars: Vec<String> = widths.iter().map(|width| "─".repeat(width + 2)).collect();
            format!("{left}{}{right}", bars.join(middle))
        };
        let line = |row: &Vec<String>| {
            let mut line = String::from("│");
            for (cell, width) in row.iter().zip(&widths) {
                let padding = " ".repeat(width - cell.chars().count());
                line += &format!(" {cell}{padding} │");
            }
            line
        };

        let mut lines = vec![border("┌", "┬", "┐"), line(&rows[0]), border("├", "┼", "┤")];
        lines.extend(rows[1..].iter().map(line));
        lines.push(border("└", "┴", "┘"));
        lines
    }

    fn csv(&self, with_header: bool) -> Vec<u8> {
        let mut writer = csv::WriterBuilder::new()
            .quote_style(csv::QuoteStyle::Always)
            .from_writer(Vec::new());
        for row in self.text_rows(with_header) {
            writer.write_record(row).expect("rows are of one length");
        }
        writer.into_inner().expect("a vector takes every write")
    }

    /// One row to a line, with its keys in the order of the columns.
    fn json(&self) -> Vec<String> {
        if self.rows.is_empty() {
            return vec!["[]".to_owned()];
        }
        let mut lines = vec!["[".to_owned()];
        for (index, row) in self.rows.iter().enumerate() {
            let mut fields = Vec::new();
            for (column, cell) in self.columns.iter().zip(row) {
                fields.push(format!("\"{}\":{}", column.name, column.style.json(cell)));
            }
            let separator = if index == 0 { "" } else { "," };
            lines.push(format!("{separator}{{{}}}", fields.join(",")));
        }
        lines.push("]".to_owned());
        lines
    }
}

impl Style {
    pub(crate) fn text(self, value: &Value) -> String {
        match (self, value) {
            (Style::Constant(text), _) => text.to_owned(),
            (Style::JsonText, _) => value.to_string(),
            (Style::List, _) => format!(
                "[{}]",
                items(value).iter().map(text).collect::<Vec<_>>().join(", ")
            ),
            (Style::Arguments, Value::Object(_)) => erlang_term(value),
            (Style::Arguments, _) => "[]".to_owned(),
            (Style::Plain, Value::Null) => String::new(),
            (Style::Plain, Value::String(text)) => text.clone(),
            (Style::Plain, _) => value.to_string(),
        }
    }

    fn json(self, value: &Value) -> Value {
        match (self, value) {
            (Style::JsonText | Style::Constant(_), _) | (Style::Plain, Value::Null) => {
                self.text(value).into()
            }
            (Style::Arguments, _) => {
                let fields = value.as_object().into_iter().flatten();
                fields
                    .map(|(name, value)| json!([name, amqp_type(value), value]))
                    .collect()
            }
            _ => value.clone(),
        }
    }
}

/// An object as a list of `{name,value}` pairs, which is how rabbitmqctl prints a table.
fn erlang_term(value: &Value) -> String {
    let parts: Vec<String> = match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(name, value)| format!("{{{},{}}}", json!(name), erlang_term(value)))
            .collect(),
        Value::Array(values) => values.iter().map(erlang_term).collect(),
        _ => return value.to_string(),
    };
    format!("[{}]", parts.join(","))
}

fn amqp_type(value: &Value) -> &'static str {
    match value {
        Value::Null => "void",
        Value::Bool(_) => "bool",
        Value::Number(number) if number.is_f64() => "double",
        Value::Number(_) => "long",
        Value::String(_) => "longstr",
        Value::Array(_) => "array",
        Value::Object(_) => "table",
    }
}

/// Escapes the control characters in `text`.
pub(crate) fn one_line(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let mut line = String::new();
    for character in text.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line.into()
}

/// The string in `value`, or an empty one if it is anything else.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The list in `value`, or an empty one if it is anything else.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
