//! Gives each distinct name a small number, so that a row need not hold strings.

use std::collections::HashMap;
use std::sync::Arc;

/// This table gives each distinct name a number. Names beyond [`MAX_NAMES`] share that of
/// [`OTHER`].
#[derive(Debug, Default)]
pub struct NameTable {
    numbers: HashMap<Arc<str>, u16>,
    names: Vec<Arc<str>>,
    pub has_overflowed: bool,
}

impl NameTable {
    /// The name's number. A new name gets the next one.
    pub fn number(&mut self, name: &str) -> u16 {
        if let Some(&number) = self.numbers.get(name) {
            return number;
        }
        if self.names.len() >= MAX_NAMES && name != OTHER {
            self.has_overflowed = true;
            return self.number(OTHER);
        }
        let number = self.names.len() as u16;
        let name = Arc::<str>::from(name);
        self.numbers.insert(name.clone(), number);
        self.names.push(name);
        number
    }

    pub fn name(&self, number: u16) -> &str {
        &self.names[usize::from(number)]
    }

    /// For each number, the place of its name in alphabetical order.
    pub fn ranks(&self) -> Vec<usize> {
        let mut sorted: Vec<_> = self.iter().collect();
        sorted.sort_unstable();
        self.iter().map(|name| sorted.partition_point(|&other| other < name)).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(|name| &**name)
    }
}

/// A limit is needed since clients choose model names and header values, and each group's
/// statistics take about 1 KiB.
pub const MAX_NAMES: usize = 20_000;
pub const OTHER: &str = "other";
