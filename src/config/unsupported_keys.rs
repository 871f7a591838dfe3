//! Deals with the keys that no section took.
//!
//! A key of RabbitMQ's that means nothing here gets a warning. One that would have kept somebody
//! out or kept messages safe stops the start, and so does a key that RabbitMQ does not know either.

use std::sync::LazyLock;

use super::settings::{Entry, Settings, bare};

/// Keys that are handled alike. In a pattern, `*` stands for one or more parts of a key, `{a,b}`
/// for either word, `TLS` for the prefix of any listener's TLS settings, and `OUT` for that of a
/// backend's.
struct Family {
    patterns: &'static [&'static str],
    handling: Handling,
}

enum Handling {
    /// Has no effect, for this reason.
    Ignored(&'static str),
    /// Asks for what Lepus lacks, unless its value is one of those that describe what Lepus does
    /// anyway.
    Refused {
        lacks: &'static str,
        unless: &'static [&'static str],
    },
}

const TLS: &str = "{ssl_options,management.ssl,prometheus.ssl}";
const OUT: &str =
    "{auth_http.ssl_options,auth_ldap.ssl_options,auth_oauth2.https,auth_oauth2.*.https}";

/// The first match decides.
const FAMILIES: &[Family] = &[
    refused(
        &["{auth_cache,auth_http,auth_ldap,auth_oauth2}.erlang_only.*"],
        "cannot read that value in Erlang's form",
        &[],
    ),
    refused(
        &[
            "TLS.crl_check",
            "TLS.crl_sources.*",
            "OUT.crl_check",
            "OUT.crl_sources.*",
        ],
        "does not check revocation lists",
        &["false"],
    ),
    refused(
        &[
            "TLS.{cert,psk_identity}",
            "TLS.key.*",
            "OUT.{cert,psk_identity}",
            "OUT.key.*",
        ],
        "takes certificates and keys only from PEM files",
        &[],
    ),
    refused(
        &["ssl_options"],
        "takes each TLS setting under a key of its own, such as ssl_options.certfile",
        &["none"],
    ),
    refused(
        &["trust_store.*"],
        "trusts only the authorities in cacertfile",
        &[],
    ),
    refused(
        &["credential_validator.{validation_backend,min_length,regexp}"],
        "does not hold passwords to rules",
        &["rabbit_credential_validator_accept_everything"],
    ),
    refused(
        &["message_interceptors.outgoing.*"],
        "does not stamp deliveries",
        &["false"],
    ),
    refused(
        &["prometheus.authentication.enabled"],
        "asks for no password on the metrics port",
        &["false"],
    ),
    refused(
        &["quorum_queue.continuous_membership_reconciliation.enabled"],
        "does not add replicas by itself: `lepus ctl grow` adds them to a new node",
        &["false"],
    ),
    refused(
        &["raft.data_dir"],
        "keeps all queues in its data directory: put that on the volume with --data-dir",
        &[],
    ),
    refused(
        &["prevent_startup_if_node_was_reset"],
        "starts a lone node on an empty data directory as a new one",
        &["false"],
    ),
    refused(
        &["default_policies.operator.*.classic_queues.ha_*"],
        "does not mirror classic queues: use quorum queues",
        &[],
    ),
    refused(
        &["definitions.import_backend"],
        "imports definitions only from local files",
        &[
            "local_filesystem",
            "local",
            "rabbit_definitions_import_local_filesystem",
        ],
    ),
    ignored(
        &[
            "auth_ldap.{log,anon_auth}",
            "auth_cache.{cache_module,cache_module_args.*}",
        ],
        "it tunes RabbitMQ's plugin",
    ),
    ignored(
        &["OUT.{hostname_verification,sni,server_name_indication,depth,fail_if_no_peer_cert}"],
        "a server's certificate must be for the host that was dialled, and may have a wildcard",
    ),
    ignored(
        &[
            "{mqtt,web_mqtt,stomp,web_stomp,stream,amqp1_0,shovel,federation,tracing,aws}.*",
            "{session_max_per_connection,link_max_per_session}",
            "{exchange_types,queue_types.stream}.*",
        ],
        "Lepus lacks that protocol or plugin",
    ),
    ignored(
        &["cluster_formation.{classic_config,dns,k8s}.*"],
        "the peer discovery backend that is in use does not need it",
    ),
    ignored(
        &[
            "{cluster_partition_handling,raft,metadata_store}.*",
            "cluster_formation.{aws,consul,etcd,node_cleanup,proxy,randomized_startup_delay_range}.*",
            "cluster_formation.{node_type,registration,registration.enabled,internal_lock_retries}",
            "cluster_formation.{lock_retry_limit,lock_retry_timeout,discovery_retry_limit,discovery_retry_interval}",
            "distribution.listener.port_range.max",
            "quorum_queue.{compute_checksums,commands_soft_limit}",
            "quorum_queue.continuous_membership_reconciliation.{auto_remove,interval,trigger_interval,target_group_size}",
            "{cluster_partition_handling,cluster_keepalive_interval,net_ticktime,delegate_count}",
            "{queue_leader_locator,queue_master_locator,mirroring_sync_batch_size,mirroring_sync_max_throughput}",
            "{mnesia_table_loading_retry_timeout,mnesia_table_loading_retry_limit}",
        ],
        "it is about RabbitMQ's clustering",
    ),
    ignored(
        &[
            "collect_statistics",
            "management.{rates_mode,disable_stats,enable_queue_totals,db_cache_multiplier,delegate_count}",
            "{management.sample_retention_policies,management_agent}.*",
            "prometheus.filter_aggregated_queue_metrics_pattern",
        ],
        "counts are always kept, and current",
    ),
    ignored(
        &[
            "{num_acceptors.tcp,num_acceptors.ssl,socket_writer.gc_threshold}",
            "{erlang,sysmon_handler,credentials_obfuscation}.*",
            "{hipe_compile,background_gc_enabled,background_gc_target_interval,default_worker_pool_size}",
            "{vm_memory_high_watermark_paging_ratio,vm_memory_calculation_strategy,memory_monitor_interval}",
            "{queue_index_embed_msgs_below,message_store_shutdown_timeout,classic_queue.default_version}",
            "{lazy_queue_explicit_gc_run_operation_threshold,queue_explicit_gc_run_operation_threshold}",
            "{vhost_restart_strategy,tcp_listen_options}",
            "tcp_listen_options.{buffer,recbuf,sndbuf,delay_send,dontroute,exit_on_close,fd,port,priority,tos}",
            "tcp_listen_options.{high_watermark,low_watermark,high_msgq_watermark,low_msgq_watermark}",
            "tcp_listen_options.{send_timeout,send_timeout_close,linger.on,linger.timeout}",
            "{management.tcp,management.ssl,management.listener.server,prometheus.tcp,prometheus.ssl}.\
             {compress,backlog,idle_timeout,inactivity_timeout,request_timeout,shutdown_timeout,max_keepalive}",
        ],
        "it tunes RabbitMQ's runtime",
    ),
    ignored(
        &[
            "TLS.{honor_ecc_order,client_renegotiation,secure_renegotiate,bypass_pem_cache}",
            "TLS.{dh,dhfile,log_level,log_alert}",
            "OUT.{honor_cipher_order,honor_ecc_order,client_renegotiation,secure_renegotiate}",
            "OUT.{reuse_sessions,dh,dhfile,log_level,log_alert}",
            "ssl_allow_poodle_attack",
        ],
        "it tunes Erlang's TLS",
    ),
    ignored(
        &["management.listener.{ssl_opts,ssl_opts.*}"],
        "management.listener.ssl is not true",
    ),
    ignored(
        &[
            "management.csp.policy",
            "management.headers.{content_type_options,xss_protection,frame_options}",
        ],
        "the console always sends strict headers of its own",
    ),
    ignored(
        &[
            "log.{exchange,journald,syslog,summarize_process_state,error_logger_format_depth}",
            "log.{exchange,journald,syslog,channel,queue,mirroring,federation,upgrade,ra}.*",
            "log.{file,connection,default}.rotation.{date,size,count,compress}",
            "log.{console.formatter,file.formatter,console.color_esc_seqs}.*",
            "{log.connection.file,management.http_log_dir}",
        ],
        "Lepus writes one log, to the console or a file, and does not rotate it",
    ),
    ignored(
        &[
            "{deprecated_features.permit,runtime_parameters.limits,definitions.tls}.*",
            "{definitions.hashing.algorithm,definitions.https.url,management.require_auth_for_api_reference}",
            "{reverse_dns_lookups,motd_file}",
        ],
        "Lepus lacks that feature",
    ),
];

