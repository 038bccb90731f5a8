// Adds up each token's weighted experts, and then their biases and the epilogue.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    float sum = 0;
    for (int pair = number * args.active; pair < (number + 1) * args.active; pair++) {
        sum += float(args.x[pair * args.width + column]);
#if HAS_BIAS
        sum += args.shares[pair] * args.bias[args.ids[pair] * args.width + column];
#endif
    }
    put(args.y, number * args.width + column, epilogue::of(number, column, sum, 0));
}
