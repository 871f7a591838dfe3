//! A real broker on a port and a data directory of its own.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::{env, fs, thread};

use tempfile::TempDir;

pub struct Broker {
    pub process: Child,
    pub address: SocketAddr,
    pub tls_address: Option<SocketAddr>,
    pub directory: TempDir,
}

impl Broker {
    pub fn start() -> Self {
        Self::start_in(directory(), "")
    }

    /// Also listens for TLS, with a certificate for 127.0.0.1 that is its own issuer: `cert.pem` in
    /// the directory.
    pub fn start_with_tls() -> Self {
        let directory = directory();
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
                       -subj /CN=broker -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        let made = Command::new("openssl")
            .args(request.split(' '))
            .current_dir(&directory)
            .output()
            .unwrap();
        assert!(made.status.success(), "{made:?}");
        let config = "listeners.ssl.1 = 127.0.0.1:0\nssl_options.certfile = cert.pem\nssl_options.keyfile = key.pem\n";
        Self::start_in(directory, config)
    }

    fn start_in(directory: TempDir, config: &str) -> Self {
        fs::write(directory.path().join("lepus.conf"), config).unwrap();
        let (process, address, tls_address) = Self::serve(&directory);
        Self {
            process,
            address,
            tls_address,
            directory,
        }
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Starts it again after `kill`, with the same data and on a new port.
    pub fn restart(&mut self) {
        (self.process, self.address, self.tls_address) = Self::serve(&self.directory);
    }

    /// Returns the process, its address, and that for TLS.
    fn serve(directory: &TempDir) -> (Child, SocketAddr, Option<SocketAddr>) {
        let mut process = Command::new(env!("CARGO_BIN_EXE_lepus"))
            .args([
                "serve",
                "--config",
                "lepus.conf",
                "--data-dir",
                "data",
                "--shards",
                "1",
            ])
            .args([
                "--amqp",
                "127.0.0.1:0",
                "--management",
                "127.0.0.1:0",
                "--prometheus",
                "127.0.0.1:0",
            ])
            .current_dir(directory)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok);
        let log: Vec<_> = lines
            .by_ref()
            .take_while(|line| !line.split(' ').any(|word| word == "ready"))
            .collect();
        thread::spawn(move || lines.for_each(drop));
        let listener = |protocol: &str| {
            let marker = format!("protocol={protocol} address=");
            log.iter()
                .find_map(|line| line.split_once(&marker)?.1.split(' ').next()?.parse().ok())
        };
        let address =
            listener("amqp").unwrap_or_else(|| panic!("the broker did not start: {log:#?}"));
        (process, address, listener("amqp/ssl"))
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Not under /tmp, which is often a tmpfs and so has no direct I/O.
pub fn directory() -> TempDir {
    TempDir::with_prefix_in(
        "lepus-",
        env::var_os("LEPUS_TEST_DIR").unwrap_or("/var/tmp".into()),
    )
    .unwrap()
}
