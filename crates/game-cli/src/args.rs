//! The flags that `serve` and `generate` share.

use std::error::Error;
use std::path::PathBuf;
use std::str::FromStr;

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use game_engine::{DEFAULT_MODEL, Device, Isa, Mode, Options, Precision};

/// Parses one of an enum's names, in any letter case, and lists them in `--help`.
pub fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err: Error + Send + Sync + 'static> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.to_lowercase().parse())
}

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A Hub id, or a folder with config.json, tokenizer.json and safetensors files
    #[arg(long, env = "GAME_MODEL", default_value = DEFAULT_MODEL)]
    pub model: String,
    /// A branch, tag or commit of a Hub model
    #[arg(long, env = "GAME_REVISION")]
    pub revision: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct EngineArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// A profile file [default: the built-in one for this model]
    #[arg(long, env = "GAME_PROFILE")]
    profile: Option<PathBuf>,
    /// Accept a profile that was made for another model of the same shape
    #[arg(long, env = "GAME_ALLOW_TRANSFER", value_parser = BoolishValueParser::new())]
    allow_transfer: bool,
    /// The mode of requests that name none [default: the profile's]
    #[arg(long, env = "GAME_MODE", value_parser = one_of::<Mode>(), ignore_case = true)]
    mode: Option<Mode>,
    /// Where the model runs. In a build with the cuda feature, auto takes a GPU if there is one
    #[arg(long, env = "GAME_DEVICE", value_parser = one_of::<Device>(), ignore_case = true, default_value_t = Options::default().device)]
    device: Device,
    /// How weights are held in memory
    #[arg(long, env = "GAME_WEIGHTS", value_parser = one_of::<Precision>(), ignore_case = true, default_value_t = Options::default().weights)]
    weights: Precision,
    /// Make up the weights, to time a shape that has no weight files
    #[arg(long, env = "GAME_RANDOM_WEIGHTS", value_parser = BoolishValueParser::new())]
    random_weights: bool,
    /// Threads for the model
    #[arg(long, env = "GAME_THREADS", default_value_t = Options::default().threads)]
    threads: usize,
    /// The instruction set: portable, avx2, avx512 or avx512-vnni
    #[arg(long, env = "GAME_ISA", default_value_t = Options::default().isa)]
    isa: Isa,
    /// The most tokens in a prompt and its answer together [default: the model's limit, or what --kv-memory holds]
    #[arg(long, env = "GAME_MAX_MODEL_LEN")]
    max_model_len: Option<usize>,
    /// The KV cache's budget, such as 512MiB [default: 4GiB on the CPU, taken as it is used; a GPU's free memory]
    #[arg(long, env = "GAME_KV_MEMORY")]
    kv_memory: Option<ByteSize>,
    /// On the CPU, how much of that budget may be taken just to remember finished requests
    #[arg(long, env = "GAME_PREFIX_CACHE_MEMORY", default_value_t = Options::default().prefix_cache_memory)]
    prefix_cache_memory: ByteSize,
    /// Sequences that run at once
    #[arg(long, env = "GAME_MAX_RUNNING", default_value_t = Options::default().max_running)]
    max_running: usize,
    /// Check guessed tokens several at a time. On the CPU, it never changes an answer
    #[arg(long, env = "GAME_DRAFT", value_name = "on|off", action = clap::ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true, default_value = "on")]
    draft: bool,
}

impl EngineArgs {
    pub fn options(self, max_queue: usize) -> Options {
        let Self {
            model: ModelArgs { model, revision },
            profile,
            allow_transfer,
            mode,
            device,
            weights,
            random_weights,
            threads,
            isa,
            max_model_len,
            kv_memory,
            prefix_cache_memory,
            max_running,
            draft,
        } = self;
        Options {
            model,
            revision,
            profile,
            allow_transfer,
            mode,
            device,
            isa,
            weights,
            random_weights,
            threads,
            max_model_len,
            kv_memory: kv_memory.unwrap_or(Options::default().kv_memory),
            gpu_kv_memory: kv_memory,
            prefix_cache_memory,
            max_running,
            max_queue,
            draft,
            ..Options::default()
        }
    }
}
