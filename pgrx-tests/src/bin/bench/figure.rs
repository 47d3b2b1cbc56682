//! Samples, and what they say against a target.

use std::time::Duration;

/// The sample of a wait that was given up.
pub const NEVER: f64 = f64::INFINITY;

#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    /// The nearest rank.
    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((share * sorted.len() as f64).ceil() as usize).max(1) - 1]
    }

    /// Of an even number, the mean of the middle two.
    pub fn median(&self) -> f64 {
        (self.quantile(0.5) + self.quantile(0.5 + 1e-9)) / 2.0
    }

    /// The 10th and 90th percentiles, which of fewer than ten samples are the extremes.
    pub fn spread(&self) -> (f64, f64) {
        (self.quantile(0.1), self.quantile(0.9))
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The baseline is at least this many times slotguard's figure.
    TimesLess(f64),
    /// slotguard's figure is at most this many times the baseline.
    AtMostTimes(f64),
    /// slotguard's figure exceeds the baseline by no more than this.
    AddsAtMost(f64),
    /// Round by round, slotguard is at most this many percent below the baseline, or within the noise.
    LosesAtMost(f64),
    /// Round by round, slotguard is at most this many percent above the baseline, and the noise is less than that.
    CostsAtMost(f64),
    AtMost(f64),
    AtLeast(f64),
}

pub struct Figure {
    pub title: String,
    pub unit: &'static str,
    pub ours: Samples,
    /// What slotguard is held against, by name.
    pub baseline: Option<(&'static str, Samples)>,
    pub target: Target,
    /// When waits were given up. Only for figures in milliseconds.
    pub limit: Duration,
}

pub struct Outcome {
    pub result: String,
    pub target: String,
    pub is_met: bool,
}

impl Figure {
    pub fn new(title: impl Into<String>, unit: &'static str, ours: Samples, target: Target) -> Figure {
        Figure { title: title.into(), unit, ours, baseline: None, target, limit: Duration::ZERO }
    }

    pub fn against(self, name: &'static str, samples: Samples) -> Figure {
        Figure { baseline: Some((name, samples)), ..self }
    }

    pub fn given_up_at(self, limit: Duration) -> Figure {
        Figure { limit, ..self }
    }

    /// The least that the value can have been.
    pub fn bounded(&self, value: f64) -> f64 {
        if value == NEVER { millis(self.limit) } else { value }
    }

    pub fn show(&self, value: f64) -> String {
        match self.unit {
            _ if value == NEVER => format!("not within {} s", self.limit.as_secs()),
            "ms" if value >= 1000.0 => format!("{} s", digits(value / 1000.0)),
            "%" => format!("{}%", digits(value)),
            unit => format!("{} {unit}", digits(value)),
        }
    }

    pub fn summary(&self, samples: &Samples) -> String {
        let (median, (low, high), count) = (self.show(samples.median()), samples.spread(), samples.0.len());
        if low == high {
            format!("{median} (n={count})")
        } else {
            format!("{median} ({} to {}, n={count})", self.show(low), self.show(high))
        }
    }

    pub fn outcome(&self) -> Outcome {
        let ours = self.ours.median();
        let theirs = self.baseline.as_ref().map_or(f64::NAN, |(_, samples)| samples.median());
        let added = || format!("{}{}", if ours < theirs { "" } else { "+" }, self.show(ours - theirs));
        let (change, noise) = self.paired_change();
        let paired = format!("{change:+.1}%, noise ±{noise:.1}%");
        let (result, target, is_met) = match self.target {
            Target::TimesLess(times) => {
                let ratio = self.bounded(theirs) / ours;
                let over = if theirs == NEVER { "over " } else { "" };
                (format!("{over}{} times less", digits(ratio)), format!("{times} times less"), ratio >= times)
            }
            Target::AtMostTimes(times) => (
                format!("{} times", digits(ours / theirs)),
                format!("at most {times} times"),
                ours <= times * theirs,
            ),
            Target::AddsAtMost(most) => {
                (added(), format!("at most +{}", self.show(most)), ours - theirs <= most)
            }
            Target::LosesAtMost(percent) => {
                (paired, format!("within {percent}%, or the noise"), -change <= percent.max(noise))
            }
            Target::CostsAtMost(percent) => {
                (paired, format!("at most +{percent}%, with less noise"), change.max(noise) <= percent)
            }
            Target::AtMost(most) => (String::new(), format!("at most {}", self.show(most)), ours <= most),
            Target::AtLeast(least) => {
                (String::new(), format!("at least {}", self.show(least)), ours >= least)
            }
        };
        Outcome { result, target, is_met }
    }

    /// The mean change from the baseline within a round, and two standard errors of it, in percent.
    fn paired_change(&self) -> (f64, f64) {
        let theirs = self.baseline.iter().flat_map(|(_, samples)| &samples.0);
        let changes: Vec<f64> =
            self.ours.0.iter().zip(theirs).map(|(ours, theirs)| 100.0 * (ours / theirs - 1.0)).collect();
        let count = changes.len() as f64;
        let mean = changes.iter().sum::<f64>() / count;
        let variance = changes.iter().map(|change| (change - mean).powi(2)).sum::<f64>() / (count - 1.0);
        (mean, 2.0 * (variance / count).sqrt())
    }
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

/// To three significant digits, or all that come before the point.
pub fn digits(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').to_owned() }
}
