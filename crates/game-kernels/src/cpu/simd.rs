//! Sixteen lanes on each instruction set, and the choice between them at run time.
//!
//! Only the inner products use these operations. Other loops are plain Rust, which the compiler
//! vectorizes for whichever set they are inlined under.

use half::f16;

use super::portable::Portable;
use crate::{Error, Result};

pub const LANES: usize = 16;

/// Two neighbouring 16-bit values of a row, which one instruction multiplies and adds.
pub type Pair = [i16; 2];
/// The same for four bytes.
pub type Quad = [i8; 4];

/// A value of this type proves that the processor has its instructions.
pub trait Simd: Copy {
    type F32: Copy;
    /// Sixteen `i32`s, [`Pair`]s or [`Quad`]s.
    type I32: Copy;
    /// Whether there are registers for sums 32 columns wide.
    const WIDE: bool;

    fn load(self, x: &[f32; LANES]) -> Self::F32;
    fn load_f16(self, x: &[f16; LANES]) -> Self::F32;
    fn load_ints(self, x: &[i32; LANES]) -> Self::I32;
    /// `sum + x * w`
    fn mul_add(self, sum: Self::F32, x: f32, w: Self::F32) -> Self::F32;
    /// `sum + x[0] * w[0] + x[1] * w[1]`, wrapping.
    fn mul_add_pair(self, sum: Self::I32, x: Pair, w: Self::I32) -> Self::I32;
    /// Starts a sum of quads at `whole`, which is the sum of `halves` before they wrapped. Without
    /// VNNI a quad's two pairs are summed apart, in 16 bits, so each of those sums must end in
    /// range, and so must any one pair's products.
    fn quad_start(self, whole: i32, halves: Pair) -> Self::I32;
    /// Adds four products, of signed `x` and unsigned `w`.
    fn mul_add_quad(self, sum: Self::I32, x: Quad, w: Self::I32) -> Self::I32;
    /// `sum + quads * (x * w)`, for a finished sum of quads.
    fn add_quads(self, sum: Self::F32, quads: Self::I32, x: f32, w: Self::F32) -> Self::F32;
    fn floats(self, x: Self::F32) -> [f32; LANES];
    fn ints(self, x: Self::I32) -> [i32; LANES];

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// `a * b + c`, fused where that is fast.
    #[inline(always)]
    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }
}

/// Code to compile once per instruction set. `run`, and all that it calls, must be `#[inline(always)]`.
pub trait Kernel {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::EnumIter)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
enum Level {
    Portable,
    Avx2,
    Avx512,
    Avx512Vnni,
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

impl Isa {
    pub const PORTABLE: Self = Self(Level::Portable);

    /// Slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        <Level as strum::IntoEnumIterator>::iter().filter(|&level| Self::has(level)).map(Self)
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::PORTABLE)
    }

    fn has(level: Level) -> bool {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match level {
            Level::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                Self::has(Level::Avx2) && has!("avx512f") && has!("avx512bw") && has!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Vnni => Self::has(Level::Avx512) && has!("avx512vnni"),
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        }
    }

    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            // SAFETY: an `Isa` is only made for a level that `has` found.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { super::x86::run_avx2(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { super::x86::run_avx512(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Vnni => unsafe { super::x86::run_avx512_vnni(kernel) },
            _ => kernel.run(Portable),
        }
    }
}

impl std::fmt::Display for Isa {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::str::FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        name.parse().ok().filter(|&level| Self::has(level)).map(Self).ok_or_else(|| {
            let available: Vec<_> = Self::available().map(|isa| isa.to_string()).collect();
            Error::Isa(format!("this processor has {}, but not {name:?}", available.join(", ")))
        })
    }
}
