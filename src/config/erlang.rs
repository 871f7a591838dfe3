//! Reads the settings that RabbitMQ takes in Erlang's own forms: `advanced.config`, the older
//! `rabbitmq.config`, and the arguments of the virtual machine.
//!
//! A simple setting that `rabbitmq.conf` also has is honoured, and one that is known to be harmless
//! is a warning. Any other stops the start, since it may be what keeps the broker safe. No message
//! quotes a value: it may be a password.

use super::backends::translate_parameter;
use super::erlang_term::Term;
use super::problem::Origin;
use super::settings::Settings;
use super::unsupported_keys;
use super::value::MAX_MILLIS;

/// Parameters of the application `rabbit` that `rabbitmq.conf` has under the same name.
const SAME_NAME: &[&str] = &[
    "channel_max",
    "channel_max_per_node",
    "cluster_exchange_limit",
    "cluster_name",
    "cluster_queue_limit",
    "collect_statistics_interval",
    "connection_max",
    "consumer_max_per_channel",
    "consumer_timeout",
    "default_pass",
    "default_queue_type",
    "default_user",
    "default_vhost",
    "frame_max",
    "handshake_timeout",
    "heartbeat",
    "initial_frame_max",
    "max_message_size",
    "password_hashing_module",
    "proxy_protocol",
    "ssl_handshake_timeout",
    "total_memory_available_override_value",
    "vhost_max",
];

/// Applications that only tune or watch Erlang, or that serve something which is off unless another
/// setting asks for it.
const HARMLESS_APPLICATIONS: &[&str] = &[
    "amqp_client",
    "aten",
    "lager",
    "os_mon",
    "osiris",
    "rabbitmq_amqp1_0",
    "rabbitmq_management_agent",
    "rabbitmq_mqtt",
    "rabbitmq_stomp",
    "rabbitmq_stream",
    "rabbitmq_tracing",
    "rabbitmq_web_mqtt",
    "rabbitmq_web_stomp",
    "sasl",
    "syslog",
    "sysmon_handler",
];

/// Prefixes of the harmless parameters of `rabbit`, beside those that `rabbitmq.conf` has under the
/// same name.
const HARMLESS_IN_RABBIT: &[&str] = &[
    "channel_operation_timeout",
    "channel_tick_interval",
    "classic_queue_",
    "credit_flow_",
    "fhc_",
    "forced_feature_flags_on_init",
    "khepri_",
    "log_levels",
    "mirroring_",
    "mnesia_",
    "msg_store_",
    "num_ssl_acceptors",
    "num_tcp_acceptors",
    "queue_index_",
    "quorum_commands_soft_limit",
    "quorum_tick_interval",
    "tcp_listen_options",
    "writer_gc_threshold",
];

/// Prefixes of the harmless parameters of `kernel`. The others say where the cluster port is, among
/// other things.
const HARMLESS_IN_KERNEL: &[&str] = &[
    "inet_default_",
    "inetrc",
    "logger",
    "net_",
    "prevent_overlapping_partitions",
    "shell_",
];

/// Flags of `erl` that change nothing for a client, as is true of all that start with `+`. Ignoring
/// `-setcookie` is safe, because a cluster that has no other secret does not start.
const HARMLESS_FLAGS: &[&str] = &[
    "-boot",
    "-emu_flavor",
    "-env",
    "-epmd_module",
    "-epmd_port",
    "-noinput",
    "-noshell",
    "-pa",
    "-pz",
    "-setcookie",
    "-smp",
    "-start_epmd",
];

const ADVICE: &str = "Write it in rabbitmq.conf, if Lepus has such a key, and remove it here";

