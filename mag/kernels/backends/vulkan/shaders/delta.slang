// The gated delta rule for any number of tokens, before its norm and gate.
#include "delta_rule.slang"
#include "recurrence.slang"

struct Inputs {
    Part query, key;
    Gates gates;
    float value;

    __init(int row, int column) {
        int head = column / COLUMNS, source = key_head_of(head);
        float* mixed = args.mixed + row * (2 * KEY_HEADS * DEPTH + HEADS * COLUMNS);
        query = Part(mixed + source * DEPTH), key = Part(mixed + (KEY_HEADS + source) * DEPTH);
        value = mixed[2 * KEY_HEADS * DEPTH + column], gates = Gates(row, head);
    }

    float step(inout Part state) { return Rule(query, key, gates).step(state, value); }
}
