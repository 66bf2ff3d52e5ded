//! One GPU of the driver: its primary context, its loaded kernels, and launches.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::{PoisonError, RwLock};

use chunkwise_core::{Error, Result};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute};

use super::driver::{call, device_count};
use super::graph::DriverGraph;
use super::{Nvrtc, cache};
use crate::{Arch, Facts, Gpu, Graph, Kernel, Launch, Stream, Swizzle, TensorMap, TensorMapSpec};

/// A GPU as people know it.
#[derive(Clone, Debug)]
pub struct Description {
    /// Its product name.
    pub name: String,
    /// What plans depend on.
    pub facts: Facts,
    /// The size of its memory.
    pub memory_bytes: usize,
}

/// A GPU that kernels can run on. Each is opened once, and stays open.
pub struct DeviceHandle {
    facts: Facts,
    ordinal: usize,
    context: sys::CUcontext,
    functions: RwLock<HashMap<Kernel, sys::CUfunction>>,
}

// SAFETY: the driver's contexts and functions may be used from any thread.
unsafe impl Send for DeviceHandle {}
// SAFETY: as for `Send`.
unsafe impl Sync for DeviceHandle {}

/// Keeps a device's context current, and puts the caller's back when dropped.
pub(super) struct Entered {
    pushed: bool,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: `enter` pushed a context on this thread.
            let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

fn find(ordinal: usize) -> Result<sys::CUdevice> {
    let count = device_count()?;
    if ordinal >= count {
        return Err(Error::Unavailable(format!(
            "there is no GPU {ordinal}: the driver sees {count}"
        )));
    }
    let mut device = 0;
    // SAFETY: the driver has started.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as i32))? };
    Ok(device)
}

impl Description {
    /// Asks the driver about a GPU, without creating a context on it.
    pub fn of(ordinal: usize) -> Result<Self> {
        let device = find(ordinal)?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `find` gave the device.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }
                .map(|()| value as u32)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let facts = Facts {
            arch: Arch(10 * major + minor),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            force_general: std::env::var_os("CHUNKWISE_FORCE_GENERAL").is_some_and(|x| x == "1"),
        };
        let (mut name, mut memory_bytes) = ([0u8; 256], 0);
        // SAFETY: `find` gave the device, and the name's last byte is never written.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        Ok(Self { name, facts, memory_bytes })
    }
}

impl DeviceHandle {
    /// The GPU with this ordinal, or why it cannot be used.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: RwLock<Vec<(usize, &'static DeviceHandle)>> = RwLock::new(Vec::new());
        let among = |open: &[(usize, &'static Self)]| {
            open.iter().find(|entry| entry.0 == ordinal).map(|entry| entry.1)
        };
        if let Some(handle) = among(&OPEN.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(handle);
        }
        let mut open = OPEN.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = among(&open) {
            return Ok(handle);
        }
        let handle = &*Box::leak(Box::new(Self::open(ordinal)?));
        open.push((ordinal, handle));
        Ok(handle)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let Description { name, facts, .. } = Description::of(ordinal)?;
        if facts.arch < Arch::AMPERE {
            let reason =
                format!("{name} is {}, and {} or later is needed", facts.arch, Arch::AMPERE);
            return Err(Error::Unavailable(reason));
        }
        Nvrtc::get()?;
        let (device, mut context) = (find(ordinal)?, null_mut());
        // SAFETY: `find` gave the device.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device))? };
        Ok(Self { facts, ordinal, context, functions: RwLock::default() })
    }