/// `text` is a file of the form `[{application, [{parameter, Value}, ...]}, ...].`
pub(super) fn read_file(text: &str, origin: &Origin, settings: &mut Settings) {
    let terms = Term::parse_all(text);
    let applications = match terms.as_deref() {
        Some([]) => return,
        Some([list]) => list.as_properties(),
        Some([list, Term::Word(full_stop)]) if full_stop == "." => list.as_properties(),
        _ => None,
    };
    let unreadable = || {
        "cannot tell what this file sets: expected [{application, [{parameter, Value}]}]. \
         Move its settings to rabbitmq.conf, and remove it"
            .to_owned()
    };
    let Some(applications) = applications else {
        return settings.fail_at(origin.clone(), unreadable());
    };
    for (application, parameters) in applications {
        let Some(parameters) = parameters.as_properties() else {
            return settings.fail_at(origin.clone(), unreadable());
        };
        for (parameter, value) in parameters {
            read_parameter(application, parameter, value, origin, settings);
        }
    }
}

/// `text` holds arguments for `erl`, such as `+S 4:4 -rabbit channel_max 100`.
pub(super) fn read_arguments(text: &str, origin: &Origin, settings: &mut Settings) {
    for (flag, values) in split_flags(text) {
        let is_plain_distribution =
            flag == "-proto_dist" && matches!(values.as_str(), "inet_tcp" | "inet6_tcp");
        // RabbitMQ reads its variables only once the virtual machine has set these.
        if flag == "-env" && values.contains("RABBITMQ_") {
            let text = "-env cannot be honoured for a RABBITMQ_ variable. Set that in the environment instead";
            settings.fail_at(origin.clone(), text.to_owned());
        } else if flag.starts_with('+') || HARMLESS_FLAGS.contains(&flag) || is_plain_distribution {
            let text = format!("{flag} has no effect: it tunes Erlang");
            settings.warn_at(origin.clone(), text);
        } else if flag.is_empty() {
            let text = "expected Erlang's flags, each of which starts with - or +";
            settings.fail_at(origin.clone(), text.to_owned());
        } else {
            read_application_flag(flag, &values, origin, settings);
        }
    }
}

/// Like [`read_arguments`], for a variable that every Erlang program reads. Only the flags that
/// name a RabbitMQ application are meant for the broker.
pub(super) fn read_shared_arguments(text: &str, origin: &Origin, settings: &mut Settings) {
    for (flag, values) in split_flags(text) {
        if flag.starts_with("-rabbit") {
            read_application_flag(flag, &values, origin, settings);
        }
    }
}

/// Each flag with the words that follow it. Words before the first flag come under an empty one.
fn split_flags(text: &str) -> Vec<(&str, String)> {
    let mut flags: Vec<(&str, String)> = Vec::new();
    for word in unquoted(text.trim()).split_whitespace() {
        let is_flag = word
            .strip_prefix(['-', '+'])
            .is_some_and(|name| name.starts_with(|letter: char| letter.is_ascii_alphabetic()));
        // A quote must not hide a setting among the values of a harmless flag.
        let is_flag = is_flag || word.trim_start_matches(['"', '\'']).starts_with("-rabbit");
        match flags.last_mut() {
            _ if is_flag => flags.push((word, String::new())),
            Some((_, values)) if values.is_empty() => values.push_str(word),
            Some((_, values)) => values.extend([" ", word]),
            None => flags.push(("", word.to_owned())),
        }
    }
    flags
}

/// `text` without the quotes around it, which a compose file or an env file leaves in a variable.
fn unquoted(text: &str) -> &str {
    ['"', '\'']
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
        .unwrap_or(text)
}

/// Reads `-application parameter Value parameter Value ...`, and refuses a flag of any other form.
fn read_application_flag(flag: &str, values: &str, origin: &Origin, settings: &mut Settings) {
    let terms = Term::parse_all(values).unwrap_or_default();
    let parameters: Option<Vec<(&str, &Term)>> = terms
        .chunks(2)
        .map(|pair| match pair {
            [parameter, value] => Some((parameter.as_atom()?, value)),
            _ => None,
        })
        .collect();
    let Some(parameters) = parameters.filter(|parameters| !parameters.is_empty()) else {
        let text = format!("{flag} cannot be honoured, and may bear on safety. {ADVICE}");
        return settings.fail_at(origin.clone(), text);
    };
    for (parameter, value) in parameters {
        read_parameter(&flag[1..], parameter, value, origin, settings);
    }
}

