// Reads memory and does nothing with it, to measure how fast that is.
void run(int3 group) {
    uint4 seen = 0;
    EACH(i, PIECES)
        seen |= load16(args.source + uint64_t((group.x * PIECES + i) * THREADS + thread()) * 16);
    if ((seen.x ^ seen.y ^ seen.z ^ seen.w) == 0x12345678) store16(args.source, seen);
}
