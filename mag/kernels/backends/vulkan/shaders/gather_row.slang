// A session's chosen row, or with a negative choice its last.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    int source = args.each == 0 ? row.session.first + row.session.count - 1 : number;
    source = args.chosen < 0 ? source : row.session.first + args.chosen;
    args.y[number * args.width + column] = args.x[source * args.width + column];
}
