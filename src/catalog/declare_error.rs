//! The errors of a declare, in the words that RabbitMQ uses and that clients look for.

use std::fmt;

use super::precondition_failed;
use crate::base::Error;
use crate::message::Value;
use crate::routing::same_value;

/// A queue or exchange that is being declared, as errors name it.
pub(super) struct DeclareSubject<'a> {
    pub(crate) kind: &'static str,
    pub(crate) name: &'a str,
    pub(crate) vhost: &'a str,
}

impl DeclareSubject<'_> {
    pub(crate) fn invalid(&self, argument: &str, why: impl fmt::Display) -> Error {
        precondition_failed(format!("invalid arg '{argument}' for {self}: {why}"))
    }

    /// Compares one argument of a redeclare with that of the queue or exchange that exists.
    pub(crate) fn check_same_argument(
        &self,
        field: &str,
        received: Option<&Value>,
        current: Option<&Value>,
    ) -> Result<(), Error> {
        let same = match (received, current) {
            (Some(received), Some(current)) => same_value(received, current),
            _ => received.is_none() && current.is_none(),
        };
        if same {
            return Ok(());
        }
        let received = Shown(received);
        let current = Shown(current);
        Err(precondition_failed(format!(
            "inequivalent arg '{field}' for {self}: received {received} but current is {current}"
        )))
    }

    /// Compares one flag or the type.
    pub(crate) fn check_same<T: PartialEq + Into<Value>>(
        &self,
        field: &str,
        received: T,
        current: T,
    ) -> Result<(), Error> {
        if received == current {
            return Ok(());
        }
        self.check_same_argument(field, Some(&received.into()), Some(&current.into()))
    }
}

impl fmt::Display for DeclareSubject<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} '{}' in vhost '{}'",
            self.kind, self.name, self.vhost
        )
    }
}

/// A value, or the lack of one, as an error shows it.
pub(super) struct Shown<'a>(pub Option<&'a Value>);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            None | Some(Value::Void) => write!(formatter, "none"),
            Some(Value::String(text)) => {
                write!(formatter, "'{:.80}'", String::from_utf8_lossy(text))
            }
            Some(Value::Bool(flag)) => write!(formatter, "'{flag}'"),
            Some(Value::F32(_) | Value::F64(_) | Value::Decimal { .. }) => {
                write!(formatter, "a fraction")
            }
            Some(Value::Array(_)) => write!(formatter, "an array"),
            Some(Value::Table(_)) => write!(formatter, "a table"),
            Some(value) => match value.as_i64() {
                Some(number) => write!(formatter, "{number}"),
                None => write!(formatter, "a value of another type"),
            },
        }
    }
}
