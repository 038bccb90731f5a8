// Each residual stream plus its share of a layer's result.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    int size = args.width / args.count, at = number * args.width + column;
    float share = float(args.shares[number * args.count + column / size]);
    put(args.y, at, float(args.streams[at]) + share * float(args.x[number * size + column % size]));
}
