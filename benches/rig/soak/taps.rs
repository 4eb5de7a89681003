//! The tap that serves now together with those that it has replaced, and their sums.

use std::collections::HashMap;
use std::{iter, mem};

use rustix::process::Signal;

use crate::instance::Instance;
use crate::proxy::Settings;
use crate::tap_output::{self, Metrics, Record};
use crate::testbed::Testbed;
use crate::{Result, wait_until};

/// All the processes that have served on one port.
pub struct Taps {
    /// These drain and then linger. They come first, so that they stop before their upstream does.
    replaced: Vec<Replaced>,
    pub testbed: Testbed,
    /// The metrics of the tap that serves now.
    pub metrics: Metrics,
}

impl Taps {
    pub fn new(testbed: Testbed) -> Self {
        Self { replaced: Vec::new(), testbed, metrics: Metrics::default() }
    }

    /// Starts a new tap on the same port, and tells the old one to shut down.
    pub async fn replace(&mut self, settings: &Settings) -> Result<()> {
        let instance = self.testbed.start_successor(settings).await?;
        instance.signal(Signal::TERM)?;
        self.replaced.push(Replaced { instance, metrics: mem::take(&mut self.metrics) });
        Ok(())
    }

    pub fn replacements(&self) -> usize {
        self.replaced.len()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        for instance in self.instances() {
            instance.signal(signal)?;
        }
        Ok(())
    }

    /// Scrapes the tap that serves now, which must be ready.
    pub async fn scrape(&mut self) -> Result<()> {
        let admin = self.testbed.instance.endpoints.admin;
        tap_output::get(admin, "/readyz").await?;
        self.metrics.advance(Metrics::scrape(admin).await?)
    }

    /// Scrapes every tap, and adds their metrics up.
    pub async fn scrape_all(&mut self) -> Result<Metrics> {
        self.scrape().await?;
        let mut total = Metrics::default();
        total.add(&self.metrics);
        for Replaced { instance, metrics } in &mut self.replaced {
            metrics.advance(Metrics::scrape(instance.endpoints.admin).await?)?;
            total.add(metrics);
        }
        Ok(total)
    }

    /// The most descriptors that any one tap has open.
    pub fn most_descriptors(&self) -> Result<usize> {
        let mut most = 0;
        for instance in self.instances() {
            most = most.max(instance.processes.descriptors()?);
        }
        Ok(most)
    }

    /// The lines of all logs, once there are that many.
    pub async fn records(&self, count: usize) -> Result<HashMap<u64, Record>> {
        let mut records = HashMap::new();
        let complete = wait_until("the logs have every request", async || {
            records.clear();
            for instance in self.instances() {
                for (id, record) in Record::read_all(&instance.endpoints.request_log())? {
                    if records.insert(id, record).is_some() {
                        return Err(format!("request {id} is in two logs").into());
                    }
                }
            }
            Ok(records.len() >= count)
        })
        .await;
        complete.map_err(|error| format!("{error} ({} of {count})", records.len()))?;
        Ok(records)
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        for replaced in &mut self.replaced {
            replaced.instance.ensure_running()?;
        }
        self.testbed.instance.ensure_running()
    }

    pub async fn stop(&mut self) -> Result<()> {
        for replaced in &mut self.replaced {
            replaced.instance.stop().await?;
        }
        self.testbed.instance.stop().await
    }

    fn instances(&self) -> impl Iterator<Item = &Instance> {
        let replaced = self.replaced.iter().map(|replaced| &replaced.instance);
        replaced.chain(iter::once(&self.testbed.instance))
    }
}

struct Replaced {
    instance: Instance,
    metrics: Metrics,
}
