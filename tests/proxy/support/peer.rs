//! One end of a connection, which speaks HTTP/1.1 byte by byte and shares no code with the proxy.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{FINISH, LAST_CHUNK, STREAM_HEAD, TOKEN, Value, chunk, soon};

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub struct Peer(pub BufReader<Box<dyn Io>>);

#[derive(Debug, Default)]
pub struct Message {
    pub head: String,
    pub body: Vec<u8>,
    pub trailers: String,
}

impl Peer {
    pub fn new(io: impl Io + 'static) -> Self {
        Self(BufReader::with_capacity(64 << 10, Box::new(io)))
    }

    pub async fn connect(address: SocketAddr) -> Self {
        let socket = soon("a connection", TcpStream::connect(address)).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self::new(socket)
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.try_send(bytes).await.unwrap();
    }

    pub async fn try_send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        soon("room to write", self.0.write_all(bytes.as_ref())).await?;
        soon("room to write", self.0.flush()).await
    }

    /// Repeats `filler` until the other end takes no more, and returns how many bytes it took.
    pub async fn fill(&mut self, filler: &str) -> usize {
        let (block, mut sent) = (filler.repeat((64 << 10) / filler.len() + 1), 0);
        loop {
            let write = self.0.write(&block.as_bytes()[sent % filler.len()..]);
            let Ok(Ok(count)) = timeout(Duration::from_millis(200), write).await else {
                return sent;
            };
            sent += count;
            assert!(sent < 256 << 20, "nothing holds the sender back");
        }
    }

    pub async fn stop_sending(&mut self) {
        self.0.shutdown().await.unwrap();
    }

    pub async fn ask(&mut self, request: impl AsRef<[u8]>) -> Message {
        self.send(request).await;
        self.message().await
    }

    /// Whether a byte comes before the connection's end.
    pub async fn has_more(&mut self) -> bool {
        self.0.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty())
    }

    pub async fn head(&mut self) -> Message {
        Message { head: self.lines().await, ..Message::default() }
    }

    /// A head and the body that it announces.
    pub async fn message(&mut self) -> Message {
        let mut message = self.head().await;
        if let Some(length) = message.header("content-length") {
            message.body = self.take(length.parse().unwrap()).await;
        } else if message.header("transfer-encoding").is_some() {
            while let Some(chunk) = self.chunk().await {
                message.body.extend(chunk);
            }
            message.trailers = self.lines().await;
        }
        message
    }

    /// The next bytes must be these.
    pub async fn expect(&mut self, text: &str) {
        assert_eq!(String::from_utf8_lossy(&self.take(text.len()).await), text);
    }

    /// The next chunks must add up to this.
    pub async fn expect_chunks(&mut self, text: &str) {
        let mut joined = Vec::new();
        while joined.len() < text.len() {
            joined.extend(self.chunk().await.expect("the body ended early"));
        }
        assert_eq!(String::from_utf8_lossy(&joined), text);
    }

    /// All that comes until the connection is closed or reset.
    pub async fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        _ = soon("the connection's end", self.0.read_to_end(&mut bytes)).await;
        String::from_utf8_lossy(&bytes).into()
    }

    /// As the upstream: sends a head and a token, and sees them reach the client.
    pub async fn begin_stream(&mut self, client: &mut Self) {
        self.send(STREAM_HEAD.to_owned() + &chunk(TOKEN)).await;
        assert_eq!(client.head().await.status(), 200);
        client.expect_chunks(TOKEN).await;
    }

    /// As the upstream: ends the stream, and sees that reach the client.
    pub async fn finish_stream(&mut self, client: &mut Self) {
        self.send(chunk(FINISH) + LAST_CHUNK).await;
        client.expect_chunks(FINISH).await;
        client.expect(LAST_CHUNK).await;
    }

    pub async fn take(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        soon("more bytes", self.0.read_exact(&mut bytes)).await.unwrap();
        bytes
    }

    async fn chunk(&mut self) -> Option<Vec<u8>> {
        let size = usize::from_str_radix(self.line().await.trim_end(), 16).unwrap();
        if size == 0 {
            return None;
        }
        let data = self.take(size).await;
        self.expect("\r\n").await;
        Some(data)
    }

    /// Up to an empty line.
    async fn lines(&mut self) -> String {
        let mut lines = String::new();
        loop {
            match self.line().await.as_str() {
                "\r\n" => return lines,
                line => lines += line,
            }
        }
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        soon("a line", self.0.read_line(&mut line)).await.unwrap();
        assert!(line.ends_with("\r\n"), "the connection ended at {line:?}");
        line
    }
}

impl Message {
    pub fn first_line(&self) -> &str {
        self.head.lines().next().unwrap()
    }

    pub fn status(&self) -> u16 {
        self.head.split(' ').nth(1).unwrap().parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().skip(1).filter_map(|line| line.split_once(':'));
        fields.find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    /// The header lines by name. Those of one name keep their order, which alone has a meaning.
    pub fn fields(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.head.lines().skip(1).collect();
        lines.sort_by_key(|line| line.split(':').next().map(str::to_ascii_lowercase));
        lines
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// The status and the code of an answer of the proxy's own.
    pub fn failure(&self) -> (u16, String) {
        assert_eq!(self.header("content-type"), Some("application/json"), "{self:?}");
        let error = &serde_json::from_slice::<Value>(&self.body).unwrap()["error"];
        assert!(error["message"].is_string() && error["type"].is_string(), "{error}");
        assert!(!self.text().contains("127.0.0.1") && !self.text().contains("localhost"));
        (self.status(), error["code"].as_str().unwrap().into())
    }
}
