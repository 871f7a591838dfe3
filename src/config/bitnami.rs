//! The variables that Bitnami's chart sets, and that its image turns into RabbitMQ's own.
//! Ignoring them would leave a pod with the wrong name and the default password.

use std::fs;

use super::Environment;
use super::problem::Origin;
use super::settings::Settings;

/// Only that chart sets this. Applications use some of the other names for their own logins.
const NODE_NAME: &str = "RABBITMQ_NODE_NAME";

/// Bitnami's names, each with RabbitMQ's. With `_FILE` after it, one names a file with the value.
const NAMES: &[(&str, &str)] = &[
    (NODE_NAME, "RABBITMQ_NODENAME"),
    ("RABBITMQ_ERL_COOKIE", "RABBITMQ_ERLANG_COOKIE"),
    ("RABBITMQ_USERNAME", "RABBITMQ_DEFAULT_USER"),
    ("RABBITMQ_PASSWORD", "RABBITMQ_DEFAULT_PASS"),
];

/// Sets those of RabbitMQ's variables that are not set already.
pub(super) fn translate(env: &mut Environment, settings: &mut Settings) {
    if env.get(NODE_NAME).is_none() {
        return;
    }
    for (bitnami_name, name) in NAMES {
        if env.get(name).is_none()
            && let Some(value) = read(env, bitnami_name, settings)
        {
            env.set(name, value);
        }
    }
}

fn read(env: &Environment, name: &str, settings: &mut Settings) -> Option<String> {
    let file_variable = format!("{name}_FILE");
    let Some(path) = env.get(&file_variable) else {
        return env.get(name).map(str::to_owned);
    };
    match fs::read_to_string(path) {
        Ok(text) => Some(text.trim_end_matches(['\r', '\n']).to_owned()),
        Err(error) => {
            let text = format!("cannot read {path}: {error}");
            settings.fail_at(Origin::Variable(file_variable), text);
            None
        }
    }
}
