// Mamba-2's selective scan.
#include "state.slang"
#include "recurrence.slang"

struct Inputs {
    Part b, c;
    float x, time, bias, rate, skip, z;

    __init(int row, int column) {
        int head = column / COLUMNS, group = head / (HEADS / GROUPS);
        float* mixed = args.mixed + row * (HEADS * COLUMNS + 2 * GROUPS * DEPTH);
        b = Part(mixed + HEADS * COLUMNS + group * DEPTH);
        c = Part(mixed + HEADS * COLUMNS + (GROUPS + group) * DEPTH);
        x = mixed[column], skip = args.skip[head];
        time = float(args.times[row * HEADS + head]), bias = args.bias[head];
        rate = args.decay[head], z = float(args.z[row * HEADS * COLUMNS + column]);
    }

    float step(inout Part state) {
        float span = softplus(time + bias);
        state.update(exp(rate * span), b, x * span);
        return (sum_among<LANES>(state.times(c)).x + skip * x) * silu(z);
    }
}
