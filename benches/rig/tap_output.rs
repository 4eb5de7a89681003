//! Reads tokentap's metrics and its request log.

use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use serde::Deserialize;
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::http::Connection;
use crate::{Result, TIMEOUT};

/// One scrape: the value of each series, by its name and labels as they were written.
#[derive(Default)]
pub struct Metrics(HashMap<String, f64>);

impl Metrics {
    /// It leaves out the histograms' buckets, which are most of the page and which nothing checks.
    pub async fn scrape(admin: SocketAddr) -> Result<Self> {
        let page = String::from_utf8(get(admin, "/metrics").await?)?;
        let samples = page.lines().filter_map(|line| line.strip_prefix("tokentap_"));
        let samples = samples.filter(|line| {
            !line.split_once('{').is_some_and(|(name, _)| name.ends_with("_bucket"))
        });
        let parse = |line: &str| -> Result<_> {
            let (series, value) = line.rsplit_once(' ').ok_or("a sample without a value")?;
            Ok((series.to_owned(), value.parse()?))
        };
        samples.map(parse).collect::<Result<_>>().map(Self)
    }

    /// The sum over the series of `tokentap_{name}` that have all of `labels`.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let wanted: Vec<_> =
            labels.iter().map(|(key, value)| format!("{key}=\"{value}\"")).collect();
        let matches = |series: &str| {
            let mut parts = series.split(['{', ',', '}']);
            parts.next() == Some(name)
                && wanted.iter().all(|label| parts.clone().any(|part| part == label))
        };
        let values =
            self.0.iter().filter(|(series, _)| series.starts_with(name) && matches(series));
        values.fold(0.0, |sum, (_, value)| sum + value)
    }

    /// An error unless [`Self::sum`] is `expected`.
    pub fn expect(&self, name: &str, labels: &[(&str, &str)], expected: u64) -> Result<()> {
        match self.sum(name, labels) {
            sum if sum == expected as f64 => Ok(()),
            sum => Err(format!("tokentap_{name} {labels:?} is {sum}, not {expected}").into()),
        }
    }

    /// Takes in a later scrape, in which no counter may have fallen. The counters of series that
    /// have expired are kept, so that totals hold over hours.
    pub fn advance(&mut self, later: Self) -> Result<()> {
        self.0.retain(|series, _| {
            series.split('{').next().is_some_and(|name| name.ends_with("_total"))
        });
        for (series, value) in later.0 {
            if let Some(earlier) = self.0.get(&series).filter(|earlier| **earlier > value) {
                return Err(format!("tokentap_{series} fell from {earlier} to {value}").into());
            }
            self.0.insert(series, value);
        }
        Ok(())
    }

    /// Adds the values of another process.
    pub fn add(&mut self, other: &Self) {
        for (series, value) in &other.0 {
            *self.0.entry(series.clone()).or_default() += value;
        }
    }
}

/// The body of a page on the admin port.
pub async fn get(admin: SocketAddr, path: &str) -> Result<Vec<u8>> {
    let fetch = async {
        let mut connection = Connection::open(admin).await?;
        let request = format!("GET {path} HTTP/1.1\r\nhost: {admin}\r\n\r\n");
        connection.send(request.as_bytes(), &[]).await?;
        let mut head = connection.head().await?;
        if head.status != Some(200) {
            return Err(format!("{path} answered with status {:?}", head.status).into());
        }
        let mut page = Vec::new();
        while let Some(piece) = connection.piece(&mut head.body).await? {
            page.extend_from_slice(&piece);
            // A large page must not hold up the streams that share this thread.
            yield_now().await;
        }
        Ok(page)
    };
    timeout(TIMEOUT, fetch).await.map_err(|_| format!("{path} did not answer"))?
}

/// One line of the request log.
#[derive(Deserialize)]
pub struct Record {
    request_id: String,
    pub outcome: String,
    pub verdict: String,
    pub output_tokens: Option<u64>,
    pub ttft_seconds: Option<f64>,
    pub tpot_seconds: Option<f64>,
}

impl Record {
    /// The log's whole lines, by their `x-request-id`.
    pub fn read_all(log: &Path) -> Result<HashMap<u64, Self>> {
        let text = fs::read_to_string(log)?;
        let mut records = HashMap::new();
        for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let record: Self = serde_json::from_str(line)?;
            let id = record.request_id.parse()?;
            if records.insert(id, record).is_some() {
                return Err(format!("request {id} is in the log twice").into());
            }
        }
        Ok(records)
    }
}
