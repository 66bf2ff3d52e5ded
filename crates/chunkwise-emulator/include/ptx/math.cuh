#pragma once
#include "emulator/values.h"

namespace emulator {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

}  // namespace emulator

namespace ptx {

inline float exp2(float x) { return emulator::flushed(exp2f(x)); }

inline float log2(float x) { return log2f(emulator::flushed(x)); }

inline float reciprocal(float x) { return emulator::flushed(1 / emulator::flushed(x)); }

inline float reciprocal_sqrt(float x) { return 1 / sqrtf(emulator::flushed(x)); }

inline float max_or_nan(float a, float b) { return a != a || b != b ? __uint_as_float(0x7fffffff) : fmaxf(a, b); }

}  // namespace ptx
