//! What to make of one row of logits.

#[derive(Clone, Debug)]
pub struct Pick {
    pub target: Target,
    /// If set, log-probabilities are returned, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Target {
    /// The token is known, and only its log-probability is wanted.
    Given(u32),
    Draw(Draw),
}

/// One draw, applied in the order of its fields. It carries its own random number, so it is a pure
/// function of the logits.
#[derive(Clone, Debug)]
pub struct Draw {
    /// Distinct tokens whose logits are moved towards minus infinity by `repetition_penalty`.
    pub repeated: Vec<u32>,
    pub repetition_penalty: f32,
    /// Added to logits. A token may appear more than once.
    pub bias: Vec<(u32, f32)>,
    /// 0 is greedy.
    pub temperature: f32,
    pub min_p: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    /// In `[0, 1)`.
    pub uniform: f64,
}

impl Default for Draw {
    fn default() -> Self {
        Self {
            repeated: Vec::new(),
            repetition_penalty: 1.0,
            bias: Vec::new(),
            temperature: 0.0,
            min_p: 0.0,
            top_k: 0,
            top_p: 1.0,
            uniform: 0.0,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Picked {
    /// `None` if the logits were not finite.
    pub token: Option<u32>,
    pub logprobs: Option<Logprobs>,
}

/// The model's own log-probabilities: before penalties, bias and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first.
    pub top: Vec<(u32, f32)>,
}
