//! The operations that the decoder is written over, and their implementations.
//!
//! [`Plain`] states each one in candle, as the oracle. [`Cpu`] is the tuned path, and `Cuda` comes with
//! the `cuda` feature. This is the only crate with unsafe code.

mod backward;
mod batch;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod encode;
mod ops;
mod pick;
mod plain;
#[doc(hidden)]
pub mod trial;

pub use backward::{Backward, Pull};
pub use batch::{BLOCK_SIZE, Batch, BlockId, Probe, Row, Segment};
pub use cpu::{Cpu, Encoder, Isa, Matrix, Rows};
#[cfg(feature = "cuda")]
pub use cuda::{Cuda, CudaEncoder, Gpu, GraphCounts, Workspace};
pub use encode::{Disentangled, Encode};
pub use ops::{Error, Geometry, Ops, Precision, Result, Rope, Weights};
pub use pick::{Draw, Logprobs, Pick, Picked, Target};
pub use plain::Plain;
