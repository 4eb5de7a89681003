//! The proxy as a child process, and all that can be seen of it from outside.

use std::cell::Cell;
use std::fmt::Display;
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::process::{Pid, kill_process};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{Authority, Message, Peer, Signal, Upstream, Value, chat, eventually};

const BINARY: &str = env!("CARGO_BIN_EXE_tokentap");

pub fn binary() -> Command {
    isolated(BINARY)
}

fn isolated(program: &str) -> Command {
    let mut command = Command::new(program);
    let own =
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TOKENTAP_"));
    own.for_each(|(name, _)| _ = command.env_remove(name));
    command.stdin(Stdio::null());
    command
}

/// A proxy before its start, in a folder of its own.
pub struct Setup {
    pub command: Command,
    pub folder: TempDir,
}

impl Setup {
    pub fn new(config: impl Display) -> Self {
        Self::configured(binary(), config)
    }

    /// Runs `script` in the shell that then becomes the proxy.
    pub fn after(script: &str, config: impl Display) -> Self {
        let mut shell = isolated("sh");
        shell.args(["-c", &format!("{script}; exec \"$0\" \"$@\""), BINARY]);
        Self::configured(shell, config)
    }

    /// Without a file. The default class has no objectives, so that a slow machine misses none.
    pub fn of(mut command: Command) -> Self {
        let folder = TempDir::new().unwrap();
        command.current_dir(&folder).envs([
            ("TOKENTAP_LISTEN", "127.0.0.1:0"),
            ("TOKENTAP_ADMIN_LISTEN", "127.0.0.1:0"),
            ("TOKENTAP_REQUEST_LOG", "requests.jsonl"),
            ("TOKENTAP_SLO_PRESET", "offline"),
            ("TOKENTAP_DISCOVER", "false"),
        ]);
        Self { command, folder }
    }

    fn configured(command: Command, config: impl Display) -> Self {
        Self::of(command).file("tokentap.toml", config).args(["--config", "tokentap.toml"])
    }

    pub fn file(self, name: &str, text: impl Display) -> Self {
        fs::write(self.folder.path().join(name), text.to_string()).unwrap();
        self
    }

    pub fn args<const N: usize>(mut self, args: [&str; N]) -> Self {
        self.command.args(args);
        self
    }

    pub fn start(self) -> Tap {
        let (tap, stderr) = self.start_unheard();
        let said = tap.said.clone();
        thread::spawn(move || {
            for line in stderr.lines().map_while(Result::ok) {
                *said.lock().unwrap() += &(line + "\n");
            }
        });
        tap
    }

    /// Leaves standard error to the caller, once the addresses have been read from it.
    pub fn start_unheard(mut self) -> (Tap, BufReader<ChildStderr>) {
        let mut process = Process(self.command.stderr(Stdio::piped()).spawn().unwrap());
        let (mut stderr, mut said) =
            (BufReader::new(process.0.stderr.take().unwrap()), String::new());
        while !said.contains("admin on ") {
            assert!(stderr.read_line(&mut said).unwrap() > 0, "it did not start: {said}");
        }
        let after = |words: &str| -> Vec<SocketAddr> {
            let urls = said.lines().filter_map(|line| line.split_once(words)?.1.split_once("://"));
            urls.map(|(_, rest)| rest.split(['/', ' ', '"']).next().unwrap().parse().unwrap())
                .collect()
        };
        let (addresses, admin) = (after("listening on "), after("admin on ")[0]);
        let (said, folder) = (Arc::new(Mutex::new(said)), self.folder);
        (Tap { addresses, admin, process, folder, said, records_read: Cell::new(0) }, stderr)
    }

    /// The one line with which it refuses to start.
    pub async fn refusal(mut self) -> String {
        let mut process = Process(self.command.stderr(Stdio::piped()).spawn().unwrap());
        assert_eq!(process.exit_code().await, Some(2));
        let said = std::io::read_to_string(process.0.stderr.take().unwrap()).unwrap();
        assert_eq!(said.lines().count(), 1, "{said}");
        said
    }
}

struct Process(Child);

