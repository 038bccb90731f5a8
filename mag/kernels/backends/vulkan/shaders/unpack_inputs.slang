// Each packed token's id, type and position in its own input.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    int word = args.words[number], position = 0;
    while (position < row.token && (args.words[number - position] & 1) == 0) position++;
    args.ids[number] = word >> 2, args.types[number] = word >> 1 & 1;
    args.positions[number] = position;
}
