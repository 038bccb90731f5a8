// A block's item of `attention/work.py`, and where its pages are.
#pragma once
#include "common.cuh"

constexpr int PAGE = 64;
constexpr float NEVER = -1e30f;

template <class A> struct Item {
    using B = typename A::BATCH;
    using W = typename A::WORK;
    static constexpr int KV_HEADS = A::HEADS / A::GROUP;
    const A &a;
    const int *own;  // the span's row of `batch`
    int session, slot, kv_head, tile, splits, begin, end;

    // As `item_of`. False if the block has none.
    DEVICE bool find() {
        session = 0;
        for (int first = 0; first < a.sessions; first += 32) {
            const int s = first + lane_index();
            session +=
                count_bits(ballot(s < a.sessions && a.work[s * W::FIELDS + W::END] <= block_x()));
        }
        if (session == a.sessions) return false;
        const int *span = a.work + session * W::FIELDS;
        const int item = block_x() - span[W::FIRST], tiles = span[W::TILES];
        own = a.batch + session * B::FIELDS, slot = own[B::SLOT];
        splits = span[W::SPLITS], kv_head = item % KV_HEADS;
        tile = tiles - 1 - item / KV_HEADS % tiles;
        begin = span[W::LOW] + item / KV_HEADS / tiles * span[W::STEP];
        end = least(begin + span[W::STEP], span[W::HIGH]);
        return true;
    }

    DEVICE int pages() const { return cdiv(most(end - begin, 0), PAGE); }

    // As `page_at` of `attention/pages.py`, for the item's last page at most.
    DEVICE int page_number(int page) const {
        page = begin / PAGE + least(page, most(pages() - 1, 0));
        if constexpr (A::REACH::RING > 0) return page % A::REACH::RING;
        else return a.page_table[slot * a.table_stride + page];
    }

    // Of the KV head's part of such a page, from `keys` or `values`.
    DEVICE i64 offset(int number) const {
        i64 base = kv_head * A::HEAD_STRIDE;
        if constexpr (A::REACH::RING > 0)
            base += i64(A::REACH::STAGED ? session : slot) * a.table_stride;
        return base + i64(number) * a.page_stride;
    }
};
