//! Any text is refused as a profile, or is one that can be saved, opened again whole, and run.

#![no_main]

use std::sync::Arc;

use game_core::{Guard, HeadStats, Lens, Mode, Next, Profile, Reading};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = Lens::from_json(text);
    let Ok(profile) = Profile::from_json(text) else { return };
    assert_eq!(Profile::from_json(&profile.to_json()).unwrap(), profile);

    let (heads, hidden_size) = (profile.model.all_heads(), profile.model.hidden_size.unwrap_or(0));
    let head = HeadStats { sink: 0.5, context: 0.25, peak: 0.1, lookback: 0.3 };
    let reading =
        Reading { heads: vec![head; heads], hidden: vec![1.0; hidden_size.min(text.len())], logprob: -1.0 };
    for profile in profile.for_responses().into_iter().chain([profile]).map(Arc::new) {
        for mode in [Mode::Detect, Mode::Edit, Mode::Steer, Mode::Resample] {
            let mut guard = Guard::new(profile.clone(), profile.defaults_in(mode), true);
            let verdict = (0..20).find_map(|token| match guard.observe(token, reading.clone(), true) {
                Next::Accept(verdict) => Some(verdict),
                _ => None,
            });
            assert!((0.0..=1.0).contains(&verdict.unwrap().score));
        }
    }
});
