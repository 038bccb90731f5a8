// The step's tokens as numbers.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    put(args.y, number * args.width + column, float(token_of(row, number) - args.origin));
}
