use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;

use super::log_line::Text;
use super::*;

type Loaded = Result<(Config, Vec<String>), String>;

/// Loads `rabbitmq.conf` among `files`. Messages name the files without their directory.
fn load_files(files: &[(&str, &[u8])], variables: &[(&str, &str)], overrides: Overrides) -> Loaded {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("conf.d")).unwrap();
    for (name, bytes) in files {
        fs::write(directory.path().join(name), bytes).unwrap();
    }
    let short = |text: String| text.replace(&format!("{}/", directory.path().display()), "");
    let overrides = Overrides {
        config_file: Some(directory.path().join("rabbitmq.conf")),
        ..overrides
    };
    match Config::load(
        overrides,
        variables
            .iter()
            .map(|(name, value)| (name.into(), value.into())),
    ) {
        Ok((config, warnings)) => Ok((
            config,
            warnings
                .iter()
                .map(|warning| short(warning.to_string()))
                .collect(),
        )),
        Err(error) => Err(short(error.to_string())),
    }
}

fn load(text: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Loaded {
    load_files(
        &[("rabbitmq.conf", text.as_ref())],
        variables,
        Overrides::default(),
    )
}

fn config(text: impl AsRef<[u8]>) -> Config {
    load(text, &[]).unwrap().0
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    load(text, &[]).unwrap_err()
}

fn addresses(texts: &[&str]) -> Vec<SocketAddr> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

#[test]
fn no_configuration_listens_everywhere_and_keeps_guest_local() {
    let (config, warnings) = Config::load(Overrides::default(), []).unwrap();
    assert_eq!(warnings, []);
    assert_eq!(config.amqp.tcp_listeners, addresses(&["[::]:5672"]));
    assert_eq!(config.management.tcp_listener, "[::]:15672".parse().ok());
    assert_eq!(config.auth.loopback_users, ["guest"]);
    assert_eq!(config.seed.tags, ["administrator"]);
    assert_eq!(config.amqp.consumer_timeout, Duration::from_secs(1800));
    assert!(config.data_dir.ends_with("lepus"));
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean =
        config("heartbeat = 30\ntcp_listen_options.keepalive = true\ncluster_name = café\n")
            .effective;
    let windows = "\u{feff}heartbeat=30 \r\n\r\n\ttcp_listen_options.keepalive =\u{a0}TRUE\r\ncluster_name = café";
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(config(windows).effective, clean);
    assert_eq!(config(windows.replace("\r\n", "\r")).effective, clean);
    assert_eq!(config(windows.replace("=30", "= \"30\"")).effective, clean);
    assert_eq!(config(utf16).effective, clean);
}

#[test]
fn another_encoding_matters_only_outside_comments() {
    assert_eq!(config(b"# caf\xe9\nheartbeat = 5 # \xe9").amqp.heartbeat, 5);
    assert!(refusal(b"default_pass = caf\xe9").contains("line 1: this line is not UTF-8"));
}

#[test]
fn quotes_and_comments_follow_rabbitmq() {
    let password = |value: &str| {
        let (config, warnings) = load(format!("default_pass = {value}"), &[]).unwrap();
        (config.seed.password.expose().to_owned(), warnings.len())
    };
    assert_eq!(password("a b=c  # why"), ("a b=c".into(), 0));
    assert_eq!(password("'a#b' # it's kept"), ("a#b".into(), 0));
    assert_eq!(password("a#b"), ("a".into(), 1));
    assert_eq!(password("\"a\""), ("\"a\"".into(), 1));
}

#[test]
fn variables_are_substituted_once() {
    let text = "cluster_name = '$(A)-$(B)'\nheartbeat = $(B)0";
    let (config, _) = load(text, &[("A", "$(B)#"), ("B", "2")]).unwrap();
    assert_eq!(
        (config.cluster_name.as_str(), config.amqp.heartbeat),
        ("$(B)#-2", 20)
    );
    assert!(refusal("heartbeat = $(BEAT)").contains("variable BEAT, which is unset"));
}

#[test]
fn later_files_beat_earlier_ones_and_variables_and_flags_beat_both() {
    let files: &[(&str, &[u8])] = &[
        (
            "rabbitmq.conf",
            b"heartbeat = 1\ndefault_user = file\nlisteners.tcp.a = 1\nlisteners.tcp.b = 2",
        ),
        ("conf.d/20-b.conf", b"heartbeat = 3"),
        ("conf.d/10-a.conf", b"heartbeat = 2\nchannel_max = 7"),
        ("conf.d/30.conf.bak", b"heartbeat = 4"),
    ];
    let variables = [
        ("RABBITMQ_DEFAULT_USER", "variable"),
        ("RABBITMQ_NODE_PORT", "3"),
    ];
    let (config, _) = load_files(files, &variables, Overrides::default()).unwrap();
    assert_eq!(
        (
            config.amqp.heartbeat,
            config.amqp.channel_max,
            config.seed.user.as_str()
        ),
        (3, 7, "variable")
    );
    assert_eq!(config.amqp.tcp_listeners, addresses(&["[::]:3"]));

    let flags = Overrides {
        amqp: "localhost:4".parse().ok(),
        management: "none".parse().ok(),
        ..Overrides::default()
    };
    let (config, _) = load_files(files, &variables, flags).unwrap();
    assert_eq!(config.amqp.tcp_listeners, addresses(&["127.0.0.1:4"]));
    assert_eq!(config.management.tcp_listener, None);
}

#[test]
fn listeners_take_every_form_of_address_in_the_order_of_their_labels() {
    let text = "listeners.tcp.10 = ::1:3\nlisteners.tcp.2 = [::1]:2\nlisteners.tcp.1 = 1\nlisteners.tcp.x = 0.0.0.0:1";
    assert_eq!(
        config(text).amqp.tcp_listeners,
        addresses(&["[::]:1", "[::1]:2", "[::1]:3"])
    );
    assert_eq!(config("listeners.tcp = none").amqp.tcp_listeners, []);
}

#[test]
fn a_misspelt_key_is_refused_with_its_line_and_the_nearest_key() {
    assert_eq!(
        refusal("\nheartbaet = 1"),
        "rabbitmq.conf, line 2: unknown key heartbaet; did you mean heartbeat?"
    );
    for (written, meant) in [
        ("listener.tcp.default", "listeners.tcp.default"),
        ("ssl_options.verfy", "ssl_options.verify"),
        ("Frame_Max", "frame_max"),
        ("disk_free_limit", "disk_free_limit.absolute"),
        ("auth_backend.1", "auth_backends.1"),
        ("num_acceptor.tcp", "num_acceptors.tcp"),
    ] {
        let refusal = refusal(format!("{written} = 1"));
        assert!(
            refusal.ends_with(&format!("did you mean {meant}?")),
            "{refusal}"
        );
    }
}

#[test]
fn every_bad_value_is_reported_at_once() {
    let refusal = refusal(
        "heartbeat = 30s\nconsumer_timeout = infinity\nmax_message_size = 1GiB\nframe_max =\n; hm",
    );
    let lines: Vec<_> = refusal.lines().collect();
    let causes = [
        "in digits alone",
        "milliseconds",
        "from 1 to 536870912",
        "has no value",
        "must start with #",
    ];
    assert_eq!(lines.len(), causes.len(), "{refusal}");
    for (index, (line, cause)) in lines.iter().zip(causes).enumerate() {
        assert!(
            line.starts_with(&format!("rabbitmq.conf, line {}:", index + 1))
                && line.contains(cause),
            "{line}"
        );
    }
}

#[test]
fn a_key_without_meaning_here_gives_one_warning() {
    let (_, warnings) = load(
        "raft.wal_max_entries = 1\nraft.wal_max_entries = 2\nproxy_protocol = false",
        &[],
    )
    .unwrap();
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].starts_with("rabbitmq.conf, line 2: raft.wal_max_entries has no effect"));
}