fn read_parameter(
    application: &str,
    parameter: &str,
    value: &Term,
    origin: &Origin,
    settings: &mut Settings,
) {
    let name = format!("{application}.{parameter}");
    if let Some(key) = conf_key(application, parameter) {
        insert_as_key(&name, key, value, origin, settings);
    } else if let Some(lines) = translate_parameter(application, parameter, value) {
        // As in RabbitMQ, a list here replaces the one in rabbitmq.conf.
        for (key, _) in &lines {
            let item = key.strip_suffix(".authn").unwrap_or(key);
            if let Some(list) = item.strip_suffix(".1") {
                settings.discard(list);
            }
        }
        for (key, text) in lines {
            settings.insert(&key, &text, origin.clone());
        }
    } else if is_harmless(application, parameter) {
        settings.warn_at(origin.clone(), format!("{name} has no effect in Lepus"));
    } else {
        let text = format!("{name} cannot be honoured here, and may bear on safety. {ADVICE}");
        settings.fail_at(origin.clone(), text);
    }
}

/// Sets `key` of `rabbitmq.conf` to the value of the Erlang parameter `name`.
fn insert_as_key(name: &str, key: &str, value: &Term, origin: &Origin, settings: &mut Settings) {
    // The memory and disk limits have two keys each, and one parameter.
    let limit = key
        .strip_suffix(".absolute")
        .or(key.strip_suffix(".relative"));
    let Some(text) = conf_value(key, value) else {
        let keys = match limit {
            Some(limit) => format!("{limit}.absolute or {limit}.relative"),
            None => key.to_owned(),
        };
        let text = format!(
            "Lepus cannot read the value of {name}. Write it as {keys} in rabbitmq.conf, and remove it here"
        );
        return settings.fail_at(origin.clone(), text);
    };
    // As in RabbitMQ, the parameter replaces both keys.
    if let Some(limit) = limit {
        settings.discard(limit);
    }
    settings.insert(key, &text, origin.clone());
}

/// The key of `rabbitmq.conf` that means the same as a parameter with a simple value.
fn conf_key<'a>(application: &str, parameter: &'a str) -> Option<&'a str> {
    match (application, parameter) {
        ("rabbit", _) if SAME_NAME.contains(&parameter) => Some(parameter),
        ("rabbit", "disk_free_limit") => Some("disk_free_limit.absolute"),
        ("rabbit", "vm_memory_high_watermark") => Some("vm_memory_high_watermark.relative"),
        ("rabbit", "quorum_cluster_size") => Some("quorum_queue.initial_cluster_size"),
        ("rabbit" | "rabbitmq_management", "load_definitions") => Some("definitions.local.path"),
        ("rabbitmq_management", "path_prefix") => Some("management.path_prefix"),
        _ => None,
    }
}

fn conf_value(key: &str, value: &Term) -> Option<String> {
    let is_credential = matches!(key, "default_user" | "default_pass" | "default_vhost");
    match value {
        Term::String(text) | Term::Binary(text) => Some(text.clone()),
        // A bare word here is what a shell has left of a quoted one, and perhaps not all of it.
        Term::Word(_) if is_credential => None,
        // This is how RabbitMQ's manual says to turn the timeout off.
        Term::Word(word) if key == "consumer_timeout" && word == "undefined" => {
            Some(MAX_MILLIS.to_string())
        }
        Term::Word(word) => Some(word.clone()),
        _ => None,
    }
}

fn is_harmless(application: &str, parameter: &str) -> bool {
    let starts_with_any = |starts: &[&str]| starts.iter().any(|start| parameter.starts_with(start));
    match application {
        "rabbit" => {
            parameter == "log"
                || starts_with_any(HARMLESS_IN_RABBIT)
                || unsupported_keys::is_ignored(parameter)
        }
        "rabbitmq_management" => {
            let key = format!("management.{parameter}");
            unsupported_keys::is_ignored(&key) || parameter == "sample_retention_policies"
        }
        "kernel" => starts_with_any(HARMLESS_IN_KERNEL),
        "mnesia" => parameter != "dir",
        "ra" => !parameter.ends_with("data_dir"),
        _ => HARMLESS_APPLICATIONS.contains(&application),
    }
}
