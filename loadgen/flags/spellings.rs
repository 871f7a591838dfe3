//! PerfTest's short flags that the parser of the command line cannot take as they are.

use std::ffi::OsString;

const LONG_FORMS: [(&str, &str); 17] = [
    ("-ad", "--auto-delete"),
    ("-ca", "--consumer-args"),
    ("-cri", "--connection-recovery-interval"),
    ("-dcr", "--disable-connection-recovery"),
    ("-mp", "--message-properties"),
    ("-na", "--nack"),
    ("-qa", "--queue-args"),
    ("-qp", "--queue-pattern"),
    ("-qpf", "--queue-pattern-from"),
    ("-qpt", "--queue-pattern-to"),
    ("-qq", "--quorum-queue"),
    ("-re", "--requeue"),
    ("-rkcs", "--routing-key-cache-size"),
    ("-sb", "--skip-binding-queues"),
    ("-vl", "--variable-latency"),
    ("-vr", "--variable-rate"),
    ("-vs", "--variable-size"),
];

/// Gives each its long form. `-h` means help unless a URI follows it.
pub fn respell(mut arguments: Vec<OsString>) -> Vec<OsString> {
    for index in 1..arguments.len() {
        let next = arguments.get(index + 1).and_then(|next| next.to_str());
        let is_before_uri = next.is_some_and(|next| next.contains("://"));
        let argument = &mut arguments[index];
        if let Some((_, long)) = LONG_FORMS.iter().find(|(short, _)| *argument == **short) {
            *argument = long.into();
        } else if *argument == *"-h" && is_before_uri {
            *argument = "--uri".into();
        }
    }
    arguments
}
