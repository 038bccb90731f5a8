// Copies the experts that `admit` gave slots, from the host's memory.
void run(int3 group) {
    if (args.moves[group.y] == 0) return;
    uint64_t home = args.homes[args.ids[group.y]], slot = args.places[args.ids[group.y]];
    EACH(i, PIECES) {
        int at = ((group.x * PIECES + i) * THREADS + thread()) * 16;
        if (at < args.size) store16(slot + at, load16(home + at));
    }
}
