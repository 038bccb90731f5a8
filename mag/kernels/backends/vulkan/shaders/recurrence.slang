// What the delta rule and the selective scan share. A state is [heads, columns, DEPTH], and LANES
// threads hold one column of it in registers while they go through the step's tokens.
#define LANES 8
#define FOURS CEIL(DEPTH, 4 * LANES)

struct Part {
    float4 at[FOURS];

    __init() { EACH(i, FOURS) at[i] = 0; }

    __init(float* column) {
        EACH(i, FOURS) {
            at[i] = 0;
            if (has(i)) at[i] = four(column, place(i));
        }
    }

    static int place(int i) { return 4 * (i * LANES + lane() % LANES); }
    static bool has(int i) { return DEPTH % (4 * LANES) == 0 || place(i) < DEPTH; }

    float times(Part other) {
        float4 sum = 0;
        EACH(i, FOURS) sum += at[i] * other.at[i];
        return sum.x + sum.y + sum.z + sum.w;
    }

    [mutating] void update(float decay, Part key, float written) {
        EACH(i, FOURS) at[i] = at[i] * decay + key.at[i] * written;
    }
}

// The op's own file defines `Inputs`, whose `step` moves the state on and gives a result.
void run(int3 group) {
    Session session = Session(group.y);
    if (session.count == 0) return;
    int own = (group.x * THREADS + thread()) / LANES, column = min(own, HEADS * COLUMNS - 1);
    float* kept = (float*)(args.states + args.slot_offsets[session.slot]) + column * DEPTH;
    Part state = Part();
    if (session.start > 0) state = Part(kept);
    Inputs next = Inputs(session.first, column);
    for (int row = session.first, end = row + session.count; row < end; row++) {
        Inputs now = next;
        next = Inputs(min(row + 1, end - 1), column);
        float result = now.step(state);
        if (own == column && lane() % LANES == 0)
            put(args.y, row * HEADS * COLUMNS + column, result);
    }
    if (args.commits != 0 && own == column)
        EACH(i, FOURS)
            if (Part.has(i)) store16(uint64_t(kept + Part.place(i)), asuint(state.at[i]));
}
