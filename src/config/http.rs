//! The two HTTP services, management and Prometheus: where each listens, and what is particular to
//! it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::problem::Origin;
use super::settings::Settings;
use super::value::{ANY, Size, Value, keywords};
use super::{Backends, Environment, ListenerFlag, SignIn, Tls};

/// The interface for metrics where the files name none. The container sets it, and a file can still
/// narrow it.
const PROMETHEUS_IP: &str = "LEPUS_PROMETHEUS_IP";

const OPERATOR_POLICIES_LOCK: &str = "management.restrictions.operator_policy_changes.disabled";
const REPLICAS_LOCK: &str = "management.restrictions.quorum_queue_replica_operations.disabled";

/// Where one HTTP service listens. `[::]` stands for every interface: see
/// [`Config`](super::Config).
#[derive(Clone, Debug)]
pub struct Http {
    pub(crate) tcp_listener: Option<SocketAddr>,
    pub(crate) tls_listener: Option<(SocketAddr, Tls)>,
}

impl Http {
    pub(super) fn read_management(settings: &mut Settings, flag: Option<ListenerFlag>) -> Http {
        // RabbitMQ's older spelling has a single listener, with a switch for TLS.
        let legacy_transport = if settings.optional("management.listener.ssl") == Some(true) {
            "ssl"
        } else {
            "tcp"
        };
        settings.unrecord("management.listener.ssl");
        settings.rename(
            "management.listener.port",
            &format!("management.{legacy_transport}.port"),
        );
        settings.rename(
            "management.listener.ip",
            &format!("management.{legacy_transport}.ip"),
        );
        if legacy_transport == "ssl" {
            settings.rename("management.listener.ssl_opts", "management.ssl");
        }

        // As in RabbitMQ, TLS replaces this plain listener unless both are written.
        let wants_tls = legacy_transport == "ssl" || is_written(settings, "management.ssl");
        let wants_tcp = !wants_tls || is_written(settings, "management.tcp");
        let plain = read_address(settings, "management.tcp", SocketAddr::new(ANY, 15672));
        let enabled = read_tcp_enabled(settings, "management.tcp");
        let tcp_listener = match flag {
            Some(flag) => flag.address(ANY),
            None => (wants_tcp && enabled).then_some(plain),
        };
        record_tcp_listener(settings, "management.tcp", tcp_listener);
        let secure = SocketAddr::new(ANY, 15671);
        Http {
            tcp_listener,
            tls_listener: read_tls_listener(settings, "management.ssl", secure, wants_tls),
        }
    }

    /// Metrics need no login, so a listener stays on loopback until a setting or a flag asks for
    /// it.
    pub(super) fn read_prometheus(
        settings: &mut Settings,
        flag: Option<ListenerFlag>,
        env: &Environment,
    ) -> Http {
        let wants_tcp = flag.is_some() || is_written(settings, "prometheus.tcp");
        let wants_tls = is_written(settings, "prometheus.ssl");
        let env_ip = read_prometheus_ip(settings, env);
        let default_ip = if wants_tcp {
            ANY
        } else {
            Ipv4Addr::LOCALHOST.into()
        };
        let plain = read_address(
            settings,
            "prometheus.tcp",
            SocketAddr::new(env_ip.unwrap_or(default_ip), 15692),
        );
        let enabled = read_tcp_enabled(settings, "prometheus.tcp");
        let tcp_listener = match flag {
            Some(flag) => flag.address(plain.ip()),
            None => enabled.then_some(plain),
        };
        record_tcp_listener(settings, "prometheus.tcp", tcp_listener);
        let secure = SocketAddr::new(env_ip.unwrap_or(ANY), 15691);
        Http {
            tcp_listener,
            tls_listener: read_tls_listener(settings, "prometheus.ssl", secure, wants_tls),
        }
    }
}

fn is_written(settings: &Settings, listener: &str) -> bool {
    ["port", "ip", "certfile", "keyfile"]
        .iter()
        .any(|key| settings.has(&format!("{listener}.{key}")))
}

fn read_prometheus_ip(settings: &mut Settings, env: &Environment) -> Option<IpAddr> {
    match <IpAddr as Value>::parse(env.get(PROMETHEUS_IP)?) {
        Ok(ip) => Some(ip),
        Err(expected) => {
            settings.fail_at(
                Origin::Variable(PROMETHEUS_IP.into()),
                format!("expected {expected}"),
            );
            None
        }
    }
}

/// Takes `FAMILY.listener`, whose only value is `none`.
fn read_tcp_enabled(settings: &mut Settings, family: &str) -> bool {
    enum Switch {
        Off,
    }
    keywords!(Switch { Off = "none" });

    settings
        .optional::<Switch>(&format!("{family}.listener"))
        .is_none()
}

