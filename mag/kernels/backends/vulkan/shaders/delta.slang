// The gated delta rule, before its norm and gate.
#include "recurrence.slang"

struct Inputs {
    Part query, key;
    float value, decay, strength;

    __init(int row, int column) {
        int head = column / COLUMNS,
            source = TILED != 0 ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
        float* mixed = args.mixed + row * (2 * KEY_HEADS * DEPTH + HEADS * COLUMNS);
        query = Part(mixed + source * DEPTH), key = Part(mixed + (KEY_HEADS + source) * DEPTH);
        value = mixed[2 * KEY_HEADS * DEPTH + column];
        float alpha = float(args.alpha[row * HEADS + head]) + args.bias[head];
        decay = exp(args.decay[head] * softplus(alpha));
        strength = sigmoid(float(args.beta[row * HEADS + head]));
    }

    float step(inout Part state) {
        float3 own =
            sum_among<LANES>(float4(key.times(key), query.times(query), key.times(query), 0)).xyz;
        float2 held =
            sum_among<LANES>(float4(state.times(key), state.times(query), 0, 0)).xy * decay;
        float2 unit = rsqrt(own.xy + 1e-6);
        float written = (value - held.x * unit.x) * strength * unit.x;
        state.update(decay, key, written);
        return (held.y + own.z * written) * unit.y * rsqrt(float(DEPTH));
    }
}
