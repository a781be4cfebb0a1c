//! Keeps a panic to the request that caused it.
//!
//! After one, no block count can be trusted, so the cache is emptied and every sequence goes back to its
//! last accepted token, as if preempted. A step serves many sequences, so unless the culprit is known,
//! each then runs alone for a chunk. One that panics alone is the culprit.

use std::panic::{AssertUnwindSafe, catch_unwind};

use game_kernels::{Row, Segment};

use super::Scheduler;
use crate::Error;

impl Scheduler {
    pub(super) fn contain(&mut self, work: fn(&mut Self)) {
        if catch_unwind(AssertUnwindSafe(|| work(self))).is_ok() {
            return;
        }
        self.blocks.reset();
        // A model that cannot run one token, as after a fault on a GPU, panics again and ends the engine.
        self.batch.clear();
        self.batch.push(Segment { blocks: vec![0], ..Segment::default() }, [Row::default()]);
        let _ = self.model.step(&self.batch);

        let culprit = self.advancing.take().or(self.running.iter().position(|sequence| sequence.suspect));
        for (index, mut sequence) in self.running.drain(..).enumerate().rev() {
            if Some(index) == culprit {
                sequence.fail(Error::fault());
            } else {
                sequence.restart();
                sequence.suspect = culprit.is_none();
                self.waiting.push_front(sequence);
            }
        }
    }

    /// Sends sequences that are in the clear to wait behind the suspects.
    pub(super) fn make_way_for_suspects(&mut self) {
        let suspects = self.waiting.iter().take_while(|sequence| sequence.suspect).count();
        while suspects > 0 && self.running.last().is_some_and(|sequence| !sequence.suspect) {
            self.requeue_youngest(suspects);
        }
    }
}

#[cfg(test)]
mod tests {
    use game_core::{HeadEdit, HeadStats};
    use game_kernels::{Batch, Picked};
    use game_model::{Model, Objective};

    use crate::{Engine, Error, Event, Generation, Mode, Options, Prompt, Request, Token};

    /// A prompt that starts with one of these sets off a fault once it is some way into its answer.
    const IN_THE_STEP: u32 = 201;
    const IN_ITS_RESULTS: u32 = 202;
    const FOR_GOOD: u32 = 203;

    struct Faulty {
        model: Box<dyn Model>,
        /// Each sequence's first token, by its first block.
        firsts: std::collections::HashMap<u32, u32>,
        broken: bool,
    }

    impl Model for Faulty {
        fn step(&mut self, batch: &Batch) -> game_model::Result<Vec<Option<Picked>>> {
            assert!(!self.broken);
            let mut picked = self.model.step(batch)?;
            for (row, picked) in picked.iter_mut().enumerate() {
                match batch.place(row) {
                    (segment, 0) => drop(self.firsts.insert(segment.blocks[0], batch.rows()[row].token)),
                    (segment, 30..) => match self.firsts[&segment.blocks[0]] {
                        IN_THE_STEP => panic!("in the step"),
                        // The sequence expects a token.
                        IN_ITS_RESULTS => *picked = None,
                        first => self.broken |= first == FOR_GOOD,
                    },
                    _ => {}
                }
            }
            Ok(picked)
        }

        fn stats(&self, row: usize) -> &[HeadStats] {
            self.model.stats(row)
        }

        fn masses(&self) -> &[f32] {
            self.model.masses()
        }

        fn hidden(&self, row: usize) -> &[f32] {
            self.model.hidden(row)
        }

        fn gradient(
            &mut self,
            batch: &Batch,
            objective: Objective,
        ) -> game_model::Result<Option<Vec<HeadEdit>>> {
            self.model.gradient(batch, objective)
        }
    }

    fn start() -> Engine {
        let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");
        let (model, profile) =
            (format!("{fixtures}/models/llama2"), Some(format!("{fixtures}/profile-format-1.json").into()));
        let options = Options { model, profile, mode: Some(Mode::Detect), ..Options::default() };
        crate::load::start(&options, |model| {
            Box::new(Faulty { model, firsts: Default::default(), broken: false })
        })
        .unwrap()
    }

    fn submit(engine: &Engine, first: u32) -> Generation {
        let request = Request::new(Prompt::Tokens((first..first + 20).collect()));
        engine.submit(Request { max_tokens: Some(200), ignore_eos: true, ..request }).unwrap()
    }

    fn events(mut generation: Generation) -> Result<Vec<Vec<Token>>, Error> {
        let tokens = |event| if let Event::Delta(delta) = event { delta.tokens } else { unreachable!() };
        std::iter::from_fn(|| generation.blocking_next()).map(|event| event.map(tokens)).collect()
    }

    #[test]
    fn a_panic_ends_its_own_request_and_changes_no_other() {
        let engine = start();
        let expected = [10, 40, 70].map(|first| events(submit(&engine, first)).unwrap());
        for fault in [IN_THE_STEP, IN_ITS_RESULTS] {
            let [a, faulty, b, c] = [10, fault, 40, 70].map(|first| submit(&engine, first));
            assert!(matches!(events(faulty), Err(Error::Failed(_))), "{fault}");
            assert_eq!([a, b, c].map(|generation| events(generation).unwrap()), expected);
        }
    }

    #[test]
    fn a_model_that_stays_broken_stops_the_engine() {
        let engine = start();
        assert_eq!(events(submit(&engine, FOR_GOOD)), Err(Error::Stopped));
        while engine.is_running() {
            std::thread::yield_now();
        }
    }
}
