//! Forms as a page shows them. After a failure a form is open, says why, and holds what was typed.

use maud::{Markup, html};

use super::action::Action;
use super::page_request::PageRequest;
use super::widgets::problem;

#[derive(Clone)]
pub(crate) struct Field {
    name: &'static str,
    label: &'static str,
    control: Control,
    value: String,
    hint: &'static str,
    is_required: bool,
}

#[derive(Clone)]
enum Control {
    Hidden,
    /// An `input` of this type.
    Line(&'static str),
    Area,
    Tick,
    /// Values, with their labels.
    Choice(Vec<(String, String)>),
}

impl Field {
    pub(crate) fn hidden(name: &'static str, value: &str) -> Self {
        Self::new(name, "", Control::Hidden).value(value)
    }

    pub(crate) fn text(name: &'static str, label: &'static str) -> Self {
        Self::new(name, label, Control::Line("text"))
    }

    pub(crate) fn number(name: &'static str, label: &'static str) -> Self {
        Self::new(name, label, Control::Line("number"))
    }

    pub(crate) fn password(name: &'static str, label: &'static str) -> Self {
        Self::new(name, label, Control::Line("password"))
    }

    pub(crate) fn file(label: &'static str) -> Self {
        Self::new("file", label, Control::Line("file")).required()
    }

    pub(crate) fn area(name: &'static str, label: &'static str) -> Self {
        Self::new(name, label, Control::Area)
    }

    /// For what [`parse_table`](super::form::parse_table) reads.
    pub(crate) fn table(name: &'static str, label: &'static str) -> Self {
        Self::area(name, label).hint("One name = value on each line, or a JSON object")
    }

    pub(crate) fn tick(name: &'static str, label: &'static str, is_ticked: bool) -> Self {
        Self::new(name, label, Control::Tick).value(if is_ticked { "on" } else { "" })
    }

    pub(crate) fn choice<'a>(
        name: &'static str,
        label: &'static str,
        values: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        Self::labelled_choice(name, label, values.into_iter().map(|value| (value, value)))
    }

    pub(crate) fn labelled_choice<'a>(
        name: &'static str,
        label: &'static str,
        options: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Self {
        let options = options
            .into_iter()
            .map(|(value, label)| (value.into(), label.into()));
        Self::new(name, label, Control::Choice(options.collect()))
    }

    #[must_use]
    pub(crate) fn value(self, value: &str) -> Self {
        Self {
            value: value.into(),
            ..self
        }
    }

    #[must_use]
    pub(crate) fn hint(self, hint: &'static str) -> Self {
        Self { hint, ..self }
    }

    #[must_use]
    pub(crate) fn required(self) -> Self {
        Self {
            is_required: true,
            ..self
        }
    }

    fn new(name: &'static str, label: &'static str, control: Control) -> Self {
        Self {
            name,
            label,
            control,
            value: String::new(),
            hint: "",
            is_required: false,
        }
    }

    /// `typed` takes the place of its first value.
    pub(crate) fn render(&self, typed: Option<&str>) -> Markup {
        let (name, value, is_required) =
            (self.name, typed.unwrap_or(&self.value), self.is_required);
        let control = match &self.control {
            Control::Hidden => return html! { input type="hidden" name=(name) value=(self.value); },
            Control::Tick => {
                return html! {
                    label.tick { input type="checkbox" name=(name) checked[!value.is_empty()]; (self.label) }
                };
            }
            Control::Line(kind @ ("password" | "file")) => {
                html! { input type=(kind) name=(name) required[is_required] autocomplete="new-password"; }
            }
            Control::Line(kind) => html! {
                input type=(kind) name=(name) value=(value) required[is_required]
                    autocapitalize="off" spellcheck="false";
            },
            // HTML drops a line break that opens a textarea.
            Control::Area => {
                html! { textarea name=(name) rows="3" spellcheck="false" { "\n" (value) } }
            }
            Control::Choice(options) => html! {
                select name=(name) {
                    @for (option, label) in options { option value=(option) selected[option == value] { (label) } }
                }
            },
        };
        html! {
            .field.whole[matches!(self.control, Control::Area)] {
                label { span { (self.label) } (control) }
                @if !self.hint.is_empty() { small { (self.hint) } }
            }
        }
    }
}

impl PageRequest {
    pub(crate) fn form(&self, action: &Action, fields: &[Field]) -> Markup {
        let sent = self.submission(action);
        let has_file = fields.iter().any(|field| field.name == "file");
        html! {
            form.fields method="post" action=(self.here()) enctype=[has_file.then_some("multipart/form-data")] {
                input type="hidden" name="token" value=(self.form_token);
                @if let Some(error) = sent.and_then(|_| self.take_failure()) { (problem(&error.reason)) }
                @for field in fields { (field.render(sent.map(|sent| sent.form.get(field.name)))) }
                .whole { button.primary name="action" value=(action.label) { (action.label) } }
            }
        }
    }

    /// A form that is folded away until it is wanted.
    pub(crate) fn folded_form(&self, title: &str, action: &Action, fields: &[Field]) -> Markup {
        html! {
            details.fold open[self.submission(action).is_some()] { summary { (title) } (self.form(action, fields)) }
        }
    }

    /// A form with nothing to fill in.
    pub(crate) fn button(&self, action: &Action, fields: &[(&str, &str)]) -> Markup {
        html! {
            form.inline method="post" action=(self.here()) {
                input type="hidden" name="token" value=(self.form_token);
                @for (name, value) in fields { input type="hidden" name=(name) value=(value); }
                button.danger[action.destroys()] name="action" value=(action.label) { (action.label) }
            }
        }
    }

    /// A choice among the vhosts that the caller may enter.
    pub(crate) fn vhost_field(&self) -> Field {
        Field::choice("vhost", "Vhost", self.vhosts().map(|vhost| &*vhost.name))
            .value(self.query("vhost"))
    }
}
