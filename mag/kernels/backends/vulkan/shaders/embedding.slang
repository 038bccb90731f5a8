// Each token's row of a matrix. A thread has 32 columns.
void run(int3 group) {
    Row row = Row(group.y);
    if (!row.real()) return;
    weight::open();
    int block = group.x * THREADS + thread(), token = args.tokens[group.y];
    if (block >= weight::DEPTH) return;
#if HAS_SESSIONS
    if (token == PREVIOUS) token = args.sessions[row.session.slot * SESSION_FIELDS + SESSION_TOKEN];
#endif
    token = clamp(token, 0, args.height - 1);
    let found = weight::Block(weight::Record(weight::band_at(token / BAND), block, token % BAND));
    float* y = args.y + (group.y * weight::DEPTH + block) * 32;
    EACH(i, 8) store16(uint64_t(y + 4 * i), asuint(found.four(i) * args.scale));
}
