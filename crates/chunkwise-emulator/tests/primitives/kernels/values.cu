// Each block has one thread, which turns one row of buffer 0 into one row of buffer 1.
#include "ptx/convert.cuh"
#include "ptx/math.cuh"

extern "C" __global__ void convert(const __grid_constant__ Params params) {
    const float x = params.buffer<float>(0)[blockIdx.x];
    const u32 bfloat = ptx::pack<bf16>(x, -2), half = ptx::pack<f16>(-2, x);
    u32* out = params.buffer<u32>(1) + 7 * blockIdx.x;
    out[0] = ptx::round_to<bf16>(x).bits;
    out[1] = ptx::round_to<f16>(x).bits;
    out[2] = bfloat;
    out[3] = half;
    out[4] = __float_as_uint(ptx::first_of<bf16>(bfloat));
    out[5] = __float_as_uint(ptx::second_of<f16>(half));
    out[6] = ptx::pack_finite_f16(x, -2);
}

extern "C" __global__ void fma_pairs(const __grid_constant__ Params params) {
    const u32* in = params.buffer<u32>(0) + 3 * blockIdx.x;
    params.buffer<u32>(1)[blockIdx.x] =
        params.numbers[0] ? ptx::fma_pairs<bf16>(in[0], in[1], in[2]) : ptx::fma_pairs<f16>(in[0], in[1], in[2]);
}

extern "C" __global__ void max_abs(const __grid_constant__ Params params) {
    const u32* in = params.buffer<u32>(0) + 2 * blockIdx.x;
    params.buffer<u32>(1)[blockIdx.x] = ptx::max_abs_f16(in[0], in[1]);
}

extern "C" __global__ void special(const __grid_constant__ Params params) {
    const float x = params.buffer<float>(0)[blockIdx.x];
    const Vector<float, 4> results = {{ptx::exp2(x), ptx::log2(x), ptx::reciprocal(x), ptx::reciprocal_sqrt(x)}};
    params.buffer<Vector<float, 4>>(1)[blockIdx.x] = results;
}

extern "C" __global__ void built_ins(const __grid_constant__ Params params) {
    const float x = params.buffer<float>(0)[2 * blockIdx.x], y = params.buffer<float>(0)[2 * blockIdx.x + 1];
    const u32 a = __float_as_uint(x), b = __float_as_uint(y);
    u64* out = params.buffer<u64>(1) + 8 * blockIdx.x;
    out[0] = __float_as_uint(fmaxf(x, y));
    out[1] = __float_as_uint(fminf(x, y));
    out[2] = __float_as_uint(ptx::max_or_nan(x, y));
    out[3] = __float2ull_rz(x);
    out[4] = __float_as_uint(__ull2float_rn(u64(a) << 32 | b));
    out[5] = __umul64hi(u64(a) << 32 | b, u64(b) << 32 | a);
    out[6] = __ffs(a);
    out[7] = __popc(a);
}
