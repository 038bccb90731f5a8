// A convolution over one step's rows, whose taps vary by row and group of columns.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    int group = column / (args.width / args.groups);
    float sum = 0;
    for (int t = 0; t < min(args.taps, row.token + 1); t++) {
        float change = float(args.change[(number * args.taps + t) * args.groups + group]);
        float x = float(args.x[(number - t) * args.width + column]);
        sum += (args.base[t * args.width + column] + change) * x;
    }
    put(args.y, number * args.width + column, sum);
}
