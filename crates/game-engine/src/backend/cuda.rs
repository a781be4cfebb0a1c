//! Starting on a GPU: the check of its kernels, and the division of its memory.

use std::time::Instant;

use bytesize::ByteSize;
use game_kernels::{Cuda, Geometry, Gpu, Workspace};
use game_model::{Config, Decoder};

use super::Backend;
use crate::pace::Pace;
use crate::{Device, Options, StartError};

/// Left free for graphs, cuBLAS's kernels, and buffers that grow.
const RESERVE: u64 = 1 << 30;
/// The driver rounds each large allocation up to this.
const PAGE: usize = 2 << 20;
/// The longest prompt whose gradient has room kept for it. A longer one takes from the reserve.
const GRADIENT_KEYS: usize = 8192;

/// A row's share of the tape and of one layer's attention weights, in buffers that grow by half.
fn gradient_row_bytes(config: &Config) -> usize {
    let Geometry { heads, kv_heads, head_dim, .. } = config.geometry;
    let attention = (2 * heads + 2 * kv_heads) * head_dim;
    let layer = 2 * config.hidden_size + attention + 2 * config.intermediate_size;
    let words = config.geometry.layers() * layer + config.vocab_size + 2 * heads * GRADIENT_KEYS;
    words * size_of::<f32>() * 3 / 2
}

/// `None` if the model is to run on the CPU. A card that fails its check or is too small is an error even
/// under `auto`, since serving slowly from the CPU would hide that.
pub fn choose(options: &Options, config: &Config) -> Result<Option<Backend>, StartError> {
    if options.device == Device::Cpu {
        return Ok(None);
    }
    let weights = options.weights;
    let usable = Cuda::block_bytes(weights, &config.geometry).and_then(|bytes| Ok((Gpu::open()?, bytes)));
    let (gpu, block_bytes) = match usable {
        Ok(usable) => usable,
        Err(error) if options.device == Device::Auto => {
            tracing::warn!("not using a GPU: {error}");
            return Ok(None);
        }
        Err(error) => return Err(StartError::Options(format!("--device cuda: {error}"))),
    };
    let started = Instant::now();
    Cuda::check(&gpu, weights, &config.geometry)?;
    tracing::info!("the GPU's kernels passed their check in {:.2?}", started.elapsed());

    let pace = Pace::gpu(config);
    let Geometry { heads, kv_heads, head_dim, .. } = config.geometry;
    let width = ((heads + 2 * kv_heads) * head_dim).max(2 * config.intermediate_size).max(config.hidden_size);
    // A little over the longest prefill piece, for the decoding beside it.
    let workspace = Workspace { rows: pace.max_work() * 5 / 4, width };
    // An output layer is counted even if the config ties it, since the checkpoint may still have one.
    let parameters = config.layer_parameters() + 2 * config.vocab_size * config.hidden_size;
    let rounding = (4 * config.geometry.layers() + 2) * PAGE;
    let buffers = workspace.bytes() + options.gradient_rows * gradient_row_bytes(config);
    let needed = ByteSize((2 * parameters + rounding + buffers) as u64 + RESERVE + options.spare_gpu_memory);
    let free = ByteSize(gpu.free_memory()? as u64);
    let Some(left) = free.as_u64().checked_sub(needed.as_u64()).map(ByteSize) else {
        return Err(StartError::Options(format!(
            "the GPU ({gpu}) has {free} free, and the model's weights and buffers need {needed}; \
             free some of its memory, or use --device cpu"
        )));
    };
    let (kv_memory, kv_source) = match options.gpu_kv_memory {
        None => (left, format!("the {left} that the model leaves free on the GPU")),
        Some(given) if given <= left => (given, format!("--kv-memory {given}")),
        Some(given) => {
            return Err(StartError::Options(format!(
                "--kv-memory is {given}, and the model leaves only {left} free on the GPU"
            )));
        }
    };
    Ok(Some(Backend {
        device: Device::Cuda,
        name: format!("the GPU ({gpu}, {kv_memory} of KV cache)"),
        block_bytes: block_bytes as u64,
        kv_memory,
        kv_source,
        // The whole cache is taken at the start, so remembering costs no more.
        prefix_cache_memory: kv_memory,
        pace,
        load: Box::new(move |config, checkpoint, blocks| {
            let ops = Cuda::new(&gpu, weights, config.geometry.clone(), blocks, workspace)?;
            Ok(Box::new(Decoder::load(ops, config, checkpoint)?))
        }),
    }))
}
