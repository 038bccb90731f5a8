// Flash attention over packed inputs: a token sees those whose input begins where its own does.
#include "flash.slang"

struct Source {
    Session session;
    int kv_head, low, last, start;

    __init(Session own, int number, int first_token, int last_token) {
        session = own, kv_head = number, last = last_token, start = 0, low = 0;
        low = beginning(first_token);
    }

    int beginning(int token) { return max(token - args.positions[session.first + token], 0); }
    int2 pages(int split) {
        return int2(low / SIDE, CEIL(CAUSAL != 0 ? last + 1 : session.count, SIDE));
    }
    bool reaches(int page, int end) { return page < end && beginning(page * SIDE) <= last; }
    [mutating] void turn_to(int page) { start = page * SIDE; }

    bool holds(int i) {
        int token = start + i;
        return token >= low && token < (CAUSAL != 0 ? last + 1 : session.count) &&
               beginning(token) <= last;
    }

    bool sees(int token, int i) {
        return start + i < (CAUSAL != 0 ? token + 1 : session.count) &&
               beginning(start + i) == beginning(token);
    }

    int at(int i, int column) {
        return ((session.first + start + i) * KV_HEADS + kv_head) * DIM + column;
    }
    uint4 key(int i, int column) { return halves(args.k, at(i, column)); }
    uint4 value(int i, int column) { return halves(args.v, at(i, column)); }
    static uint4 key_of(uint4 coded) { return coded; }
    static uint4 value_of(uint4 coded) { return coded; }
}
