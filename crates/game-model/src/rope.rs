//! Rotary frequencies from a config. They are computed in f32, as transformers computes them.

use std::f32::consts::TAU;

use game_kernels::Rope;
use serde_json::{Map, Value};

use crate::config::{Family, Fields};

pub struct Parsed {
    pub rope: Rope,
    pub theta: f64,
    pub short_len: Option<usize>,
}

const BASE: [&str; 2] = ["rope_theta", "partial_rotary_factor"];
const ORIGINAL: &str = "original_max_position_embeddings";

pub fn parse(
    config: Fields,
    family: Family,
    head_dim: usize,
    max_positions: usize,
) -> Result<Parsed, String> {
    let key = if config.get::<Map<String, Value>>("rope_scaling")?.is_some_and(|scaling| !scaling.is_empty())
    {
        "rope_scaling"
    } else {
        "rope_parameters"
    };
    let outer = |key: &str| config.0.get_key_value(key).map(|(key, value)| (key.clone(), value.clone()));
    // Nested values win over top-level ones, except for the original length. `rope_scaling` replaces
    // the scaling in `rope_parameters`, but not its base.
    let mut merged: Map<_, _> = BASE.into_iter().filter_map(outer).collect();
    let nested = |key| config.get::<Map<String, Value>>(key).map(Option::unwrap_or_default);
    merged.extend(nested("rope_parameters")?.into_iter().filter(|(name, _)| BASE.contains(&name.as_str())));
    merged.extend(nested(key)?);
    merged.extend(outer(ORIGINAL));
    from_parameters(Fields(&merged), family, head_dim, max_positions)
        .map_err(|problem| format!("{key}: {problem}"))
}

fn from_parameters(
    json: Fields,
    family: Family,
    head_dim: usize,
    max_positions: usize,
) -> Result<Parsed, String> {
    let known = [
        "rope_type",
        "type",
        "rope_theta",
        "partial_rotary_factor",
        ORIGINAL,
        "factor",
        "low_freq_factor",
        "high_freq_factor",
        "short_factor",
        "long_factor",
        "attention_factor",
    ];
    let kind: String = json.get("rope_type")?.or(json.get("type")?).unwrap_or("default".into());
    let theta: f64 = json.get("rope_theta")?.unwrap_or(10_000.0);
    let share: f64 = json.get("partial_rotary_factor")?.unwrap_or(1.0);
    if share != 1.0 && (family != Family::Phi3 || !(0.0..1.0).contains(&share)) {
        return Err(format!("partial_rotary_factor is {share}, which is not supported for this model_type"));
    }
    let dims = (head_dim as f64 * share) as usize;
    if dims == 0 || dims % 2 == 1 {
        return Err(format!("head_dim gives {dims} rotary dimensions, which must be even and not 0"));
    }
    let periods = || (0..dims / 2).map(|i| (theta as f32).powf(2.0 * i as f32 / dims as f32));
    let mut rope =
        Rope { frequencies: periods().map(f32::recip).collect(), long_frequencies: None, scale: 1.0 };
    let mut short_len = None;

    match (kind.as_str(), family) {
        ("default", _) => {}
        ("linear", _) => {
            let factor: f32 = json.require("factor")?;
            rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        }
        ("llama3", _) => {
            let (factor, low, high): (f32, f32, f32) = (
                json.require("factor")?,
                json.require("low_freq_factor")?,
                json.require("high_freq_factor")?,
            );
            let original = json.size(ORIGINAL, Some(max_positions))? as f32;
            for frequency in &mut rope.frequencies {
                // Slow rotations are stretched, fast ones are kept, and those between are blended.
                let kept = ((original * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
            }
        }
        // Early Phi-3 configs have two other names for LongRoPE.
        ("longrope", _) | ("su" | "yarn", Family::Phi3) => {
            let stretched = |key: &str| {
                let factors: Vec<f32> = json.require(key)?;
                if factors.len() != dims / 2 {
                    return Err(format!("{key} has {} entries, and needs {}", factors.len(), dims / 2));
                }
                Ok(periods().zip(factors).map(|(period, factor)| (factor * period).recip()).collect())
            };
            let original = json.size(ORIGINAL, Some(max_positions))?;
            let factor: f64 = json.get("factor")?.unwrap_or(max_positions as f64 / original as f64);
            let scale = json
                .get("attention_factor")?
                .unwrap_or((1.0 + factor.max(1.0).ln() / (original as f64).ln()).sqrt());
            rope = Rope {
                frequencies: stretched("short_factor")?,
                long_frequencies: Some(stretched("long_factor")?),
                scale: scale as f32,
            };
            short_len = Some(original);
        }
        _ => {
            return Err(format!(
                "rope_type {kind:?} is not supported; default, linear, llama3 and longrope are"
            ));
        }
    }
    if let Some(key) = json.0.keys().find(|key| !known.contains(&key.as_str())) {
        return Err(format!("{key} is not supported"));
    }
    let values = rope.frequencies.iter().chain(rope.long_frequencies.iter().flatten()).chain([&rope.scale]);
    if !values.into_iter().all(|value| value.is_finite() && *value > 0.0) {
        return Err("rope_theta and every factor must be positive".into());
    }
    Ok(Parsed { rope, theta, short_len })
}
