// For f16 inputs: the units of a chunk, from upper bounds that need no scan of the states.
//
// No update of the delta rule lengthens a column of the state by more than its write of v would. So a bound on that
// length follows from each chunk's `Bounds`, and it bounds W and dv in turn. It is loose: by about 2^8 where the decay
// is fast, and by 2^25 after a million tokens without any. The normal numbers of f16 reach 2^28 below where a unit puts
// the bound.
#pragma once
#include "attention/backward/common/record.cuh"

// What a scan carries from one chunk to the next.
struct StateBound {
    float length;  // of any column of the state
    float unit;

    // Of a state with no element above `largest`. The factor is the square root of the largest K.
    __device__ static StateBound of(float largest) { return {16.0f * largest, unit_for(16.0f * largest)}; }
};

// One scan's step through a chunk.
struct BoundedStep {
    const Params& params;
    Direction direction;
    const Bounds& bounds;
    float decay;  // of the chunk

    // What the chunk adds to the length, after its decay.
    __device__ float added() const { return bounds.values[direction] * bounds.carried[direction]; }

    // The unit of the state after the chunk, in which the operands that write to it must fit too.
    __device__ float unit_after(float length) const {
        const float read = params.delta_rule() ? bounds.k * length : 0.0f, values = bounds.values[direction];
        const float operands =
            direction == kForward ? bounds.write * (values + read) : fmaxf(bounds.write * read, bounds.q_read * values);
        return unit_for(fmaxf(length, operands));
    }

    // Stores the chunk's units, given the state's bound before it and its unit after it.
    __device__ void store(StateBound before, float after, KeptUnits& kept, StepScales& scales) const {
        const float values = bounds.values[direction];
        const float read = bounds.k * fmaf(values, bounds.growth[direction], before.length);
        const float solved = direction == kReverse ? unit_for(read)
                             : params.delta_rule() ? unit_for(values + read)
                                                   : 1.0f;
        const float to_solved = inverse_of(solved), to_next = inverse_of(after);
        kept = {before.unit, solved};
        scales = {before.unit * to_solved,
                  direction == kReverse ? bounds.a_unit * to_solved : to_solved,
                  decay * (before.unit * to_next),
                  solved * to_next,
                  to_next,
                  before.unit,
                  after};
    }
};