#[test]
fn a_security_setting_that_cannot_be_honoured_stops_the_start() {
    for line in [
        "management.ssl.crl_check = peer",
        "credential_validator.min_length = 30",
        "prometheus.authentication.enabled = true",
        "definitions.import_backend = https",
    ] {
        assert!(refusal(line).contains("cannot be honoured"), "{line}");
    }
    assert!(
        load("", &[("RABBITMQ_DEFAULT_PASS_FILE", "/run/secret")])
            .unwrap_err()
            .contains("retired")
    );
    let files: &[(&str, &[u8])] = &[
        ("rabbitmq.conf", b""),
        ("advanced.config", b"[{rabbit, [{auth_backends, [x]}]}]."),
    ];
    assert!(
        load_files(files, &[], Overrides::default())
            .unwrap_err()
            .contains("auth_backends")
    );
}

#[test]
fn tls_settings_that_would_not_protect_are_refused() {
    let tls = |lines: &str| format!("listeners.ssl.1 = 1\nssl_options.certfile = c\n{lines}");
    assert!(refusal("listeners.ssl.1 = 1").contains("needs ssl_options.certfile"));
    assert!(
        refusal(tls("ssl_options.verify = verify_peer")).contains("needs ssl_options.cacertfile")
    );
    assert!(
        refusal(tls("ssl_options.fail_if_no_peer_cert = true"))
            .contains("needs ssl_options.verify")
    );
    assert!(refusal(tls("ssl_options.versions.1 = tlsv1.1")).contains("nothing to offer"));

    let ciphers = "ssl_options.ciphers.1 = ECDHE-RSA-CHACHA20-POLY1305\nssl_options.ciphers.2 = AES128-SHA\n\
                   ssl_options.ciphers.3 = TLS_AES_256_GCM_SHA384\nssl_options.ciphers.4 = ECDHE-RSA-AES128-GCM-SHA256";
    let offered: Vec<_> = config(tls(ciphers))
        .tls
        .unwrap()
        .cipher_suites
        .into_iter()
        .map(cipher_name)
        .collect();
    assert_eq!(offered, ["chacha20_poly1305", "aes_256_gcm", "aes_128_gcm"]);
}

