// A packed input's last row becomes the mean of its rows.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    bool last = row.token + 1 == row.session.count || args.positions[number + 1] == 0;
    int count = last ? min(args.positions[number], row.token) + 1 : 1;
    float sum = 0;
    for (int i = 0; i < count; i++) sum += float(args.x[(number - i) * args.width + column]);
    put(args.y, number * args.width + column, sum / count);
}
