// Each row's LoRA adapter.
#include "elementwise.slang"

void element(Row row, int number, int column) {
    put(args.y, number, float(args.sessions[row.session.slot * SESSION_FIELDS + SESSION_ADAPTER]));
}
