// Mamba-2's selective scan.
#include "recurrence.slang"

struct Inputs {
    Part b, c;
    float x, time, decay, skip, gate;

    __init(int row, int column) {
        int head = column / COLUMNS, group = head / (HEADS / GROUPS);
        float* mixed = args.mixed + row * (HEADS * COLUMNS + 2 * GROUPS * DEPTH);
        b = Part(mixed + HEADS * COLUMNS + group * DEPTH);
        c = Part(mixed + HEADS * COLUMNS + (GROUPS + group) * DEPTH);
        x = mixed[column], skip = args.skip[head];
        time = softplus(float(args.times[row * HEADS + head]) + args.bias[head]);
        decay = exp(args.decay[head] * time);
        gate = silu(float(args.z[row * HEADS * COLUMNS + column]));
    }

    float step(inout Part state) {
        state.update(decay, b, x * time);
        return (sum_among<LANES>(state.times(c)).x + skip * x) * gate;
    }
}
