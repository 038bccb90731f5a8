// Copies `count` columns of each head, as Concat does of one.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    int head = column / args.count, own = column % args.count;
    float x = float(args.x[number * args.x_width + args.x_first + head * args.x_head + own]);
    put(args.y, number * args.y_width + args.y_first + head * args.y_head + own, x);
}
