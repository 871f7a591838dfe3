//! What a verb has to say, and its forms as text, JSON and CSV. In text, a name can add no row, column or escape code.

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
            (Output::Table(table), Formatter::PrettyTable) => table.drawn(),
            (Output::Table(table), Formatter::Table) if table.is_drawn => table.drawn(),
            (Output::Table(table), Formatter::Table) => table.tabbed(with_header),
        };
        lines
            .iter()
            .flat_map(|line| [line.as_bytes(), b"\n"])
            .collect::<Vec<_>>()
            .concat()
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
    Words,
    /// `[{"x-queue-type","quorum"}]`
    Arguments,
    /// JSON, even within JSON.
    Encoded,
    /// This text, for what the API takes for granted.
    Always(&'static str),
}

pub(crate) const fn column(name: &'static str) -> Column {
    Column {
        name,
        field: name,
        style: Style::Plain,
    }
}

impl Column {
    pub(crate) const fn from(self, field: &'static str) -> Column {
        Column { field, ..self }
    }

    pub(crate) const fn styled(self, style: Style) -> Column {
        Column { style, ..self }
    }

    /// The field of the API's object that it is in.
    pub(crate) fn top_field(&self) -> &'static str {
        self.field
            .split_once('.')
            .map_or(self.field, |(top, _)| top)
    }
}

pub(crate) struct Table {
    columns: Vec<Column>,
    rows: Vec<Vec<Value>>,
    pub(crate) is_drawn: bool,
}

impl Table {
    pub(crate) fn new(list: &Value, columns: &[Column]) -> Table {
        let cell = |item: &Value, column: &Column| {
            column
                .field
                .split('.')
                .fold(item, |value, key| &value[key])
                .clone()
        };
        let rows = items(list)
            .iter()
            .map(|item| columns.iter().map(|column| cell(item, column)).collect())
            .collect();
        Table {
            columns: columns.to_vec(),
            rows,
            is_drawn: false,
        }
    }

    fn texts(&self, with_header: bool) -> impl Iterator<Item = Vec<String>> {
        let header = with_header.then(|| {
            self.columns
                .iter()
                .map(|column| column.name.to_owned())
                .collect()
        });
        let row = |row: &Vec<Value>| {
            self.columns
                .iter()
                .zip(row)
                .map(|(column, cell)| column.style.text(cell))
                .collect()
        };
        header.into_iter().chain(self.rows.iter().map(row))
    }

    fn escaped(&self, with_header: bool) -> impl Iterator<Item = Vec<String>> {
        self.texts(with_header)
            .map(|row| row.iter().map(|cell| one_line(cell).into_owned()).collect())
    }

    fn tabbed(&self, with_header: bool) -> Vec<String> {
        self.escaped(with_header)
            .map(|row| row.join("\t"))
            .collect()
    }

    fn drawn(&self) -> Vec<String> {
        let rows: Vec<Vec<String>> = self.escaped(true).collect();
        let width = |index: usize| {
            rows.iter()
                .map(|row| row[index].chars().count())
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<usize> = (0..self.columns.len()).map(width).collect();
        let rule = |left: &str, middle: &str, right: &str| {
            let bars: Vec<String> = widths.iter().map(|width| "─".repeat(width + 2)).collect();
            format!("{left}{}{right}", bars.join(middle))
        };
        let pad = |(cell, width): (&String, &usize)| {
            format!(" {cell}{} │", " ".repeat(width - cell.chars().count()))
        };
        let line = |row: &Vec<String>| {
            format!("│{}", row.iter().zip(&widths).map(pad).collect::<String>())
        };
        let head = [rule("┌", "┬", "┐"), line(&rows[0]), rule("├", "┼", "┤")];
        head.into_iter()
            .chain(rows[1..].iter().map(line))
            .chain([rule("└", "┴", "┘")])
            .collect()
    }

    fn csv(&self, with_header: bool) -> Vec<u8> {
        let mut writer = csv::WriterBuilder::new()
            .quote_style(csv::QuoteStyle::Always)
            .from_writer(Vec::new());
        self.texts(with_header)
            .for_each(|row| writer.write_record(row).expect("rows are of one length"));
        writer.into_inner().expect("a vector takes every write")
    }

    /// A row to a line, with its keys in the order of the columns.
    fn json(&self) -> Vec<String> {
        if self.rows.is_empty() {
            return vec!["[]".to_owned()];
        }
        let member = |(column, cell): (&Column, &Value)| {
            format!("\"{}\":{}", column.name, column.style.json(cell))
        };
        let rows = self.rows.iter().enumerate().map(|(index, row)| {
            let members: Vec<String> = self.columns.iter().zip(row).map(member).collect();
            format!(
                "{}{{{}}}",
                if index == 0 { "" } else { "," },
                members.join(",")
            )
        });
        ["[".to_owned()]
            .into_iter()
            .chain(rows)
            .chain(["]".to_owned()])
            .collect()
    }
}

impl Style {
    pub(crate) fn text(self, value: &Value) -> String {
        match (self, value) {
            (Style::Always(text), _) => text.to_owned(),
            (Style::Encoded, _) => value.to_string(),
            (Style::Words, _) => format!(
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
            (Style::Encoded | Style::Always(_), _) | (Style::Plain, Value::Null) => {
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

/// `text` with its control characters spelt out.
pub(crate) fn one_line(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    text.chars()
        .map(|c| {
            if c.is_control() {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        })
        .collect()
}

/// A string of the API's, or nothing.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A list of the API's, or nothing.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
