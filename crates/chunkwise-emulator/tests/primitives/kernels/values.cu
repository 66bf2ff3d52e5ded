// Each block has one thread, which turns one row of buffer 0 into one row of buffer 1.
#include "ptx/convert.cuh"
#include "ptx/math.cuh"

extern "C" __global__ void convert(const __grid_constant__ Params params) {
    const float x = params.buffer<float>(0)[blockIdx.x];
    const u32 brain = ptx::pack<bf16>(x, -2), half = ptx::pack<f16>(-2, x);
    u32* out = params.buffer<u32>(1) + 7 * blockIdx.x;
    out[0] = ptx::round_to<bf16>(x).bits;
    out[1] = ptx::round_to<f16>(x).bits;
    out[2] = brain;
    out[3] = half;
    out[4] = __float_as_uint(ptx::first_of<bf16>(brain));
    out[5] = __float_as_uint(ptx::second_of<f16>(half));
    out[6] = ptx::pack_finite_f16(x, -2);
}

extern "C" __global__ void fma_pairs(const __grid_constant__ Params params) {
    const u32* in = params.buffer<u32>(0) + 3 * blockIdx.x;
    params.buffer<u32>(1)[blockIdx.x] =
        params.numbers[0] ? ptx::fma_pairs<bf16>(in[0], in[1], in[2]) : ptx::fma_pairs<f16>(in[0], in[1], in[2]);
}

extern "C" __global__ void special(const __grid_constant__ Params params) {
    const float x = params.buffer<float>(0)[blockIdx.x];
    params.buffer<float4>(1)[blockIdx.x] = {ptx::exp2(x), ptx::log2(x), ptx::reciprocal(x), ptx::reciprocal_sqrt(x)};
}

extern "C" __global__ void built_ins(const __grid_constant__ Params params) {
    const float2 in = __ldg(params.buffer<float2>(0) + blockIdx.x);
    const u32 a = __float_as_uint(in.x), b = __float_as_uint(in.y);
    u64* out = params.buffer<u64>(1) + 12 * blockIdx.x;
    out[0] = __float_as_uint(fmaxf(in.x, in.y));
    out[1] = __float_as_uint(fminf(in.x, in.y));
    out[2] = __float_as_uint(ptx::max_or_nan(in.x, in.y));
    out[3] = __float2ull_rz(in.x);
    out[4] = u32(__float2int_rn(in.x));
    out[5] = __float_as_uint(__ull2float_rn(u64(a) << 32 | b));
    out[6] = __umulhi(a, b);
    out[7] = __umul64hi(u64(a) << 32 | b, u64(b) << 32 | a);
    out[8] = __byte_perm(a, b, 0x3726);
    out[9] = __ffs(a);
    out[10] = __clz(a);
    out[11] = __popc(a);
}