impl Process {
    async fn exit_code(&mut self) -> Option<i32> {
        eventually("the exit", async || self.0.try_wait().unwrap()).await.code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Tap {
    /// The main one first.
    pub addresses: Vec<SocketAddr>,
    pub admin: SocketAddr,
    process: Process,
    folder: TempDir,
    said: Arc<Mutex<String>>,
    records_read: Cell<usize>,
}

impl Tap {
    pub fn start(config: impl Display) -> Self {
        Setup::new(config).start()
    }

    /// A proxy in front of an upstream that the test plays. `more` follows the upstream's keys.
    pub fn with_upstream(more: &str) -> (Self, Upstream) {
        let upstream = Upstream::new();
        (Self::start(format!("{upstream}{more}")), upstream)
    }

    /// The same, but the proxy waits for a TLS handshake that never comes.
    pub fn stuck_connecting(limit: &str, more: &str) -> (Self, Upstream) {
        let upstream = Upstream::new();
        let table = upstream.to_string().replace("http:", "https:").replace("off", limit);
        let config = format!("{table}ca_file = 'ca.pem'\n{more}");
        (Setup::new(config).file("ca.pem", Authority::new("ca").pem()).start(), upstream)
    }

    pub async fn connect(&self) -> Peer {
        Peer::connect(self.addresses[0]).await
    }

    pub async fn send(&self, request: impl AsRef<[u8]>) -> Peer {
        let mut client = self.connect().await;
        client.send(request).await;
        client
    }

    pub async fn ask(&self, request: impl AsRef<[u8]>) -> Message {
        self.send(request).await.message().await
    }

    /// The client and the server of a chat that has had no answer yet.
    pub async fn waiting(&self, upstream: &Upstream) -> (Peer, Peer) {
        (self.send(chat()).await, upstream.request().await.0)
    }

    /// The same after its first token.
    pub async fn streaming(&self, upstream: &Upstream) -> (Peer, Peer) {
        let (mut client, mut server) = self.waiting(upstream).await;
        server.begin_stream(&mut client).await;
        (client, server)
    }

    pub async fn admin(&self, path: &str) -> Message {
        let request = format!("GET {path} HTTP/1.1\r\nHost: tap\r\nConnection: close\r\n\r\n");
        Peer::connect(self.admin).await.ask(request).await
    }

    pub async fn scrape(&self) -> Scrape {
        Scrape(self.admin("/metrics").await.text().into())
    }

    /// Waits until the series add up to `value`, and returns that scrape.
    pub async fn shows(&self, selector: &str, value: u32) -> Scrape {
        let probe =
            async || Some(self.scrape().await).filter(|all| all.sum(selector) == f64::from(value));
        eventually(&format!("{selector} to be {value}"), probe).await
    }

    pub async fn shows_above(&self, selector: &str, value: f64) -> Scrape {
        let probe = async || Some(self.scrape().await).filter(|all| all.sum(selector) > value);
        eventually(&format!("{selector} to pass {value}"), probe).await
    }

    /// Waits for the request log's next line, which must have these fields.
    pub async fn logs(&self, fields: Value) -> Value {
        let index = self.records_read.replace(self.records_read.get() + 1);
        let probe = async || self.lines("requests.jsonl").into_iter().nth(index);
        let record: Value = eventually("a line in the log", probe).await.parse().unwrap();
        for (name, value) in fields.as_object().unwrap() {
            assert_eq!(record.get(name), Some(value), "{name} of {record}");
        }
        record
    }

    /// The whole lines of a file in its folder.
    pub fn lines(&self, name: &str) -> Vec<String> {
        let text = fs::read_to_string(self.path(name)).unwrap_or_default();
        text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(Into::into).collect()
    }

    pub fn said(&self) -> String {
        self.said.lock().unwrap().clone()
    }

    /// Waits for these words on standard error, and returns their line.
    pub async fn says(&self, words: &str) -> String {
        let probe = async || self.said().lines().find(|line| line.contains(words)).map(Into::into);
        eventually(words, probe).await
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Replaces a file in one step.
    pub fn write(&self, name: &str, text: impl Display) {
        fs::write(self.path("new"), text.to_string()).unwrap();
        fs::rename(self.path("new"), self.path(name)).unwrap();
    }

    /// Sends SIGHUP, and waits for a reload with this `result`.
    pub async fn reload(&self, result: &str) {
        let selector = format!("config_reloads_total result={result}");
        let before = self.scrape().await.sum(&selector);
        self.signal(Signal::HUP);
        self.shows_above(&selector, before).await;
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.process.0)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub async fn stops_listening(&self) {
        eventually("a closed port", async || TcpStream::connect(self.addresses[0]).await.err())
            .await;
    }

    /// Waits for a clean exit, and for the last of standard error.
    pub async fn exits(&mut self) {
        assert_eq!(self.process.exit_code().await, Some(0));
        eventually("silence", async || (Arc::strong_count(&self.said) == 1).then_some(())).await;
    }

    pub async fn stop(&mut self) {
        self.signal(Signal::TERM);
        self.exits().await;
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let said = self.said();
        match thread::panicking() {
            true => eprintln!("{said}{}", self.lines("requests.jsonl").pop().unwrap_or_default()),
            false => assert!(!said.contains("please report it"), "{said}"),
        }
    }
}

pub struct Scrape(pub String);

impl Scrape {
    /// Adds up the series that match, as in `requests_total outcome=completed`.
    pub fn sum(&self, selector: &str) -> f64 {
        let mut words = selector.split(' ');
        let name = words.next().unwrap();
        let labels: Vec<_> = words.map(|pair| pair.replace('=', "=\"") + "\"").collect();
        let value = |line: &str| {
            let rest = line.trim_start_matches("tokentap_").strip_prefix(name)?;
            let matches =
                rest.starts_with(['{', ' ']) && labels.iter().all(|pair| rest.contains(pair));
            matches.then(|| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        };
        self.0.lines().filter_map(value).sum()
    }
}
