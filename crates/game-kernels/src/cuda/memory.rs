//! Memory on the card, and the pinned memory that results come back to.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, result, sys};

use crate::{Error, Result};

/// Not cudarc's slice, whose pool keeps freed memory and hides it from the count of what is free.
pub struct Buffer {
    stream: Arc<CudaStream>,
    address: sys::CUdeviceptr,
    bytes: usize,
}

impl Buffer {
    pub fn zeroed(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        // The driver refuses a size of 0.
        let bytes = bytes.max(1);
        stream.context().bind_to_thread()?;
        // SAFETY: the memory is set before anything reads it.
        let address = unsafe { result::malloc_sync(bytes) }.map_err(|error| {
            Error::Cuda(format!("cannot reserve {bytes} bytes on the GPU: {}", Error::from(error)))
        })?;
        let buffer = Self { stream: stream.clone(), address, bytes };
        buffer.clear().map(|()| buffer)
    }

    /// Sets it to 0, in the stream's order.
    pub fn clear(&self) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        // SAFETY: this is the whole of the allocation.
        Ok(unsafe { result::memset_d8_async(self.address, 0, self.bytes, self.stream.cu_stream()) }?)
    }

    pub fn from_slice<T: Pod>(stream: &Arc<CudaStream>, values: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(stream, size_of_val(values))?;
        buffer.write(0, values)?;
        Ok(buffer)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Writes `values` from the element `at` on, in the stream's order.
    pub fn write<T: Pod>(&self, at: usize, values: &[T]) -> Result<()> {
        assert!((at + values.len()) * size_of::<T>() <= self.bytes);
        if values.is_empty() {
            return Ok(());
        }
        self.stream.context().bind_to_thread()?;
        let to = self.address + (at * size_of::<T>()) as u64;
        // SAFETY: it fits, and the driver has staged a pageable source by the time that it returns.
        Ok(unsafe { result::memcpy_htod_async(to, values, self.stream.cu_stream()) }?)
    }

    /// Waits for the stream, and fills `out` from the buffer's start.
    pub fn read<T: Pod>(&self, out: &mut [T]) -> Result<()> {
        assert!(size_of_val(out) <= self.bytes);
        if out.is_empty() {
            return Ok(());
        }
        self.stream.context().bind_to_thread()?;
        // SAFETY: it fits, any bits are a `T`, and the copy ends before `out` is given back.
        unsafe { result::memcpy_dtoh_async(out, self.address, self.stream.cu_stream()) }?;
        Ok(self.stream.synchronize()?)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: this owns the allocation, and the only stream that used it is idle.
        let _ = unsafe { result::free_sync(self.address) };
    }
}

/// A buffer of 32-bit results, with a copy on the host. A copy to pinned memory is one transfer, not staged.
pub struct Output {
    pub device: Buffer,
    host: *mut u32,
    /// How many words the recorded launches write, which the next [`Self::fetch`] copies.
    pub owed: usize,
}

// SAFETY: it owns the host memory, as a `Box` would.
unsafe impl Send for Output {}

impl Output {
    pub fn new(stream: &Arc<CudaStream>, words: usize) -> Result<Self> {
        let device = Buffer::zeroed(stream, words.max(1) * size_of::<u32>())?;
        // SAFETY: the context is current, and the memory is set below.
        let host = unsafe { result::malloc_host(device.bytes, 0) }?.cast::<u32>();
        // SAFETY: this is the whole of the new allocation.
        unsafe { host.write_bytes(0, words.max(1)) };
        Ok(Self { device, host, owed: 0 })
    }

    pub fn words(&self) -> usize {
        self.device.bytes / size_of::<u32>()
    }

    pub fn fetch(&mut self) -> Result<()> {
        // SAFETY: the allocation has this many words, and `self` is borrowed mutably.
        let host = unsafe { std::slice::from_raw_parts_mut(self.host, self.words()) };
        self.device.read(&mut host[..std::mem::take(&mut self.owed)])
    }

    pub fn host(&self) -> &[u32] {
        // SAFETY: the allocation has this many words, and no copy outlasts `fetch`.
        unsafe { std::slice::from_raw_parts(self.host, self.words()) }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let _ = self.device.stream.synchronize();
        // SAFETY: this owns the allocation, and no copy is in flight.
        let _ = unsafe { result::free_host(self.host.cast()) };
    }
}