#[test]
fn management_over_tls_has_no_plain_listener_unless_asked() {
    let older = "management.listener.ssl = true\nmanagement.listener.port = 9\nmanagement.listener.ssl_opts.certfile = c";
    for text in [
        "management.ssl.port = 9\nmanagement.ssl.certfile = c",
        older,
    ] {
        let Http {
            tcp_listener,
            tls_listener,
        } = config(text).management;
        let (address, tls) = tls_listener.unwrap();
        assert_eq!(
            (tcp_listener, address.port(), tls.keyfile.as_path()),
            (None, 9, Path::new("c"))
        );
        assert!(
            config(format!("{text}\nmanagement.tcp.port = 8"))
                .management
                .tcp_listener
                .is_some()
        );
    }
}

#[test]
fn guest_is_let_in_from_afar_only_when_that_is_asked_for() {
    assert_eq!(
        config("loopback_users.ops\\.bot = true")
            .auth
            .loopback_users,
        ["ops.bot", "guest"]
    );
    assert!(
        config("loopback_users.guest = false")
            .auth
            .loopback_users
            .is_empty()
    );
    assert!(
        config("loopback_users = none")
            .auth
            .loopback_users
            .is_empty()
    );
    assert_eq!(
        config("anonymous_login_user = none").auth.mechanisms,
        [Mechanism::Plain, Mechanism::AmqPlain]
    );
}

#[test]
fn secrets_appear_in_no_output() {
    let text = "default_pass = hunter2\nanonymous_login_pass = \"hunter2\"\nauth_ldap.bind.password = hunter2\n\
                listeners.ssl.1 = 1\nssl_options.certfile = c\nssl_options.password = hunter2#x";
    assert!(
        !format!(
            "{:?}",
            load(text, &[("RABBITMQ_ERLANG_COOKIE", "hunter2")]).unwrap()
        )
        .contains("hunter2")
    );
    for line in [
        "default_pass hunter2",
        "default_pas = hunter2",
        "default_pass: hunter2=",
        "default_pass = 'hunter2",
    ] {
        assert!(!refusal(line).contains("hunter2"), "{line}");
    }
}

