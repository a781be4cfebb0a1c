//! `config.json`, resolved as transformers resolves it.

use game_kernels::Geometry;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::files::read_json;
use crate::{Error, ModelFiles, Result, rope};

/// Far above any real model's sizes, and low enough that their products cannot overflow.
const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Phi3,
    Qwen2,
    Qwen3,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub max_positions: usize,
    /// Under LongRoPE, the longest sequence that uses the short factors.
    pub short_rope_len: Option<usize>,
    pub geometry: Geometry,
    pub(crate) model_type: String,
    pub(crate) rope_theta: f64,
    pub(crate) tied_embeddings: bool,
    /// Whether the checkpoint has `qkv_proj` and `gate_up_proj`.
    pub(crate) fused_projections: bool,
    pub(crate) qk_norm: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
}

/// A JSON object whose errors name the key. A null is an absent key.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Map<String, Value>);

impl Fields<'_> {
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>, String> {
        Option::deserialize(self.0.get(key).unwrap_or(&Value::Null))
            .map_err(|error| format!("{key}: {error}"))
    }

    pub fn require<T: DeserializeOwned>(self, key: &str) -> Result<T, String> {
        self.get(key)?.ok_or_else(|| format!("{key} is missing"))
    }

    pub fn size(self, key: &str, default: Option<usize>) -> Result<usize, String> {
        match self.get(key)?.or(default) {
            Some(size @ 1..=MAX_SIZE) => Ok(size),
            Some(size) => Err(format!("{key} cannot be {size}")),
            None => Err(format!("{key} is missing")),
        }
    }

    fn flag(self, key: &str) -> Result<bool, String> {
        Ok(self.get(key)?.unwrap_or(false))
    }
}

impl Config {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let path = files.require("config.json")?;
        Self::parse(Fields(&read_json(&path)?)).map_err(|problem| Error::file(&path, problem))
    }

    /// Weights that each token is multiplied by in the layers.
    pub fn layer_parameters(&self) -> usize {
        let Geometry { heads, kv_heads, head_dim, .. } = self.geometry;
        self.geometry.layers()
            * self.hidden_size
            * (2 * (heads + kv_heads) * head_dim + 3 * self.intermediate_size)
    }

    fn parse(json: Fields) -> Result<Self, String> {
        let model_type: String = json.require("model_type")?;
        let family = match model_type.as_str() {
            "llama" => Family::Llama,
            "mistral" => Family::Mistral,
            "phi3" => Family::Phi3,
            "qwen2" => Family::Qwen2,
            "qwen3" => Family::Qwen3,
            _ => {
                return Err(format!(
                    "model_type {model_type:?} is not supported; llama, mistral, phi3, qwen2 and qwen3 are"
                ));
            }
        };
        refuse_unimplemented(json)?;

        let hidden_size = json.size("hidden_size", None)?;
        let heads = json.size("num_attention_heads", None)?;
        let kv_heads = json.size("num_key_value_heads", Some(heads))?;
        let head_dim =
            json.size("head_dim", Some(if family == Family::Qwen3 { 128 } else { hidden_size / heads }))?;
        if heads % kv_heads != 0 {
            return Err(format!(
                "num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})"
            ));
        }
        let max_positions = json.size("max_position_embeddings", None)?;
        let rope = rope::parse(json, family, head_dim, max_positions)?;
        let attention_bias =
            matches!(family, Family::Llama | Family::Qwen3) && json.flag("attention_bias")?;
        Ok(Self {
            vocab_size: json.size("vocab_size", None)?,
            hidden_size,
            intermediate_size: json.size("intermediate_size", None)?,
            max_positions,
            short_rope_len: rope.short_len,
            geometry: Geometry {
                heads,
                kv_heads,
                head_dim,
                windows: windows(json, family)?,
                rope: rope.rope,
                norm_eps: json.get("rms_norm_eps")?.unwrap_or(if family == Family::Phi3 {
                    1e-5
                } else {
                    1e-6
                }),
            },
            model_type,
            rope_theta: rope.theta,
            tied_embeddings: json.flag("tie_word_embeddings")?,
            fused_projections: family == Family::Phi3,
            qk_norm: family == Family::Qwen3,
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && json.flag("mlp_bias")?,
        })
    }
}

/// Values that would change the arithmetic in a way that the decoder does not implement.
fn refuse_unimplemented(json: Fields) -> Result<(), String> {
    let refuse = |key: &str| Err(format!("{key} is {}, which is not supported", json.0[key]));
    if json.get::<String>("hidden_act")?.is_some_and(|name| name != "silu" && name != "swish") {
        return refuse("hidden_act");
    }
    let architectures: Vec<String> = json.get("architectures")?.unwrap_or_default();
    if architectures.iter().any(|name| !name.ends_with("ForCausalLM")) {
        return refuse("architectures");
    }
    if json.get::<bool>("is_causal")? == Some(false) {
        return refuse("is_causal");
    }
    let must_be_off = [
        "quantization_config",
        "quantization",
        "rope_interleaved",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "dual_chunk_attention_config",
        "lm_head_bias",
    ];
    match must_be_off
        .into_iter()
        .find(|&key| !matches!(json.0.get(key), None | Some(Value::Null | Value::Bool(false))))
    {
        Some(key) => refuse(key),
        None => Ok(()),
    }
}

fn windows(json: Fields, family: Family) -> Result<Vec<Option<usize>>, String> {
    let layers = json.size("num_hidden_layers", None)?;
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3);
    // Here a null differs from an absent key: it turns the default window off.
    let window = match json.0.get("sliding_window") {
        _ if is_qwen && !json.flag("use_sliding_window")? => None,
        None => (is_qwen || family == Family::Mistral).then_some(4096),
        Some(Value::Null) => None,
        Some(value) if family == Family::Llama => {
            return Err(format!("sliding_window is {value}, which is not supported for llama"));
        }
        Some(_) => Some(json.size("sliding_window", None)?),
    };
    let Some(types) = json.get::<Vec<String>>("layer_types")? else {
        let first = if is_qwen { json.get("max_window_layers")?.unwrap_or(28) } else { 0 };
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    if types.len() != layers {
        return Err(format!("layer_types has {} entries for {layers} layers", types.len()));
    }
    let of_type = |name: &String| match name.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" => Ok(window),
        _ => Err(format!("layer_types has {name:?}, which is not supported")),
    };
    types.iter().map(of_type).collect()
}
