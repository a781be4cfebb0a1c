use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// A score, and whether its text was faithful.
pub type Scored = (f32, bool);

pub fn mean(values: impl IntoIterator<Item = f32>) -> Option<f32> {
    let (sum, count) = values.into_iter().fold((0.0, 0), |(sum, count), x| (sum + f64::from(x), count + 1));
    (count > 0).then(|| (sum / f64::from(count)) as f32)
}

/// The mean of `ours − theirs` over the rows that have both, and its standard error.
pub fn paired(pairs: impl Iterator<Item = (Option<bool>, Option<bool>)>) -> Option<(f32, f32)> {
    let differences: Vec<_> =
        pairs.filter_map(|(ours, theirs)| Some(f32::from(ours?) - f32::from(theirs?))).collect();
    let gain = mean(differences.iter().copied()).filter(|_| differences.len() > 1)?;
    let variance = mean(differences.iter().map(|x| (x - gain).powi(2)))?;
    Some((gain, (variance / (differences.len() - 1) as f32).sqrt()))
}

fn sorted(scored: &[Scored]) -> Vec<Scored> {
    let mut scored = scored.to_vec();
    scored.sort_by(|a, b| a.0.total_cmp(&b.0));
    scored
}

fn faithful(scored: &[Scored]) -> f64 {
    scored.iter().filter(|item| item.1).count() as f64
}

/// `None` unless both classes are there.
pub fn auroc(scored: &[Scored]) -> Option<f32> {
    let (mut wins, mut wrong_below) = (0.0, 0.0);
    for tie in sorted(scored).chunk_by(|a, b| a.0 == b.0) {
        let wrong = tie.len() as f64 - faithful(tie);
        wins += faithful(tie) * (wrong_below + wrong / 2.0);
        wrong_below += wrong;
    }
    let pairs = faithful(scored) * wrong_below;
    (pairs > 0.0).then(|| (wins / pairs) as f32)
}

/// The expected calibration error, over ten bins of equal width.
pub fn calibration_error(scored: &[Scored]) -> Option<f32> {
    let mut gaps = [0.0_f32; 10];
    scored
        .iter()
        .for_each(|&(score, faithful)| gaps[((score * 10.0) as usize).min(9)] += score - f32::from(faithful));
    (!scored.is_empty()).then(|| gaps.iter().map(|gap| gap.abs()).sum::<f32>() / scored.len() as f32)
}

pub struct Flagging {
    pub below: f32,
    pub precision: f32,
    pub recall: f32,
}

/// The threshold with the best F0.5 at finding hallucinations: readers soon ignore flags that cry wolf.
pub fn flagging(scored: &[Scored]) -> Option<Flagging> {
    let wrong = scored.iter().filter(|item| !item.1).count() as f32;
    let at = |below: f32| {
        let flagged = || scored.iter().filter(|item| item.0 < below);
        let caught = flagged().filter(|item| !item.1).count() as f32;
        (caught > 0.0).then(|| Flagging {
            below,
            precision: caught / flagged().count() as f32,
            recall: caught / wrong,
        })
    };
    let merit = |f: &Flagging| f.precision * f.recall / (0.25 * f.precision + f.recall);
    (1..100)
        .rev()
        .filter_map(|percent| at(percent as f32 / 100.0))
        .max_by(|a, b| merit(a).total_cmp(&merit(b)))
}

/// An even sample of a stream, in bounded memory.
pub struct Reservoir<T> {
    pub items: Vec<T>,
    pub seen: usize,
    capacity: usize,
    rng: ChaCha8Rng,
}

impl<T> Reservoir<T> {
    pub fn new(capacity: usize) -> Self {
        Self { items: Vec::new(), seen: 0, capacity, rng: ChaCha8Rng::seed_from_u64(0) }
    }

    pub fn push(&mut self, item: T) {
        self.seen += 1;
        if self.items.len() < self.capacity {
            self.items.push(item);
        } else if let Some(slot) = self.items.get_mut(self.rng.random_range(0..self.seen)) {
            *slot = item;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auroc_is_the_share_of_pairs_in_order() {
        let rng = &mut ChaCha8Rng::seed_from_u64(1);
        let scored: Vec<Scored> =
            (0..200).map(|_| (rng.random_range(0..20) as f32, rng.random_bool(0.3))).collect();
        let pairs = scored
            .iter()
            .filter(|a| a.1)
            .flat_map(|a| scored.iter().filter(|b| !b.1).map(|b| (a.0 - b.0).clamp(-1.0, 1.0) / 2.0 + 0.5));
        assert!((auroc(&scored).unwrap() - mean(pairs).unwrap()).abs() < 1e-6);
        assert_eq!(auroc(&[(0.1, true), (0.2, true)]), None);
    }

    #[test]
    fn small_cases_by_hand() {
        let scored = [(0.25, false), (0.25, false), (0.75, true), (0.75, false), (1.0, true)];
        assert_eq!(calibration_error(&scored), Some(0.2));
        let Flagging { below, precision, recall } = flagging(&scored).unwrap();
        assert_eq!((below, precision, recall), (0.26, 1.0, 2.0 / 3.0));
        let pairs =
            [(true, false), (true, false), (false, true), (true, true)].map(|(a, b)| (Some(a), Some(b)));
        let (gain, error) = paired(pairs.into_iter().chain([(None, Some(true))])).unwrap();
        assert!(gain == 0.25 && (error - 0.478_714).abs() < 1e-5);
    }

    #[test]
    fn a_reservoir_favours_no_part_of_its_stream() {
        let mut reservoir = Reservoir::new(1000);
        (0..20_000).for_each(|x| reservoir.push(x as f32));
        assert!(reservoir.items.len() == 1000 && (mean(reservoir.items).unwrap() - 10_000.0).abs() < 500.0);
    }
}