#[test]
fn sizes_take_decimal_and_binary_units() {
    let sizes = [
        ("7", 7),
        ("2kB", 2000),
        ("2KiB", 2048),
        ("1gb", 1_000_000_000),
        ("3Mi", 3 << 20),
        ("1.5 GiB", 3 << 29),
    ];
    for (text, bytes) in sizes {
        assert_eq!(parse_size(text), Some(bytes), "{text}");
    }
    for text in [
        "",
        "GB",
        "-1",
        "0.6",
        "1,5GB",
        "1.500MB",
        "1iB",
        "1 bit",
        "99999999999TB",
    ] {
        assert_eq!(parse_size(text), None, "{text}");
    }
}

#[test]
fn an_absolute_limit_beats_a_relative_one() {
    let relative = "vm_memory_high_watermark.relative = 0.5\ndisk_free_limit.relative = 2.0\n";
    let limits = |alarms: Alarms| {
        (
            alarms.memory_watermark.bytes(1000),
            alarms.disk_limit.bytes(1000),
        )
    };
    assert_eq!(limits(config(relative).alarms), (500, 2000));
    let both = format!(
        "vm_memory_high_watermark.absolute = 1MB\ndisk_free_limit.absolute = 7\n{relative}"
    );
    assert_eq!(limits(config(both).alarms), (1000, 7));
}

#[test]
fn the_effective_settings_read_back_as_themselves() {
    let first = config(
        "listeners.ssl.a = ::1:1\nssl_options.certfile = c\nlog.dir = /l\nloopback_users = none",
    );
    let lines: String = first
        .effective
        .iter()
        .map(|(key, value)| format!("{key} = {value}\n"))
        .collect();
    let (second, warnings) = load(lines, &[]).unwrap();
    assert_eq!((second.effective, warnings), (first.effective, vec![]));
}

#[test]
fn a_clients_text_cannot_forge_a_log_line_or_a_field() {
    let text = Text {
        message: "closed 'a\nb\x1b[2J'".into(),
        fields: vec![("user", "x vhost=/\r\n".into())],
    };
    let plain = text.plain("T", tracing::Level::WARN, false);
    assert_eq!(
        plain,
        "T [warning] closed 'a\\nb\\u{1b}[2J' user=\"x vhost=/\\r\\n\"\n"
    );
    let json = text.json("T", tracing::Level::WARN);
    assert_eq!(json.lines().count(), 1);
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["user"],
        "x vhost=/\r\n"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_line_is_read_or_refused_with_its_number(
        key in "heartbeat|default_pass|disk_free_limit\\.absolute|loopback_users\\.?|[a-z.é]{0,9}",
        value in "['\"#$() =.é0-9kMi]{0,12}",
    ) {
        if let Err(refusal) = load(format!("{key} = {value}"), &[]) {
            prop_assert!(refusal.starts_with("rabbitmq.conf, line 1: "), "{}", refusal);
        }
    }
}

#[test]
fn node_name_has_one_spelling() {
    let spell = |text: &str| text.parse::<NodeName>().ok().map(|name| name.to_string());
    assert_eq!(spell(" a@db-1.example:25672 ").unwrap(), "a@db-1.example");
    assert_eq!(spell("a@[0::1]:7").unwrap(), "a@[::1]:7");
    assert_eq!(spell("a@[::1]").unwrap(), "a@[::1]");
    for text in [
        "",
        "@h",
        "a@",
        "a@h:0",
        "a@h:99999",
        "a@::1",
        "a b@h",
        "a@h\n@i",
    ] {
        assert_eq!(spell(text), None, "{text:?}");
    }
}

#[test]
fn cookie_alone_does_not_make_a_cluster_and_a_list_needs_a_secret() {
    let cookie = ("RABBITMQ_ERLANG_COOKIE", "0123456789abcdef");
    let list = "cluster_formation.classic_config.nodes.1 = a@h";
    let is_wanted = |text, name| {
        load(text, &[cookie, ("RABBITMQ_NODENAME", name)])
            .unwrap()
            .0
            .clustering
            .is_wanted
    };
    assert_eq!(
        [
            is_wanted("", "a@h"),
            is_wanted("", "a@h:25672"),
            is_wanted(list, "a@h")
        ],
        [false, true, true]
    );
    assert!(refusal(list).contains("line 1: a cluster needs a secret"));
}

fn load_beside(name: &str, text: &str) -> Loaded {
    let files: &[(&str, &[u8])] = &[("rabbitmq.conf", b"heartbeat = 1"), (name, text.as_bytes())];
    load_files(files, &[], Overrides::default())
}

