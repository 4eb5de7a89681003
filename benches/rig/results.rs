//! Samples from several rounds, summed up as medians, ranges and ratios.

use std::fmt;

use serde::Serialize;

/// A measure says what a row of results shows. For its ratio, less is better.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Measure {
    pub title: &'static str,
    pub unit: &'static str,
    /// The highest ratio that is acceptable.
    pub must: Option<f64>,
    /// The ratio to work toward.
    pub aim: Option<f64>,
}

impl Measure {
    pub const fn new(title: &'static str, unit: &'static str) -> Self {
        Self { title, unit, must: None, aim: None }
    }

    pub const fn must(self, ratio: f64) -> Self {
        Self { must: Some(ratio), ..self }
    }

    pub const fn aim(self, ratio: f64) -> Self {
        Self { aim: Some(ratio), ..self }
    }

    pub fn standing(&self, ratio: f64) -> Option<Rating> {
        match (self.must, self.aim) {
            (_, Some(aim)) if ratio <= aim => Some(Rating::MeetsAim),
            (Some(must), _) if ratio <= must => Some(Rating::MeetsMust),
            (Some(_), _) => Some(Rating::MissesMust),
            (None, _) => None,
        }
    }
}

/// A rating says how a ratio compares with its measure's `must` and `aim`.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rating {
    MeetsAim,
    MeetsMust,
    MissesMust,
}

/// All the samples of a run, in the order in which they were taken.
#[derive(Default)]
pub struct Samples(Vec<Sample>);

impl Samples {
    /// Adds one round's `value` for `name`, which is to be compared with the best of `against`.
    pub fn add(&mut self, measure: Measure, name: &str, against: &[&str], value: f64) {
        let against = against.iter().map(|&name| name.to_owned()).collect();
        self.0.push(Sample { measure, name: name.to_owned(), against, value });
    }

    pub fn summarize(&self) -> Results {
        let mut rows = Vec::<Row>::new();
        for Sample { measure, .. } in &self.0 {
            if rows.iter().all(|row| row.measure != *measure) {
                rows.push(self.row(*measure));
            }
        }
        Results { rows }
    }

    fn row(&self, measure: Measure) -> Row {
        let mut figures = Vec::<Figure>::new();
        for sample in self.0.iter().filter(|sample| sample.measure == measure) {
            if figures.iter().all(|figure| figure.name != sample.name) {
                let rounds = self.rounds(measure, &sample.name);
                figures.push(Figure {
                    name: sample.name.clone(),
                    spread: Spread::of(&rounds),
                    ratio: self.ratio(sample, &rounds),
                    rounds,
                });
            }
        }
        Row { measure, figures }
    }

    /// Ratios are taken within each round, so that a slow spell of the machine affects both sides.
    fn ratio(&self, sample: &Sample, rounds: &[f64]) -> Option<Ratio> {
        let (against, theirs) = (sample.against.iter())
            .map(|name| (name, self.rounds(sample.measure, name)))
            .filter(|(_, rounds)| !rounds.is_empty())
            .min_by(|(_, a), (_, b)| quantile(a, 0.5).total_cmp(&quantile(b, 0.5)))?;
        let ratios: Vec<_> =
            rounds.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
        let spread = Spread::of(&ratios);
        Some(Ratio {
            against: against.clone(),
            spread,
            standing: sample.measure.standing(spread.median),
        })
    }

    fn rounds(&self, measure: Measure, name: &str) -> Vec<f64> {
        let samples =
            self.0.iter().filter(|sample| sample.measure == measure && sample.name == name);
        samples.map(|sample| sample.value).collect()
    }
}

struct Sample {
    measure: Measure,
    name: String,
    against: Vec<String>,
    value: f64,
}

/// The results sum up a run, with a row for each measure.
#[derive(Serialize)]
pub struct Results {
    pub rows: Vec<Row>,
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = self.rows.iter().flat_map(|row| &row.figures);
        let width = figures.map(|figure| figure.name.chars().count()).max().unwrap_or(0);
        writeln!(f, "Medians over the rounds, with the lowest and the highest round.")?;
        for Row { measure, figures } in &self.rows {
            write!(f, "\n{} ({})", measure.title, measure.unit)?;
            for (word, bound) in [("must", measure.must), ("aim", measure.aim)] {
                if let Some(bound) = bound {
                    write!(f, ", {word} {bound}×")?;
                }
            }
            writeln!(f)?;
            for Figure { name, spread, ratio, .. } in figures {
                match ratio {
                    Some(ratio) => {
                        writeln!(f, "  {name:width$}  {:32}{ratio}", spread.to_string())?
                    }
                    None => writeln!(f, "  {name:width$}  {spread}")?,
                }
            }
        }
        Ok(())
    }
}

/// A row holds the figures of one measure.
#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub measure: Measure,
    pub figures: Vec<Figure>,
}

/// One proxy's result for one measure.
#[derive(Serialize)]
pub struct Figure {
    pub name: String,
    #[serde(flatten)]
    pub spread: Spread,
    pub rounds: Vec<f64>,
    pub ratio: Option<Ratio>,
}

/// A ratio compares a figure with the best of its peers.
#[derive(Serialize)]
pub struct Ratio {
    pub against: String,
    #[serde(flatten)]
    pub spread: Spread,
    pub standing: Option<Rating>,
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Spread { median, lowest, highest } = self.spread;
        write!(f, "{median:.2}× {} ({lowest:.2} to {highest:.2})", self.against)?;
        f.write_str(match self.standing {
            Some(Rating::MeetsAim) => ", meets the aim",
            Some(Rating::MeetsMust) => ", meets the must",
            Some(Rating::MissesMust) => ", MISSES the must",
            None => "",
        })
    }
}

/// The median and the range over the rounds.
#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub lowest: f64,
    pub highest: f64,
}

impl Spread {
    fn of(values: &[f64]) -> Self {
        let [lowest, median, highest] = [0.0, 0.5, 1.0].map(|share| quantile(values, share));
        Self { median, lowest, highest }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { median, lowest, highest } = self;
        let digits = match median.abs() {
            100.0.. => 0,
            10.0.. => 1,
            1.0.. => 2,
            _ => 3,
        };
        write!(f, "{median:7.digits$} ({lowest:.digits$} to {highest:.digits$})")
    }
}

/// Interpolated between the two nearest values; NaN if there are none.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else {
        return f64::NAN;
    };
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let rank = share * last as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}