/// Records the listener that is in effect, in place of the keys that were written.
fn record_tcp_listener(settings: &mut Settings, family: &str, listener: Option<SocketAddr>) {
    settings.unrecord(family);
    match listener {
        Some(address) => {
            settings.record(&format!("{family}.ip"), address.ip().show());
            settings.record(&format!("{family}.port"), address.port().show());
        }
        None => settings.record(&format!("{family}.listener"), "none".to_owned()),
    }
}

fn read_tls_listener(
    settings: &mut Settings,
    family: &str,
    default: SocketAddr,
    is_wanted: bool,
) -> Option<(SocketAddr, Tls)> {
    // The keys are taken and checked even if there is to be no listener.
    let address = read_address(settings, family, default);
    let tls = Tls::read(settings, family, is_wanted)?;
    Some((address, tls))
}

fn read_address(settings: &mut Settings, family: &str, default: SocketAddr) -> SocketAddr {
    SocketAddr::new(
        settings.get(&format!("{family}.ip"), default.ip()),
        settings.get(&format!("{family}.port"), default.port()),
    )
}

/// The management API and the console.
#[derive(Clone, Debug)]
pub struct Api {
    /// Empty, or a path that starts with a slash and does not end with one.
    pub(crate) path_prefix: String,
    /// Origins that may call the API from a browser. `*` is any.
    pub(crate) cors_origins: Vec<String>,
    pub(crate) cors_max_age: Duration,
    pub(crate) max_body_bytes: u64,
    pub(crate) sign_in: SignIn,
    /// How long a login to the console lasts.
    pub(crate) session_timeout: Duration,
    /// The value of `Strict-Transport-Security`. It is printable ASCII.
    pub(crate) hsts_policy: Option<String>,
    /// How often counts are sampled for rates, charts and findings. At least 100 ms.
    pub(crate) sample_interval: Duration,
    /// Whether only the control socket may change operator policies.
    pub(crate) locks_operator_policies: bool,
    /// Whether only the control socket may add and remove the replicas of quorum queues.
    pub(crate) locks_replicas: bool,
}

impl Api {
    pub(super) fn read(settings: &mut Settings, backends: &Backends) -> Api {
        let origins = settings.list::<HeaderText>("management.cors.allow_origins", Vec::new());
        Api {
            path_prefix: settings
                .optional("management.path_prefix")
                .map(|UrlPath(path)| path)
                .unwrap_or_default(),
            cors_origins: origins
                .into_iter()
                .map(|HeaderText(origin)| origin)
                .collect(),
            cors_max_age: Duration::from_secs(
                settings.get("management.cors.max_age", 1800_u32).into(),
            ),
            max_body_bytes: settings
                .get("management.http.max_body_size", Size(20_000_000))
                .0,
            sign_in: SignIn::read(settings, backends),
            session_timeout: Duration::from_secs(60)
                * settings.get("management.login_session_timeout", 480_u32),
            hsts_policy: settings
                .optional("management.hsts.policy")
                .map(|HeaderText(policy)| policy),
            sample_interval: settings
                .duration("collect_statistics_interval", 5000)
                .max(Duration::from_millis(100)),
            locks_operator_policies: settings.get(OPERATOR_POLICIES_LOCK, false),
            locks_replicas: settings.get(REPLICAS_LOCK, false),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Metrics {
    /// Starts with a slash and does not end with one.
    pub(crate) path: String,
    /// Whether `path` itself gives a series for each object.
    pub(crate) per_object: bool,
}

impl Metrics {
    pub(super) fn read(settings: &mut Settings) -> Metrics {
        let UrlPath(path) = settings.get("prometheus.path", UrlPath("/metrics".to_owned()));
        if path.is_empty() {
            settings.fail(
                "prometheus.path",
                "prometheus.path must have a name, such as /metrics".to_owned(),
            );
        }
        Metrics {
            path,
            per_object: settings.get("prometheus.return_per_object_metrics", false),
        }
    }
}

struct UrlPath(String);

impl Value for UrlPath {
    fn parse(text: &str) -> Result<Self, String> {
        if !text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/-_.~".contains(c))
        {
            return Err("a path of letters, digits and / - _ . ~".to_owned());
        }
        Ok(UrlPath(
            text.split('/')
                .filter(|segment| !segment.is_empty())
                .flat_map(|segment| ["/", segment])
                .collect(),
        ))
    }

    fn show(&self) -> String {
        if self.0.is_empty() {
            "/".to_owned()
        } else {
            self.0.clone()
        }
    }
}

struct HeaderText(String);

impl Value for HeaderText {
    fn parse(text: &str) -> Result<Self, String> {
        let fits = text.chars().all(|c| c == ' ' || c.is_ascii_graphic());
        if fits {
            Ok(HeaderText(text.to_owned()))
        } else {
            Err("printable ASCII".to_owned())
        }
    }

    fn show(&self) -> String {
        self.0.clone()
    }
}
