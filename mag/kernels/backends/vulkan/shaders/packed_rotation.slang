// RoPE for packed inputs.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    int at = number * args.width + column, pairs = args.pairs;
    float2 by = turn(float(args.positions[number]) * args.frequencies[column % pairs]);
    float other = column / pairs % 2 == 0 ? -float(args.x[at + pairs]) : float(args.x[at - pairs]);
    put(args.y, at, float(args.x[at]) * by.x + other * by.y);
}
