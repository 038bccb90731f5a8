// Scales queries by their position.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    int at = number * args.width + column;
    float scale = 1 + args.beta * log1p(float(row.position() / args.period));
    put(args.y, at, float(args.x[at]) * scale);
}
