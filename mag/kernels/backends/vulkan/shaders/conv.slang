// A causal convolution. Its state is a ring of inputs, in which position p has row p % RING.
// With CONVOLVE it computes, and with SAVE it writes the ring. Only one token can do both at once.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    float* ring = (float*)(args.states + args.slot_offsets[row.session.slot]) + column;
    int at = number * args.width + column;
#if CONVOLVE
    float sum = 0;
    EACH(tap, TAPS) {
        int back = (TAPS - 1 - tap) * DILATION, position = row.position() - back;
        float x = 0;
        if (back <= row.token) x = float(args.x[at - back * args.width]);
        else if (position >= 0) x = ring[position % RING * args.width];
        sum += args.taps[column * TAPS + tap] * x;
    }
#if HAS_BIAS
    sum += args.bias[column];
#endif
#if SILU
    sum = silu(sum);
#endif
#if HAS_GATE
    sum *= float(args.gate[at]);
#endif
    put(args.y, at, sum);
#endif
#if SAVE
    if (row.token >= row.session.count - RING)
        ring[row.position() % RING * args.width] = float(args.x[at]);
#endif
}
