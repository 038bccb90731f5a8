// One token's gated delta rule, before its norm and gate.
#include "state.slang"

int key_head_of(int head) { return TILED != 0 ? head % KEY_HEADS : head / (HEADS / KEY_HEADS); }

// A head's decay and strength, as they are loaded.
struct Gates {
    float alpha, beta, bias, rate;

    __init(int row, int head) {
        alpha = float(args.alpha[row * HEADS + head]), beta = float(args.beta[row * HEADS + head]);
        bias = args.bias[head], rate = args.decay[head];
    }
}

// What is the same for all of a head's columns.
struct Rule {
    Part query, key;
    float decay, strength, overlap;
    float2 unit;  // what makes the key and the query as long as 1

    __init(Part q, Part k, Gates gates) {
        query = q, key = k;
        decay = exp(gates.rate * softplus(gates.alpha + gates.bias));
        strength = sigmoid(gates.beta);
        float3 own = sum_among<LANES>(float4(k.times(k), q.times(q), k.times(q), 0)).xyz;
        unit = rsqrt(own.xy + 1e-6), overlap = own.z;
    }

    float step(inout Part state, float value) {
        float2 held =
            sum_among<LANES>(float4(state.times(key), state.times(query), 0, 0)).xy * decay;
        float written = (value - held.x * unit.x) * strength * unit.x;
        state.update(decay, key, written);
        return (held.y + overlap * written) * unit.y * rsqrt(float(DEPTH));
    }
}
