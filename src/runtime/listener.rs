//! Binds listening sockets. glommio's own would set `SO_REUSEPORT`, which lets two brokers share a
//! port without any error.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Condvar, Mutex, MutexGuard};

use socket2::{Domain, Socket, Type};

/// Listens on `address`. `[::]` stands for every interface in both families, or in IPv4 alone on a
/// host without IPv6.
pub(crate) fn listen(address: SocketAddr, backlog: u32) -> io::Result<TcpListener> {
    let socket = bind(address)?;
    socket.listen(backlog.try_into().unwrap_or(i32::MAX))?;
    Ok(socket.into())
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let is_everywhere = address.ip() == Ipv6Addr::UNSPECIFIED;
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Err(error) if is_everywhere && error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(!is_everywhere)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// A bound port that any thread can open and close. While it is closed the kernel refuses
/// connections, which is all that a load balancer's TCP check looks at.
pub(crate) struct Port {
    socket: Socket,
    address: SocketAddr,
    backlog: i32,
    is_open: Mutex<bool>,
    opened: Condvar,
}

impl Port {
    /// The port begins closed. `address` is read as by [`listen`].
    pub(crate) fn bind(address: SocketAddr, backlog: u32) -> io::Result<Self> {
        // A socket gives up a port that the kernel chose when it stops listening, and keeps one
        // that it asked for by number.
        let first = TcpListener::from(bind(address)?);
        let address = first.local_addr()?;
        Ok(Self {
            socket: bind(address)?,
            address,
            backlog: backlog.try_into().unwrap_or(i32::MAX),
            is_open: Mutex::new(false),
            opened: Condvar::new(),
        })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn is_open(&self) -> bool {
        *self.lock()
    }

    /// Fails if another program has begun to listen on the port.
    pub(crate) fn open(&self) -> io::Result<()> {
        let mut is_open = self.lock();
        self.socket.listen(self.backlog)?;
        *is_open = true;
        self.opened.notify_all();
        Ok(())
    }

    /// Connections that have been accepted stay.
    pub(crate) fn close(&self) {
        let mut is_open = self.lock();
        // On Linux this ends listening, and fails only for a socket that does not listen.
        _ = self.socket.shutdown(Shutdown::Read);
        *is_open = false;
    }

    /// Blocks until a client connects, and so for as long as the port is closed.
    pub(crate) fn accept(&self) -> io::Result<TcpStream> {
        loop {
            drop(self.opened.wait_while(self.lock(), |is_open| !*is_open));
            match self.socket.accept() {
                // The port was closed meanwhile.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                accepted => return accepted.map(|(socket, _)| socket.into()),
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, bool> {
        self.is_open.lock().expect("a panic ends the process")
    }
}
