use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::client::Timing;

#[derive(Serialize)]
pub struct Report {
    requests: usize,
    concurrency: usize,
    seconds: f64,
    prompt_tokens: u64,
    output_tokens: u64,
    /// Over the whole run, prefill included.
    output_tokens_per_second: f64,
    time_to_first_token_ms: Option<Percentiles>,
    /// Per request, for the tokens after its first frame. `None` if no answer had any.
    time_per_token_ms: Option<Percentiles>,
    longest_gap_ms: f64,
}

#[derive(Debug, PartialEq, Serialize)]
struct Percentiles {
    p50: f64,
    p99: f64,
}

impl Percentiles {
    /// By nearest rank.
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let rank =
            |percent: usize| values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied();
        Some(Self { p50: rank(50)?, p99: rank(99)? })
    }
}

fn ms(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

impl Report {
    pub fn new(timings: &[Timing], elapsed: Duration, concurrency: usize) -> Self {
        let output_tokens = timings.iter().map(|timing| timing.output_tokens).sum();
        let longer = timings.iter().filter(|timing| timing.output_tokens > timing.first_tokens);
        Self {
            requests: timings.len(),
            concurrency,
            seconds: elapsed.as_secs_f64(),
            prompt_tokens: timings.iter().map(|timing| timing.prompt_tokens).sum(),
            output_tokens,
            output_tokens_per_second: output_tokens as f64 / elapsed.as_secs_f64(),
            time_to_first_token_ms: Percentiles::of(timings.iter().map(|timing| ms(timing.first))),
            time_per_token_ms: Percentiles::of(longer.map(|timing| {
                ms(timing.total - timing.first) / (timing.output_tokens - timing.first_tokens) as f64
            })),
            longest_gap_ms: ms(timings.iter().map(|timing| timing.longest_gap).max().unwrap_or_default()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "requests             {}, {} at a time, in {:.1} s",
            self.requests, self.concurrency, self.seconds
        )?;
        writeln!(f, "tokens               {} in, {} out", self.prompt_tokens, self.output_tokens)?;
        writeln!(f, "output tokens/s      {:.1}", self.output_tokens_per_second)?;
        for (name, times) in [
            ("time to first token", &self.time_to_first_token_ms),
            ("time per token", &self.time_per_token_ms),
        ] {
            if let Some(Percentiles { p50, p99 }) = times {
                writeln!(f, "{name:<21}p50 {p50:.1} ms, p99 {p99:.1} ms")?;
            }
        }
        write!(f, "longest gap          {:.1} ms", self.longest_gap_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        assert_eq!(
            Percentiles::of((1..=200).rev().map(f64::from)),
            Some(Percentiles { p50: 100.0, p99: 198.0 })
        );
        assert_eq!(Percentiles::of([7.0].into_iter()), Some(Percentiles { p50: 7.0, p99: 7.0 }));
        assert_eq!(Percentiles::of([].into_iter()), None);
    }

    #[test]
    fn a_first_chunk_does_not_flatter_the_time_per_token() {
        let second = Duration::from_secs(1);
        let timing = Timing {
            prompt_tokens: 5,
            output_tokens: 18,
            first: second,
            first_tokens: 8,
            total: 2 * second,
            longest_gap: second,
        };
        let report = Report::new(&[timing], 2 * second, 1);
        assert_eq!((report.output_tokens_per_second, report.time_per_token_ms.unwrap().p50), (9.0, 100.0));
    }
}
