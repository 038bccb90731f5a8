// The mean of the residual streams.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    float sum = 0;
    for (int i = 0; i < args.count; i++)
        sum += float(args.x[(number * args.count + i) * args.width + column]);
    put(args.y, number * args.width + column, sum / args.count);
}