const fn ignored(patterns: &'static [&'static str], reason: &'static str) -> Family {
    Family {
        patterns,
        handling: Handling::Ignored(reason),
    }
}

const fn refused(
    patterns: &'static [&'static str],
    lacks: &'static str,
    unless: &'static [&'static str],
) -> Family {
    Family {
        patterns,
        handling: Handling::Refused { lacks, unless },
    }
}

/// Every family's patterns, with their braces spelt out.
static PATTERNS: LazyLock<Vec<(String, &Handling)>> = LazyLock::new(|| {
    let mut patterns = Vec::new();
    for family in FAMILIES {
        let spelt = family
            .patterns
            .iter()
            .flat_map(|pattern| expand(&pattern.replace("TLS", TLS).replace("OUT", OUT)));
        patterns.extend(spelt.map(|pattern| (pattern, &family.handling)));
    }
    patterns
});

fn handling_of(key: &str) -> Option<&'static Handling> {
    let (_, handling) = PATTERNS.iter().find(|(pattern, _)| matches(pattern, key))?;
    Some(handling)
}

/// Whether `key` is one of RabbitMQ's that is safe to ignore, whatever its value.
pub(super) fn is_ignored(key: &str) -> bool {
    matches!(handling_of(key), Some(Handling::Ignored(_)))
}

