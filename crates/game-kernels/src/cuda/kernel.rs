//! The kernels of `cuda/kernels.cu`, and the launches that a step is recorded as.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::cublas;
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType};
use cudarc::driver::{result, sys};
use strum::VariantArray;

use super::Gpu;
use super::matrix::Format;
use super::memory::Buffer;
use crate::Result;

pub const WARP: usize = 32;
/// An index that names nothing.
pub const NONE: i32 = -1;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Kernel {
    SelectRows,
    AddBias,
    CopyBlocks,
    Pick,
    Embed,
    RmsNorm,
    Swiglu,
    Store,
    Prefill,
    Split,
    Merge,
    Probe,
    PickBackward,
    RmsNormBackward,
    StoreBackward,
    Narrow,
    SwigluBackward,
    QueryBackward,
    KeyBackward,
    LayerNorm,
    Gelu,
    Disentangled,
}

impl Kernel {
    fn name(self, format: Format, padded_dim: usize) -> String {
        match self {
            Self::SelectRows | Self::AddBias | Self::CopyBlocks | Self::Pick => self.to_string(),
            Self::PickBackward | Self::RmsNormBackward | Self::StoreBackward => self.to_string(),
            Self::LayerNorm | Self::Gelu | Self::Disentangled => self.to_string(),
            Self::Narrow
            | Self::SwigluBackward
            | Self::QueryBackward
            | Self::KeyBackward
            | Self::Embed
            | Self::RmsNorm
            | Self::Swiglu
            | Self::Store => format!("{self}_{format}"),
            Self::Prefill | Self::Split | Self::Merge | Self::Probe => {
                format!("{self}_{format}_{padded_dim}")
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arg {
    /// An address, or a 32-bit value in the low half.
    Word(u64),
    /// An address among a step's tables, or in its pool, as an offset in words.
    Table(usize),
    Pool(usize),
}

impl From<usize> for Arg {
    fn from(value: usize) -> Self {
        Self::Word(value as u64)
    }
}

impl From<u64> for Arg {
    fn from(address: u64) -> Self {
        Self::Word(address)
    }
}

impl From<f32> for Arg {
    fn from(value: f32) -> Self {
        Self::Word(value.to_bits().into())
    }
}

impl From<&Buffer> for Arg {
    fn from(buffer: &Buffer) -> Self {
        Self::Word(buffer.address())
    }
}

/// A kernel's arguments, in the order of its parameters.
macro_rules! args {
    ($($arg:expr),*) => { vec![$($crate::cuda::kernel::Arg::from($arg)),*] };
}
pub(super) use args;

/// Everything that a graph would freeze about one launch.
#[derive(Clone, PartialEq)]
pub enum Launch {
    Kernel {
        kernel: Kernel,
        grid: [usize; 2],
        threads: usize,
        args: Vec<Arg>,
    },
    /// `out` (f32) is set to, or raised by, `x` times `weights` or their transpose. All are row-major.
    Product {
        x: u64,
        weights: u64,
        out: u64,
        rows: usize,
        inputs: usize,
        outputs: usize,
        transpose: bool,
        add: bool,
    },
}

impl Launch {
    /// A thread for each element.
    pub fn elements(kernel: Kernel, rows: usize, width: usize, args: Vec<Arg>) -> Self {
        Self::Kernel { kernel, grid: [rows, width.div_ceil(256)], threads: 256, args }
    }

    /// A warp for each head of each row.
    pub fn heads(kernel: Kernel, rows: usize, heads: usize, args: Vec<Arg>) -> Self {
        Self::Kernel { kernel, grid: [rows, heads.div_ceil(4)], threads: 4 * WARP, args }
    }

    /// A block for each head of each row, and a thread for each dimension of the largest head.
    pub fn dimensions(kernel: Kernel, rows: usize, heads: usize, args: Vec<Arg>) -> Self {
        Self::Kernel { kernel, grid: [rows, heads], threads: 4 * WARP, args }
    }

    /// A block for each row, with about four elements to a thread.
    pub fn rows(kernel: Kernel, rows: usize, width: usize, args: Vec<Arg>) -> Self {
        let threads = width.div_ceil(4).next_multiple_of(WARP).min(1024);
        Self::Kernel { kernel, grid: [rows, 1], threads, args }
    }
}

/// The kernels for one number format and head size.
pub struct Kernels {
    pub gpu: Arc<Gpu>,
    format: Format,
    functions: Vec<sys::CUfunction>,
}

// SAFETY: functions belong to the module that `gpu` keeps loaded, not to a thread.
unsafe impl Send for Kernels {}

impl Kernels {
    pub fn new(gpu: &Arc<Gpu>, format: Format, padded_dim: usize) -> Result<Self> {
        let functions = Kernel::VARIANTS.iter().map(|kernel| gpu.function(&kernel.name(format, padded_dim)));
        Ok(Self { gpu: gpu.clone(), format, functions: functions.collect::<Result<_>>()? })
    }

    /// # Safety
    /// The context must be current. The arguments must match the kernel's parameters, and all that they
    /// lead to must be within live buffers.
    pub unsafe fn launch(&self, launch: &Launch, [tables, pool]: [u64; 2]) -> Result<()> {
        match *launch {
            Launch::Kernel { kernel, grid, threads, ref args } => {
                let word = |arg: &Arg| match *arg {
                    Arg::Word(word) => word,
                    Arg::Table(at) => tables + 4 * at as u64,
                    Arg::Pool(at) => pool + 4 * at as u64,
                };
                let mut words: Vec<_> = args.iter().map(word).collect();
                // Hosts of CUDA are little-endian, so a 32-bit parameter is read from the low half.
                let mut pointers: Vec<*mut c_void> =
                    words.iter_mut().map(|word| std::ptr::from_mut(word).cast()).collect();
                // The driver ignores this end mark. The emulator counts arguments by it.
                pointers.push(std::ptr::null_mut());
                // SAFETY: the caller's promise.
                unsafe {
                    result::launch_kernel(
                        self.functions[kernel as usize],
                        (grid[0] as u32, grid[1] as u32, 1),
                        (threads as u32, 1, 1),
                        0,
                        self.gpu.stream.cu_stream(),
                        &mut pointers,
                    )
                }?;
            }
            Launch::Product { x, weights, out, rows, inputs, outputs, transpose, add } => {
                let format = match self.format {
                    Format::Bf16 => cudaDataType::CUDA_R_16BF,
                    Format::F16 => cudaDataType::CUDA_R_16F,
                };
                let (alpha, beta) = (1f32, f32::from(add));
                let (operation, stride) = match transpose {
                    true => (cublasOperation_t::CUBLAS_OP_T, inputs),
                    false => (cublasOperation_t::CUBLAS_OP_N, outputs),
                };
                // cuBLAS is column-major, so it is asked for the transpose: the weights times x's transpose.
                // SAFETY: the caller's promise. The two factors are read before the call returns.
                unsafe {
                    cublas::result::gemm_ex(
                        *self.gpu.blas.handle(),
                        operation,
                        cublasOperation_t::CUBLAS_OP_N,
                        outputs as i32,
                        rows as i32,
                        inputs as i32,
                        (&raw const alpha).cast(),
                        weights as *const _,
                        format,
                        stride as i32,
                        x as *const _,
                        format,
                        inputs as i32,
                        (&raw const beta).cast(),
                        out as *mut _,
                        cudaDataType::CUDA_R_32F,
                        outputs as i32,
                        cublasComputeType_t::CUBLAS_COMPUTE_32F,
                        cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                    )
                }?;
            }
        }
        Ok(())
    }
}
