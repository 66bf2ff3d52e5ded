// Put in front of every test kernel's file. Its host mirror is in `rig.rs`.
#include "config.cuh"
#include "ptx/tma.cuh"

struct Params {
    void* data[3];
    int numbers[4];
    ptx::TensorMap map;

    template <class T>
    __device__ T* buffer(int index) const {
        return static_cast<T*>(data[index]);
    }
};
static_assert(sizeof(Params) == kParamBytes);
