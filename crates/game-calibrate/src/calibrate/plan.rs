//! Which rows each step learns from.

use game_engine::Device;
use rand::Rng;
use rand::seq::SliceRandom;

/// Prompts per step.
const MIN_BATCH: usize = 10;
pub const MAX_BATCH: usize = 64;
/// The rates and prices suit about this many steps. Noise limits the edit, so further rows make each step larger.
const STEPS: usize = 200;
const GPU_PASSES: usize = 4;

#[derive(Clone, Copy)]
pub struct Plan {
    pub passes: usize,
    pub batch: usize,
}

impl Plan {
    pub fn new(rows: usize, passes: Option<usize>, device: Device) -> Self {
        let passes = passes.unwrap_or(if device == Device::Cuda { GPU_PASSES } else { 1 });
        Self { passes, batch: (rows.saturating_mul(passes) / STEPS).clamp(MIN_BATCH, MAX_BATCH) }
    }

    /// The rows' indices, pass after pass. They come shuffled, so the first keeps their order.
    pub fn order(&self, rows: usize, rng: &mut impl Rng) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.passes).flat_map(|_| 0..rows).collect();
        order.chunks_mut(rows).skip(1).for_each(|pass| pass.shuffle(rng));
        order
    }
}

/// Whether a row is kept from a detector's first fits, to choose its penalty.
pub fn is_held_out(row: usize, rows: usize) -> bool {
    row >= rows * 17 / 20
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn each_pass_has_every_row_once_and_more_passes_make_larger_steps() {
        let plan = Plan::new(2000, Some(3), Device::Cpu);
        let mut order = plan.order(2000, &mut rand_chacha::ChaCha8Rng::seed_from_u64(0));
        assert!(order.len() == 6000 && order[2000..4000] != order[4000..]);
        for pass in order.chunks_mut(2000) {
            pass.sort_unstable();
            assert_eq!(pass, Vec::from_iter(0..2000));
        }
        assert_eq!((plan.batch, Plan::new(2000, None, Device::Cpu).batch), (30, 10));
    }
}
