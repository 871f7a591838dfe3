//! Binds listening sockets. glommio's own would set `SO_REUSEPORT`, which lets two brokers share a
//! port without any error.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

/// Listens on `address`. `[::]` stands for every interface in both families, or in IPv4 alone on a
/// host without IPv6.
pub(crate) fn listen(address: SocketAddr, backlog: u32) -> io::Result<TcpListener> {
    let is_everywhere = address.ip() == Ipv6Addr::UNSPECIFIED;
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Err(error) if is_everywhere && error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            return listen((Ipv4Addr::UNSPECIFIED, address.port()).into(), backlog);
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(!is_everywhere)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(backlog.try_into().unwrap_or(i32::MAX))?;
    Ok(socket.into())
}