fn load_arguments(text: &str) -> Loaded {
    load("", &[("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", text)])
}

#[test]
fn a_setting_that_would_keep_messages_safe_is_never_passed_over() {
    for line in [
        "cluster_formation.peer_discovery_backend = consul",
        "cluster_formation.peer_discovery_backend = rabbit_peer_discovery_aws",
        "cluster_formation.target_cluster_size_hint = 3\nload_definitions = d",
        "quorum_queue.continuous_membership_reconciliation.enabled = true",
        "raft.data_dir = /volume",
        "prevent_startup_if_node_was_reset = true",
        "default_policies.operator.a.classic_queues.ha_mode = all",
        "default_pass = encrypted:c2VjcmV0",
        "ssl_options.crl_check = best_effort",
        "prometheus.ssl.crl_sources.0 = dir",
    ] {
        let key = line.split(' ').next().unwrap();
        assert!(
            refusal(line).contains(&format!("{key} cannot be honoured")),
            "{line}"
        );
    }
    for key in [
        "quorum_queue.initial_cluster_sise",
        "cluster_formation.peer_discovery",
        "default_users.a.raed",
    ] {
        assert!(
            refusal(format!("{key} = 1")).contains("unknown key"),
            "{key}"
        );
    }
    assert!(load("", &[("RABBITMQ_QUORUM_DIR", "/volume")]).is_err());
    config(
        "cluster_formation.peer_discovery_backend = \"Classic_Config\"\ncluster_formation.target_cluster_size_hint = 3",
    );
}

#[test]
fn erlang_terms_are_honoured_if_simple_and_otherwise_refused_unless_harmless() {
    let simple = "% {auth_backends, [x]}\n[{rabbit, [{heartbeat, 2}, {default_pass, <<\"50% off\">>},\n\
                  {consumer_timeout, undefined}, {log, [{file, #{level => info}}]}]}, {kernel, []}].\n";
    for name in ["advanced.config", "rabbitmq.config"] {
        let (config, warnings) = load_beside(name, simple).unwrap();
        assert_eq!(
            (config.amqp.heartbeat, config.seed.password.expose()),
            (2, "50% off")
        );
        assert!(config.amqp.consumer_timeout > Duration::from_secs(9 << 24));
        assert_eq!(
            warnings,
            [format!("{name}: rabbit.log has no effect in Lepus")]
        );
    }
    for empty in ["", "[].", "% nothing\n[\n].\n", "[{rabbit, []}]."] {
        assert_eq!(load_beside("advanced.config", empty).unwrap().1, [""; 0]);
    }
    for (application, parameter, value) in [
        ("rabbit", "tcp_listeners", "[{\"127.0.0.1\",5672}]"),
        ("rabbit", "default_permissions", "[<<\"hunter2\">>]"),
        ("rabbit", "default_pass", "{encrypted,<<\"hunter2\">>}"),
        ("rabbit", "default_pass", "hunter2"),
        ("rabbit", "cluster_nodes", "{['a@b'],disc}"),
        ("rabbit", "ssl_options", "[{crl_check,true}]"),
        (
            "rabbit",
            "cluster_formation",
            "[{peer_discovery_backend,k8s}]",
        ),
        ("rabbit", "unheard_of", "1"),
        ("rabbitmq_management", "listener", "[{ip,\"127.0.0.1\"}]"),
        ("rabbitmq_prometheus", "tcp_config", "[]"),
        ("kernel", "inet_dist_use_interface", "{127,0,0,1}"),
        ("ra", "data_dir", "\"/volume\""),
    ] {
        let file = format!("[{{{application}, [{{{parameter}, {value}}}]}}].");
        let arguments = format!("+S 2 -{application} {parameter} {value}");
        for refusal in [
            load_beside("advanced.config", &file),
            load_arguments(&arguments),
        ] {
            let refusal = refusal.map(drop).expect_err(&file);
            assert!(
                refusal.contains(&format!("{application}.{parameter}")),
                "{refusal}"
            );
            assert!(!refusal.contains("hunter2"), "{refusal}");
        }
    }
    for unreadable in [
        "[{rabbit, [",
        "[\"/etc/other.config\"].",
        "[]. [].",
        &"[".repeat(99_999),
    ] {
        let refusal = load_beside("advanced.config", unreadable).unwrap_err();
        assert!(
            refusal.contains("cannot tell what this file sets"),
            "{refusal}"
        );
    }
}

