//! Buffers, and the one way in which threads share one.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::{Error, Result};

/// Zeroed, page-aligned memory that is not resident until it is written.
pub struct Pages<T> {
    map: MmapMut,
    element: PhantomData<T>,
}

impl<T: Pod> Pages<T> {
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let map = MmapMut::map_anon(bytes).map_err(|cause| Error::Memory { bytes, cause })?;
        // Huge pages make loading and streaming faster. They are a hint, so a refusal is no error.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { map, element: PhantomData })
    }
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map)
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map)
    }
}

/// Row-major activations. The allocation only grows.
#[derive(Default)]
pub struct Rows {
    data: Vec<f32>,
    pub(super) len: usize,
    pub(super) width: usize,
}

impl Rows {
    /// Sets the shape. The values are left as they were, for the caller to overwrite.
    pub fn reshape(&mut self, len: usize, width: usize) -> &mut [f32] {
        (self.len, self.width) = (len, width);
        grown(&mut self.data, len * width)
    }

    pub fn values(&self) -> &[f32] {
        &self.data[..self.len * self.width]
    }

    pub(super) fn copy(&self) -> Self {
        Self { data: self.values().to_vec(), ..*self }
    }

    pub(super) fn values_mut(&mut self) -> &mut [f32] {
        &mut self.data[..self.len * self.width]
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.width..][..self.width]
    }
}

/// The first `len` items of a scratch buffer, whatever they hold.
pub fn grown<T: Pod>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    if buffer.len() < len {
        buffer.resize(len, T::zeroed());
    }
    &mut buffer[..len]
}

/// A slice whose interleaved parts are written by several threads, which `split_at_mut` cannot express.
pub struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `part`'s contract gives each element to one thread at a time.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No two parts that are alive at once may overlap.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "that is this type's purpose")]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range is in bounds, and the caller rules out aliasing.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
