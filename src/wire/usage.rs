//! Token counts as servers report them, and the arithmetic that gives them one meaning.

use strum::{EnumCount, VariantArray};

/// What a reported number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray)]
pub enum Counter {
    /// The prompt, with its cached part.
    Input,
    /// The prompt, without its cached part.
    UncachedInput,
    CachedInput,
    /// Input that neither of the two includes: cache writes, the prompts of server-side tools.
    ExtraInput,
    /// The output, with reasoning.
    Output,
    /// The output, without the reasoning that is reported beside it.
    VisibleOutput,
    Reasoning,
    /// The output since the last event: the one count that is no running total.
    OutputStep,
    Total,
}

/// The latest value of each counter. Servers revise them, downward too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage([Option<u32>; Counter::COUNT]);

impl Usage {
    pub fn update(&mut self, newer: &Self) {
        for (&counter, count) in Counter::VARIANTS.iter().zip(newer.0) {
            self.note(counter, count);
        }
    }

    /// Adds the counts of another part of the same request.
    pub(super) fn add(&mut self, part: &Self) {
        for (sum, count) in self.0.iter_mut().zip(part.0) {
            *sum = count.map(|count| count.saturating_add(sum.unwrap_or(0))).or(*sum);
        }
    }

    /// The whole prompt, cached part included.
    pub fn input(&self) -> Option<u64> {
        let in_parts = || Some(self.get(Counter::UncachedInput)? + self.cached().unwrap_or(0));
        let prompt = self.get(Counter::Input).or_else(in_parts)?;
        Some(prompt + self.get(Counter::ExtraInput).unwrap_or(0))
    }

    pub fn cached(&self) -> Option<u64> {
        self.get(Counter::CachedInput)
    }

    /// All that was generated, reasoning included.
    pub fn output(&self) -> Option<u64> {
        let reasoning = self.reasoning().unwrap_or(0);
        let Some(output) = self.get(Counter::Output).or(self.get(Counter::OutputStep)) else {
            return self
                .get(Counter::VisibleOutput)
                .map(|visible| visible + reasoning)
                .or(self.reasoning());
        };
        // Some imitations of OpenAI leave reasoning out, which only their total gives away.
        let with_reasoning = self.input().map(|input| input + output + reasoning);
        let left_out = with_reasoning.is_some() && with_reasoning == self.get(Counter::Total);
        Some(if left_out { output + reasoning } else { output })
    }

    pub fn reasoning(&self) -> Option<u64> {
        self.get(Counter::Reasoning)
    }

    /// Nothing but zeros is a placeholder, not a report.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|count| count.unwrap_or(0) == 0)
    }

    pub(super) fn get(&self, counter: Counter) -> Option<u64> {
        self.0[counter as usize].map(u64::from)
    }

    /// Takes one more report of `counter`, if there is one.
    pub(super) fn note(&mut self, counter: Counter, count: Option<u32>) {
        let known = &mut self.0[counter as usize];
        *known = match (counter, *known, count) {
            (Counter::OutputStep, Some(steps), Some(step)) => Some(steps.saturating_add(step)),
            _ => count.or(*known),
        };
    }

    pub(super) fn set(&mut self, counter: Counter, count: Option<u32>) {
        self.0[counter as usize] = count;
    }

    /// Sets `counter` from `other`, unless it has a value of its own.
    pub(super) fn fall_back(&mut self, counter: Counter, other: Counter) {
        self.set(counter, self.0[counter as usize].or(self.0[other as usize]));
    }
}
