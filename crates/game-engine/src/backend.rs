//! Where a model runs: the choice of a device, and the size of its KV cache.

#[cfg(feature = "cuda")]
mod cuda;

use bytesize::ByteSize;
use game_kernels::Cpu;
use game_model::{Checkpoint, Config, Decoder, Model};

use crate::pace::Pace;
use crate::{Device, Options, StartError};

type Load = dyn Fn(&Config, &Checkpoint, usize) -> Result<Box<dyn Model>, StartError> + Sync;

pub struct Backend {
    /// Never `auto`.
    pub device: Device,
    /// For the log, as in "the CPU (avx2, 8 threads)".
    pub name: String,
    pub block_bytes: u64,
    pub kv_memory: ByteSize,
    /// Names that budget in an error.
    pub kv_source: String,
    pub prefix_cache_memory: ByteSize,
    pub pace: Pace,
    /// Loads the weights, beside a cache of this many blocks.
    pub load: Box<Load>,
}

impl Backend {
    pub fn choose(options: &Options, config: &Config) -> Result<Self, StartError> {
        #[cfg(feature = "cuda")]
        if let Some(backend) = cuda::choose(options, config)? {
            return Ok(backend);
        }
        let &Options { isa, weights, threads, kv_memory, .. } = options;
        Ok(Self {
            device: Device::Cpu,
            name: format!("the CPU ({isa}, {threads} threads)"),
            block_bytes: Cpu::block_bytes(weights, &config.geometry) as u64,
            kv_memory,
            kv_source: format!("--kv-memory {kv_memory}"),
            prefix_cache_memory: options.prefix_cache_memory,
            pace: Pace::cpu(config, threads),
            load: Box::new(move |config, checkpoint, blocks| {
                let ops = Cpu::new(isa, weights, config.geometry.clone(), blocks)?;
                Ok(Box::new(Decoder::load(ops, config, checkpoint)?))
            }),
        })
    }

    /// Refuses a device that this build has no back end for.
    pub fn check_build(device: Device) -> Result<(), StartError> {
        if device == Device::Cuda && !cfg!(feature = "cuda") {
            return Err(StartError::Options(
                "this build has no CUDA back end. With the CUDA 13 toolkit installed, make one with \
                 `cargo build --release --features cuda`; or use --device cpu"
                    .into(),
            ));
        }
        Ok(())
    }
}
