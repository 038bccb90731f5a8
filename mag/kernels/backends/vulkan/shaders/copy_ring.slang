// Between a window's ring and the longer one of a long step: before it the pages that the step
// reads, and after it those that it has written and the ring has room for.
void run(int3 group) {
    Session session = Session(group.z);
    int end = CEIL(session.start + (args.back != 0 ? session.count : 0), PAGE_TOKENS);
    int first = args.back != 0 ? max(session.start / PAGE_TOKENS, end - args.ring_pages)
                               : max(session.start - args.window + 1, 0) / PAGE_TOKENS;
    int page = first + group.y, at = (group.x * THREADS + thread()) * 16;
    if (session.count == 0 || page >= end || at >= args.page_bytes) return;
    uint64_t ring = args.ring + args.slot_offsets[session.slot] +
                    (page % args.ring_pages * args.page_bytes + at);
    uint64_t staged = args.staged + uint64_t(session.index) * args.staged_stride +
                      (page % args.staged_pages * args.page_bytes + at);
    store16(args.back != 0 ? ring : staged, load16(args.back != 0 ? staged : ring));
}