#[test]
fn erlang_flags_that_only_tune_still_start() {
    let tuning = "\"+S 4:4 +sbwt none -kernel net_ticktime 9 -rabbit log_levels [{connection,error}] channel_max 7\"";
    assert_eq!(load_arguments(tuning).unwrap().0.amqp.channel_max, 7);
    for arguments in [
        "-proto_dist inet_tls",
        "-config /etc/other",
        "-rabbit default_user",
        "rabbit x 1",
        "+S 2 '-rabbit tcp_listeners []'",
    ] {
        assert!(load_arguments(arguments).is_err(), "{arguments}");
    }
    assert_eq!(
        load("", &[("ERL_AFLAGS", "-name elixir")]).unwrap().1,
        [""; 0]
    );
    assert!(load("", &[("ERL_FLAGS", "-rabbit tcp_listeners []")]).is_err());
}

#[test]
fn the_env_file_may_not_hold_what_bears_on_safety() {
    let load = |text| load_beside("rabbitmq-env.conf", text);
    assert_eq!(
        load("# NODE_PORT=1\nNODENAME=a@b\nSERVER_ERL_ARGS=\"+A 9\"")
            .unwrap()
            .1
            .len(),
        2
    );
    for line in [
        "NODE_IP_ADDRESS=127.0.0.1",
        "export RABBITMQ_MNESIA_BASE=/volume",
        "SERVER_START_ARGS='-rabbit tcp_listeners []'",
        "SERVER_START_ARGS=\"+A 9 $MORE\"",
        ". /etc/other",
    ] {
        assert!(
            load(line)
                .unwrap_err()
                .starts_with("rabbitmq-env.conf, line 1"),
            "{line}"
        );
    }
}

#[test]
fn metrics_stay_on_loopback_until_a_listener_is_asked_for() {
    let listener = |text: &str, variables: &[(&str, &str)], flag: &str| {
        let flags = Overrides {
            prometheus: flag.parse().ok(),
            ..Overrides::default()
        };
        let (config, _) =
            load_files(&[("rabbitmq.conf", text.as_bytes())], variables, flags).unwrap();
        config.prometheus.tcp_listener.unwrap().to_string()
    };
    let container = [("LEPUS_PROMETHEUS_IP", "::")];
    assert_eq!(listener("", &[], ""), "127.0.0.1:15692");
    assert_eq!(listener("prometheus.tcp.port = 1", &[], ""), "[::]:1");
    assert_eq!(listener("", &[], "2"), "[::]:2");
    assert_eq!(listener("", &[], "[::1]:2"), "[::1]:2");
    assert_eq!(
        listener("prometheus.tcp.ip = 0.0.0.0", &[], "2"),
        "0.0.0.0:2"
    );
    assert_eq!(listener("", &container, ""), "[::]:15692");
    assert_eq!(
        listener("prometheus.tcp.ip = ::1", &container, ""),
        "[::1]:15692"
    );
    let (secure, _) = config("prometheus.ssl.certfile = c")
        .prometheus
        .tls_listener
        .unwrap();
    assert!(secure.ip().is_unspecified());
}

#[test]
fn default_policies_have_rabbitmqs_units() {
    let value = |key: &str, text: &str| {
        let (config, _) = load(format!("default_policies.operator.a.{key} = {text}"), &[]).ok()?;
        Some(config.vhost_defaults.policies[0].definition[0].1)
    };
    assert_eq!(value("expires", "1h30m5ms"), Some(5_400_005));
    assert_eq!(value("max_length_bytes", "1MB"), Some(1 << 20));
    assert_eq!(value("max_length_bytes", "2KiB"), Some(2048));
    for text in [
        "1M",
        "1.5h",
        "h",
        "1h30",
        "-1s",
        "1 min",
        "99999999999999999w",
    ] {
        assert_eq!(value("message_ttl", text), None, "{text}");
    }
}
