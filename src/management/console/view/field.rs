//! Renders forms and their fields. A form that has just failed is unfolded, says why it failed, and
//! keeps what was typed.

use maud::{Markup, html};

use super::widgets::error_alert;
use crate::management::console::action::Action;
use crate::management::console::form::{ONCE, SEEN};
use crate::management::console::page_request::PageRequest;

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
    /// Hidden, and after a failure it keeps the posted value, as the fields that it belongs to do.
    Remembered,
    /// An `input` of this type.
    Input(&'static str),
    TextArea,
    Checkbox,
    /// Values, with their labels.
    Choice(Vec<(String, String)>),
}

impl Field {
    pub(crate) fn hidden(name: &'static str, value: &str) -> Self {
        Self::new(name, "", Control::Hidden).value(value)
    }

    /// See [`SEEN`].
    pub(crate) fn seen(value: &str) -> Self {
        Self::new(SEEN, "", Control::Remembered).value(value)
    }

    pub(crate) fn text(name: &'static str, label: &'static str) -> Self {
        Self::new(name, label, Control::Input("text"))
    }

    pub(crate) fn number(name: &'static str, label: &'static str) -> Self {
        Self::new(name, label, Control::Input("number"))
    }

    pub(crate) fn password(name: &'static str, label: &'static str) -> Self {
        Self::new(name, label, Control::Input("password"))
    }

    pub(crate) fn file(label: &'static str) -> Self {
        Self::new("file", label, Control::Input("file")).required()
    }

    pub(crate) fn text_area(name: &'static str, label: &'static str) -> Self {
        Self::new(name, label, Control::TextArea)
    }

    /// A field for arguments or headers, which `Form::table` reads.
    pub(crate) fn table(name: &'static str, label: &'static str) -> Self {
        Self::text_area(name, label).hint("One name = value on each line, or a JSON object")
    }

    pub(crate) fn checkbox(name: &'static str, label: &'static str, is_checked: bool) -> Self {
        Self::new(name, label, Control::Checkbox).value(if is_checked { "on" } else { "" })
    }

    pub(crate) fn choice<'a>(
        name: &'static str,
        label: &'static str,
        values: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        Self::labelled_choice(name, label, values.into_iter().map(|value| (value, value)))
    }

    /// `options` are pairs of a value and its label.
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

    /// `typed` is what the user posted, and replaces the field's initial value.
    pub(crate) fn render(&self, typed: Option<&str>) -> Markup {
        let name = self.name;
        let value = typed.unwrap_or(&self.value);
        match &self.control {
            Control::Hidden => html! { input type="hidden" name=(name) value=(self.value); },
            Control::Remembered => html! { input type="hidden" name=(name) value=(value); },
            Control::Checkbox => html! {
                label.tick {
                    input type="checkbox" name=(name) checked[!value.is_empty()];
                    (self.label)
                }
            },
            // A password must never be sent back, and a file input cannot be filled in.
            Control::Input(kind @ ("password" | "file")) => self.with_label(html! {
                input type=(kind) name=(name) required[self.is_required]
                    autocomplete="new-password";
            }),
            Control::Input(kind) => self.with_label(html! {
                input type=(kind) name=(name) value=(value) required[self.is_required]
                    autocapitalize="off" spellcheck="false";
            }),
            // HTML drops a line break that opens a textarea, so give it one to drop.
            Control::TextArea => self.with_label(html! {
                textarea name=(name) rows="3" spellcheck="false" { "\n" (value) }
            }),
            Control::Choice(options) => self.with_label(html! {
                select name=(name) {
                    @for (option, label) in options {
                        option value=(option) selected[option == value] { (label) }
                    }
                }
            }),
        }
    }

    fn with_label(&self, control: Markup) -> Markup {
        html! {
            .field.whole[matches!(self.control, Control::TextArea)] {
                label { span { (self.label) } (control) }
                @if !self.hint.is_empty() { small { (self.hint) } }
            }
        }
    }
}

impl PageRequest {
    /// A form that posts `action` to this page.
    pub(crate) fn form(&self, action: &Action, fields: &[Field]) -> Markup {
        let posted = self.submission(action).map(|submission| &submission.form);
        let failure = posted.and_then(|_| self.take_failure());
        let has_file = fields.iter().any(|field| field.name == "file");
        let encoding = has_file.then_some("multipart/form-data");
        html! {
            form.fields method="post" action=(self.here()) enctype=[encoding] {
                (self.guards())
                @if let Some(error) = failure { (error_alert(&error.reason)) }
                @for field in fields { (field.render(posted.map(|form| form.get(field.name)))) }
                .whole { button.primary name="action" value=(action.label) { (action.label) } }
            }
        }
    }

    /// A form that is folded away under `title` until it is wanted.
    pub(crate) fn folded_form(&self, title: &str, action: &Action, fields: &[Field]) -> Markup {
        html! {
            details.fold open[self.submission(action).is_some()] {
                summary { (title) }
                (self.form(action, fields))
            }
        }
    }

    /// A form that is only a button. `fields` are the names and values of its hidden fields.
    pub(crate) fn button(&self, action: &Action, fields: &[(&str, &str)]) -> Markup {
        self.button_after(&Markup::default(), action, fields)
    }

    /// As [`button`](Self::button), with an input in front.
    pub(crate) fn button_after(
        &self,
        input: &Markup,
        action: &Action,
        fields: &[(&str, &str)],
    ) -> Markup {
        html! {
            form.inline method="post" action=(self.here()) {
                (self.guards())
                @for (name, value) in fields { input type="hidden" name=(name) value=(value); }
                (input)
                button.danger[action.is_destructive] name="action" value=(action.label) {
                    (action.label)
                }
            }
        }
    }

    /// The fields that keep another site from posting a form, and a form from being posted twice.
    fn guards(&self) -> Markup {
        html! {
            input type="hidden" name="token" value=(self.form_token);
            input type="hidden" name=(ONCE) value=(fastrand::u64(..));
        }
    }

    /// A choice among the vhosts that the caller may enter.
    pub(crate) fn vhost_field(&self) -> Field {
        Field::choice("vhost", "Vhost", self.vhosts().map(|vhost| &*vhost.name))
            .value(self.query("vhost"))
    }
}
