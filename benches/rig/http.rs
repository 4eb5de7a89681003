//! Just enough HTTP/1.1 for both ends of the load.
//!
//! It shares no code with the proxy, so that a bug cannot hide by being on both sides. It costs
//! little more than its system calls.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::sleep;

use crate::transport::Socket;

/// A socket with a read buffer, for a client or for the upstream.
pub struct Connection {
    stream: Socket,
    buffer: BytesMut,
    read_size: usize,
    is_slow: bool,
}

impl Connection {
    pub fn new(stream: Socket) -> Self {
        Self { stream, buffer: BytesMut::new(), read_size: SMALL_READ, is_slow: false }
    }

    /// A connection that pauses before each small read and write.
    pub fn slow(stream: Socket) -> Self {
        Self { is_slow: true, ..Self::new(stream) }
    }

    /// Opens a connection without TLS.
    pub async fn open(address: SocketAddr) -> io::Result<Self> {
        Ok(Self::new(Socket::client(TcpStream::connect(address).await?, None).await?))
    }

    /// Writes the two parts in one system call, as far as the socket takes them.
    pub async fn send(&mut self, first: &[u8], second: &[u8]) -> io::Result<()> {
        if self.is_slow {
            for piece in first.chunks(SLOW_WRITE).chain(second.chunks(SLOW_WRITE)) {
                sleep(SLOW_PAUSE).await;
                self.stream.write_all(piece).await?;
            }
        } else {
            self.stream.write_all_buf(&mut Buf::chain(first, second)).await?;
        }
        self.stream.flush().await
    }

    pub async fn head(&mut self) -> io::Result<Head> {
        let length = self.fill_until(b"\r\n\r\n").await?;
        let text = String::from_utf8_lossy(&self.buffer[..length]);
        let head = Head::parse(&text).ok_or_else(|| malformed("head"))?;
        self.buffer.advance(length);
        Ok(head)
    }

    /// The next piece of a body, or `None` at its proper end.
    pub async fn piece(&mut self, body: &mut Body) -> io::Result<Option<BytesMut>> {
        loop {
            match body {
                Body::Length(0) => return Ok(None),
                Body::Chunk(0) => {
                    self.end_of_line().await?;
                    *body = Body::ChunkSize;
                }
                Body::Length(left) | Body::Chunk(left) => {
                    if self.buffer.is_empty() {
                        self.fill().await?;
                    }
                    let length = self.buffer.len().min(*left);
                    *left -= length;
                    return Ok(Some(self.buffer.split_to(length)));
                }
                Body::ChunkSize => {
                    let length = self.fill_until(b"\r\n").await?;
                    let size = str::from_utf8(&self.buffer[..length - 2])
                        .ok()
                        .and_then(|digits| usize::from_str_radix(digits, 16).ok())
                        .ok_or_else(|| malformed("chunk size"))?;
                    self.buffer.advance(length);
                    if size == 0 {
                        self.end_of_line().await?;
                        *body = Body::Length(0);
                    } else {
                        *body = Body::Chunk(size);
                    }
                }
            }
        }
    }

    /// Returns once the peer has gone.
    pub async fn closed(&mut self) {
        while self.fill().await.is_ok() {}
    }

    /// Makes the coming close a reset.
    pub fn reset_on_drop(&self) -> io::Result<()> {
        self.stream.tcp().set_zero_linger()
    }

    async fn end_of_line(&mut self) -> io::Result<()> {
        if self.fill_until(b"\r\n").await? != 2 {
            return Err(malformed("end of chunk"));
        }
        self.buffer.advance(2);
        Ok(())
    }

    /// How many buffered bytes there are up to and including `mark`.
    async fn fill_until(&mut self, mark: &[u8]) -> io::Result<usize> {
        loop {
            match memmem::find(&self.buffer, mark) {
                Some(start) => return Ok(start + mark.len()),
                None => self.fill().await?,
            }
        }
    }

    async fn fill(&mut self) -> io::Result<()> {
        if self.is_slow {
            sleep(SLOW_PAUSE).await;
        }
        self.buffer.reserve(self.read_size);
        match self.stream.read_buf(&mut self.buffer).await? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            SMALL_READ.. if !self.is_slow => self.read_size = LARGE_READ,
            _ => {}
        }
        Ok(())
    }
}

/// What the rig needs of a request's or a response's head.
pub struct Head {
    pub status: Option<u16>,
    pub request_id: Option<u64>,
    pub closes: bool,
    pub body: Body,
}

impl Head {
    fn parse(text: &str) -> Option<Self> {
        let mut lines = text.lines();
        let status = lines.next()?.split(' ').nth(1)?.parse().ok();
        let mut head = Self { status, request_id: None, closes: false, body: Body::Length(0) };
        for (name, value) in lines.filter_map(|line| line.split_once(':')) {
            let value = value.trim();
            match name.to_ascii_lowercase().as_str() {
                "content-length" => head.body = Body::Length(value.parse().ok()?),
                "transfer-encoding" => head.body = Body::ChunkSize,
                "connection" => head.closes = value.eq_ignore_ascii_case("close"),
                "x-request-id" => head.request_id = value.parse().ok(),
                _ => {}
            }
        }
        Some(head)
    }
}

/// A reader's position in a body, with the bytes that are left of the body or the chunk.
pub enum Body {
    Length(usize),
    ChunkSize,
    Chunk(usize),
}

/// A loopback port that stays reserved while nothing listens on it.
///
/// The socket is bound but never listens: connections are refused, the kernel gives the port to
/// nobody else, and a server that sets `SO_REUSEADDR` can take it.
pub struct Port {
    pub address: SocketAddr,
    _claim: TcpSocket,
}

impl Port {
    pub fn reserve() -> io::Result<Self> {
        let claim = bind((Ipv4Addr::LOCALHOST, 0).into())?;
        Ok(Self { address: claim.local_addr()?, _claim: claim })
    }

    pub fn listen(&self) -> io::Result<TcpListener> {
        bind(self.address)?.listen(4096)
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn malformed(part: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("malformed {part}"))
}

/// Thousands of connections carry only small events; one that fills this moves on to large reads.
pub const SMALL_READ: usize = 4096;
const LARGE_READ: usize = 64 * 1024;
const SLOW_WRITE: usize = 200;
pub const SLOW_PAUSE: Duration = Duration::from_millis(10);
