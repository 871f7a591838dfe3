//! Reads the header with which a load balancer says whose connection it passes on: versions 1 and 2
//! of the PROXY protocol. The header comes first, before TLS.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use proxy_header::{Error, ParseConfig, ProxyHeader};

/// The byte of a version 2 header that has its command, and its value for `LOCAL`.
const COMMAND_OFFSET: usize = 12;
const LOCAL_COMMAND: u8 = 0x20;

/// The start of a header. A whole one has at most 64 KiB.
#[derive(Debug, Default)]
pub(super) struct HeaderReader(Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The proxy itself has connected, as for a health check.
    Proxy,
    Client {
        remote: SocketAddr,
        local: SocketAddr,
    },
}

impl HeaderReader {
    /// Takes the header's bytes off `input`. Returns what the header says, once it is whole.
    pub(super) fn read(&mut self, input: &mut &[u8]) -> io::Result<Option<Origin>> {
        let earlier_bytes = self.0.len();
        self.0.extend_from_slice(input);
        let config = ParseConfig {
            include_tlvs: false,
            ..ParseConfig::default()
        };
        let is_whole_line = self.0.starts_with(b"P") && self.0.contains(&b'\n');
        let (header, header_bytes) = match ProxyHeader::parse(&self.0, config) {
            Ok(parsed) => parsed,
            Err(Error::BufferTooShort) if !is_whole_line => {
                *input = &[];
                return Ok(None);
            }
            Err(_) => return Err(invalid("it does not start with a valid PROXY header")),
        };
        *input = &input[header_bytes - earlier_bytes..];
        match header.proxied_address() {
            Some(address) => Ok(Some(Origin::Client {
                remote: address.source,
                local: address.destination,
            })),
            None if self.0.get(COMMAND_OFFSET) == Some(&LOCAL_COMMAND) && !is_whole_line => {
                Ok(Some(Origin::Proxy))
            }
            // With the socket's address, a client of a proxy on this host would count as local.
            None => Err(invalid("its PROXY header has no address")),
        }
    }
}

fn invalid(reason: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

    /// The origin and the bytes after the header, of input that arrives in two parts.
    fn read_cut(input: &[u8], cut: usize) -> io::Result<(Origin, Vec<u8>)> {
        let mut reader = HeaderReader::default();
        let (mut first, mut second) = input.split_at(cut);
        let origin = match reader.read(&mut first)? {
            Some(origin) => origin,
            None => reader.read(&mut second)?.expect("the header is whole"),
        };
        Ok((origin, [first, second].concat()))
    }

    #[test]
    fn header_may_be_cut_anywhere() {
        let client = Origin::Client {
            remote: ([192, 0, 2, 7], 258).into(),
            local: ([192, 0, 2, 8], 5672).into(),
        };
        let addresses = [192, 0, 2, 7, 192, 0, 2, 8, 1, 2, 0x16, 0x28];
        let with_field = [SIGNATURE, &[0x21, 0x11, 0, 16], &addresses, &[4, 0, 1, 9]].concat();
        for (header, expected) in [
            (
                b"PROXY TCP4 192.0.2.7 192.0.2.8 258 5672\r\n".to_vec(),
                client,
            ),
            (with_field, client),
            ([SIGNATURE, &[0x20, 0, 0, 0]].concat(), Origin::Proxy),
        ] {
            let input = [&header[..], b"AMQP"].concat();
            for cut in 0..=input.len() {
                assert_eq!(read_cut(&input, cut).unwrap(), (expected, b"AMQP".to_vec()));
            }
        }
    }

    #[test]
    fn proxied_client_without_an_address_is_refused() {
        let unspecified = [SIGNATURE, &[0x21, 0, 0, 0]].concat();
        for header in [&b"PROXY UNKNOWN\r\n"[..], b"PROXY TCP4 x\r\n", &unspecified] {
            assert!(read_cut(header, 0).is_err());
        }
    }
}
