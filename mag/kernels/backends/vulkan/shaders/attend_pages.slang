// Flash attention over a session's pages.
#include "flash.slang"
#include "pages.slang"

struct Source {
    Session session;
    int kv_head;
    int low, high;  // the positions that any of the tile's tokens sees
    int start;      // the page's first
    uint64_t head;

    __init(Session own, int number, int first_token, int last_token) {
        session = own, kv_head = number, start = 0, head = 0;
        low = oldest(own, first_token), high = newest(own, last_token);
    }

    int2 pages(int split) {
        return share_of(low / PAGE_TOKENS, CEIL(high + 1, PAGE_TOKENS), split);
    }
    bool reaches(int page, int end) { return page < end; }

    [mutating] void turn_to(int page) {
        start = page * PAGE_TOKENS, head = page_at(session, page) + kv_head * HEAD_BYTES;
    }

    bool holds(int i) { return start + i >= low && start + i <= high; }
    bool sees(int token, int i) {
        return start + i >= oldest(session, token) && start + i <= newest(session, token);
    }
    uint4 key(int i, int column) { return Keys.eight_coded(head, i * DIM + column); }
    uint4 value(int i, int column) {
        return Values.eight_coded(head, i * DIM + DIM - VALUE_DIM + column);
    }
    static uint4 key_of(uint4 coded) { return Keys.halves_of_eight(coded); }
    static uint4 value_of(uint4 coded) { return Values.halves_of_eight(coded); }
}