pub(super) fn check_unread(settings: &mut Settings) {
    for (key, Entry { text, origin }) in settings.take_unread() {
        match handling_of(&key) {
            Some(Handling::Ignored(reason)) => {
                settings.warn_at(origin, format!("{key} has no effect: {reason}"))
            }
            Some(Handling::Refused { unless, .. })
                if unless.iter().any(|ok| ok.eq_ignore_ascii_case(bare(&text))) => {}
            Some(Handling::Refused { lacks, .. }) => {
                settings.fail_at(
                    origin,
                    format!("{key} cannot be honoured: Lepus {lacks}. Remove it to start without"),
                );
            }
            None if settings.is_at_error_limit() => return,
            None => {
                let candidates = settings
                    .known_keys()
                    .chain(PATTERNS.iter().map(|(pattern, _)| pattern.as_str()));
                let hint = nearest(&key, candidates)
                    .map(|near| format!("; did you mean {near}?"))
                    .unwrap_or_default();
                settings.fail_at(origin, format!("unknown key {key}{hint}"));
            }
        }
    }
}

/// Turns `a.{b,c}` into `a.b` and `a.c`.
fn expand(pattern: &str) -> Vec<String> {
    if let Some((before, rest)) = pattern.split_once('{')
        && let Some((words, after)) = rest.split_once('}')
    {
        words
            .split(',')
            .flat_map(|word| expand(&format!("{before}{word}{after}")))
            .collect()
    } else {
        vec![pattern.to_owned()]
    }
}

fn matches(pattern: &str, key: &str) -> bool {
    let Some((before, after)) = pattern.split_once('*') else {
        return pattern == key;
    };
    key.strip_prefix(before).is_some_and(|rest| {
        (1..=rest.len()).any(|at| rest.get(at..).is_some_and(|tail| matches(after, tail)))
    })
}

/// Turns the list pattern `family.*` into a key, with the label that `key` has in that place.
fn with_label_of(key: &str, candidate: &str) -> String {
    let Some(family) = candidate.strip_suffix('*') else {
        return candidate.to_owned();
    };
    let part_count = family.matches('.').count();
    let label = key.splitn(part_count + 1, '.').nth(part_count);
    let label = label.filter(|label| !label.is_empty()).unwrap_or("1");
    format!("{family}{label}")
}

/// The candidate that is the fewest edits away from `key`.
fn nearest<'a>(key: &str, candidates: impl Iterator<Item = &'a str>) -> Option<String> {
    let lowercase = key.to_lowercase();
    let distance = |candidate: &String| {
        // The start of a key, such as `disk_free_limit`, counts as one edit from the whole.
        let is_start = candidate
            .strip_prefix(&lowercase)
            .is_some_and(|rest| rest.starts_with('.'));
        if is_start {
            1
        } else {
            strsim::osa_distance(&lowercase, candidate)
        }
    };
    candidates
        .map(|candidate| with_label_of(key, candidate))
        .filter(|candidate| candidate != key)
        .min_by_key(distance)
}
