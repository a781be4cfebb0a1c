//! The card: finding it, and the handles that launches need.

use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

use cudarc::cublas::result::CublasError;
use cudarc::cublas::{self, CudaBlas};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

use super::memory::Buffer;
use crate::{Error, Result};

/// In the driver's notation, the toolkit that the kernels are built with.
const CUDA_VERSION: i32 = 13_000;
/// What NVIDIA advises for Hopper. With one of its own, cuBLAS allocates nothing inside a graph.
const BLAS_WORKSPACE: usize = 32 << 20;

#[repr(align(16))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let text = error.error_string().map(|text| format!(": {}", text.to_string_lossy()));
        Self::Cuda(format!("the CUDA driver reports {:?}{}", error.0, text.unwrap_or_default()))
    }
}

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        Self::Cuda(format!("cuBLAS reports {:?}", error.0))
    }
}

/// The first visible card, with the kernels loaded. All work goes on one stream.
pub struct Gpu {
    pub(super) stream: Arc<CudaStream>,
    pub(super) blas: CudaBlas,
    pub(super) multiprocessors: usize,
    module: Module,
    workspace: Buffer,
    description: String,
}

struct Module(sys::CUmodule, Arc<CudaContext>);

// SAFETY: a module belongs to a context, not to a thread, and the driver locks it.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is loaded, and whatever uses its functions holds the `Gpu`.
        let _ = self.1.bind_to_thread().and_then(|()| unsafe { result::module::unload(self.0) });
    }
}

impl Gpu {
    /// The error says why there is no card that can be used.
    pub fn open() -> Result<Arc<Self>> {
        let refuse = |problem: String| Err(Error::Cuda(problem));
        // cudarc panics on the first call into a library that it cannot load.
        // SAFETY: loading NVIDIA's library runs only its own initializers.
        if !unsafe { sys::is_culib_present() } {
            return refuse("no NVIDIA driver is installed (libcuda.so.1 cannot be loaded)".into());
        }
        result::init()?;
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        if version < CUDA_VERSION {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return refuse(format!("the driver supports CUDA {major}.{minor}, and 13.0 is needed"));
        }
        let context = CudaContext::new(0)?;
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        if !matches!(major, 8 | 9) {
            return refuse(format!(
                "{name} has compute capability {major}.{minor}, and 8.x or 9.0 is needed"
            ));
        }
        // SAFETY: as for the driver.
        if !unsafe { cublas::sys::is_culib_present() } {
            return refuse("libcublas.so.13 cannot be loaded; add its folder to LD_LIBRARY_PATH".into());
        }

        // SAFETY: tracking orders the use of cudarc's slices between streams, and there are no such slices.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        // SAFETY: the bytes are a whole fatbin, and the context is current.
        let module = Module(unsafe { result::module::load_data(FATBIN.0.as_ptr().cast()) }?, context.clone());
        let gpu = Self {
            blas: CudaBlas::new(stream.clone())?,
            multiprocessors: context
                .attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            module,
            workspace: Buffer::zeroed(&stream, BLAS_WORKSPACE)?,
            description: format!("{name}, compute capability {major}.{minor}"),
            stream,
        };
        let workspace = gpu.workspace.address() as *mut _;
        // SAFETY: the workspace has this size, and is dropped after the handle.
        unsafe { cublas::sys::cublasSetWorkspace_v2(*gpu.blas.handle(), workspace, BLAS_WORKSPACE) }
            .result()?;
        Ok(Arc::new(gpu))
    }

    /// In bytes.
    pub fn free_memory(&self) -> Result<usize> {
        Ok(self.stream.context().mem_get_info()?.0)
    }

    pub(super) fn function(&self, name: &str) -> Result<sys::CUfunction> {
        self.stream.context().bind_to_thread()?;
        let name = CString::new(name).expect("a kernel's name has no NUL");
        // SAFETY: the module is loaded.
        Ok(unsafe { result::module::get_function(self.module.0, name) }?)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.description)
    }
}
