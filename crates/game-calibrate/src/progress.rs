use std::time::{Duration, Instant};

use indicatif::HumanDuration;

const INTERVAL: Duration = Duration::from_secs(15);
/// A quicker step was read back from the journal, and says nothing of the pace.
const REPLAYED: Duration = Duration::from_millis(50);

/// Logs how many rows are done, and the time left.
pub struct Progress {
    total: usize,
    done: usize,
    timed: (usize, Duration),
    stepped: Instant,
    logged: Option<Instant>,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        Self { total, done: 0, timed: Default::default(), stepped: Instant::now(), logged: None }
    }

    pub fn advance(&mut self, rows: usize, status: &str) {
        let elapsed = std::mem::replace(&mut self.stepped, Instant::now()).elapsed();
        self.done += rows;
        if elapsed < REPLAYED {
            return;
        }
        self.timed = (self.timed.0 + rows, self.timed.1 + elapsed);
        if self.logged.is_none_or(|logged| logged.elapsed() >= INTERVAL) {
            let left = self
                .timed
                .1
                .mul_f64(self.total.saturating_sub(self.done) as f64 / self.timed.0.max(1) as f64);
            tracing::info!("{} of {} rows, {} left: {status}", self.done, self.total, HumanDuration(left));
            self.logged = Some(Instant::now());
        }
    }
}