    pub(super) fn enter(&self) -> Result<Entered> {
        let mut current = null_mut();
        // SAFETY: the context was retained and is never released.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            // This spares a push and a pop at each launch on a thread with no context, such as
            // torch's for backward passes. The CUDA runtime would leave the first GPU's there too.
            if current.is_null() && self.ordinal == 0 {
                call!(cuCtxSetCurrent(self.context))?;
                current = self.context;
            }
            if current != self.context {
                call!(cuCtxPushCurrent_v2(self.context))?;
            }
        }
        Ok(Entered { pushed: current != self.context })
    }

    /// Waits until all work on this GPU is done.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the context is current.
        unsafe { call!(cuCtxSynchronize()) }
    }

    pub(super) fn function(&self, kernel: &Kernel, entered: &Entered) -> Result<sys::CUfunction> {
        let known =
            self.functions.read().unwrap_or_else(PoisonError::into_inner).get(kernel).copied();
        if let Some(function) = known {
            return Ok(function);
        }
        // No lock is held while compiling, so other threads' launches go on.
        let function = self.load(kernel, entered)?;
        let mut functions = self.functions.write().unwrap_or_else(PoisonError::into_inner);
        Ok(*functions.entry(kernel.clone()).or_insert(function))
    }

    fn load(&self, kernel: &Kernel, _: &Entered) -> Result<sys::CUfunction> {
        use CUfunction_attribute::{
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as SHARED_BYTES,
            CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED as LARGE_CLUSTERS,
        };
        let nvrtc = Nvrtc::get()?;
        let cubin = cache::cubin(nvrtc, kernel, self.facts.arch)?;
        let name = CString::new(kernel.name).expect("an entry point's name has no NUL");
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the context is current, and the image came from NVRTC or passed the cache's checksum.
        unsafe {
            call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast())).map_err(|error| {
                Error::Runtime(format!("the driver cannot load a kernel from {nvrtc}: {error}"))
            })?;
            call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            call!(cuFuncSetAttribute(function, SHARED_BYTES, self.facts.shared_bytes as i32))?;
            if self.facts.arch >= Arch::HOPPER {
                call!(cuFuncSetAttribute(function, LARGE_CLUSTERS, 1))?;
            }
        }
        Ok(function)
    }
}

impl Gpu for DeviceHandle {
    fn facts(&self) -> Facts {
        self.facts
    }

    fn tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        use sys::{CUtensorMapDataType as Type, CUtensorMapSwizzle as Mode};
        let (mut sizes, mut strides, mut boxes) = ([0u64; 5], [0u64; 5], [0u32; 5]);
        for (i, axis) in spec.axes.iter().enumerate() {
            (sizes[i], strides[i]) = (axis.size as u64, axis.stride_bytes as u64);
            boxes[i] = axis.box_size as u32;
        }
        // Copies move bits, so only the size of an element matters.
        let element = match spec.dtype.size() {
            1 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            _ => Type::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        };
        let swizzle = match spec.swizzle {
            Swizzle::None => Mode::CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes128 => Mode::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let _entered = self.enter()?;
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: each array has an entry per axis, and the tensor's memory is not touched.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                &mut map,
                element,
                spec.axes.len() as u32,
                spec.data.cast(),
                sizes.as_ptr(),
                strides[1..].as_ptr(),
                boxes.as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))?;
        }
        Ok(TensorMap(map.opaque))
    }

    unsafe fn launch(
        &self,
        stream: Stream,
        kernel: &Kernel,
        launch: &Launch,
        params: *const u8,
    ) -> Result<()> {
        use sys::CUlaunchAttributeID as Id;
        let entered = self.enter()?;
        let function = self.function(kernel, &entered)?;
        // SAFETY: all zeros is the attribute that the driver ignores.
        let mut attributes: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
        if launch.cluster > 1 {
            attributes[0].id = Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[0].value.clusterDim.x = launch.cluster;
            attributes[0].value.clusterDim.y = 1;
            attributes[0].value.clusterDim.z = 1;
        }
        if launch.programmatic {
            attributes[1].id = Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[1].value.programmaticStreamSerializationAllowed = 1;
        }
        let config = sys::CUlaunchConfig {
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: stream.raw().cast(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut arguments = [params.cast_mut().cast()];
        // SAFETY: the context is current; the caller vouches for the parameters, and whoever made
        // the `Stream` for that.
        unsafe { call!(cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), null_mut())) }
            .map_err(|error| Error::Runtime(format!("{}: {error}", kernel.name)))
    }

    unsafe fn zero(&self, stream: Stream, data: *mut u8, bytes: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the context is current, and the caller vouches for the range.
        unsafe { call!(cuMemsetD8Async(data.addr() as u64, 0, bytes, stream.raw().cast())) }
    }

    fn capture(&self, queue: &dyn Fn(Stream) -> Result<()>) -> Option<Box<dyn Graph>> {
        Some(Box::new(DriverGraph::capture(Self::get(self.ordinal).ok()?, queue).ok()?))
    }
}
