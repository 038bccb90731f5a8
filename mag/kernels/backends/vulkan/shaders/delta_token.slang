// The gated delta rule for one token, with its convolution, norm and gate. A workgroup has a head.
#include "delta_rule.slang"
#define WIDTH (2 * KEY_HEADS * DEPTH + HEADS * COLUMNS)
#define INPUTS (2 * DEPTH + COLUMNS)
#define TURNS CEIL(COLUMNS * LANES, THREADS)

groupshared float mixed[INPUTS], results[COLUMNS];

// Of the head's query, key and value, end to end.
int input_column(int head, int i) {
    if (i >= 2 * DEPTH) return 2 * KEY_HEADS * DEPTH + head * COLUMNS + i - 2 * DEPTH;
    return (i / DEPTH * KEY_HEADS + key_head_of(head)) * DEPTH + i % DEPTH;
}

// No tap reads the row of the ring that this token takes, so heads need not wait for each other.
void mix(Session session, int head) {
    float x[CEIL(INPUTS, THREADS)];
#if HAS_TAPS
    float* ring = (float*)(args.rings + args.slot_offsets[session.slot]);
#endif
    EACH(turn, CEIL(INPUTS, THREADS)) {
        int i = min(turn * THREADS + thread(), INPUTS - 1), column = input_column(head, i);
        float sum = x[turn] = float(args.x[session.first * WIDTH + column]);
#if HAS_TAPS
        sum *= args.taps[column * TAPS + TAPS - 1];
        EACH(tap, TAPS - 1) {
            int position = session.start - (TAPS - 1 - tap);
            float earlier = ring[max(position, 0) % RING * WIDTH + column];
            sum += args.taps[column * TAPS + tap] * (position >= 0 ? earlier : 0);
        }
        sum = silu(sum);
#endif
        mixed[i] = sum;
    }
#if HAS_TAPS
    bool first = TILED != 0 ? head < KEY_HEADS : head % (HEADS / KEY_HEADS) == 0;
    EACH(turn, CEIL(INPUTS, THREADS)) {
        int i = turn * THREADS + thread();
        if (args.commits != 0 && i < INPUTS && (first || i >= 2 * DEPTH))
            ring[session.start % RING * WIDTH + input_column(head, i)] = x[turn];
    }
#endif
}

Part part_of_mixed(int first) {
    Part part = Part();
    EACH(i, FOURS) if (Part.has(i)) EACH(j, 4) part.at[i][j] = mixed[first + Part.place(i) + j];
    return part;
}

void run(int3 group) {
    Session session = Session(group.y);
    if (session.count == 0) return;
    int head = group.x, own = min(thread(), COLUMNS - 1);
    int at = (session.first * HEADS + head) * COLUMNS + own;
    float* kept = column_of(session, head * COLUMNS);
    Part states[TURNS];
    EACH(turn, TURNS) {
        int column = min((turn * THREADS + thread()) / LANES, COLUMNS - 1);
        states[turn] = Part();
        if (session.start > 0) states[turn] = Part(kept + column * DEPTH);
    }
    Gates gates = Gates(session.first, head);
    float z = float(args.z[at]), gain = args.norm[own];
    mix(session, head);
    sync();

    Rule rule = Rule(part_of_mixed(0), part_of_mixed(DEPTH), gates);
    float squares = 0;
    EACH(turn, TURNS) {
        int column = (turn * THREADS + thread()) / LANES;
        float result = rule.step(states[turn], mixed[2 * DEPTH + min(column, COLUMNS - 1)]);
        if (column < COLUMNS) {
            if (args.commits != 0) states[turn].store(kept + column * DEPTH);
            if (lane() % LANES == 0) results[column] = result, squares += result * result;
        }
    }
    float scale = rsqrt(sum_all(squares) / COLUMNS + args.eps);
    if (thread() < COLUMNS)
        put(args.y, at, results[own] * scale * gain * (SIGMOID != 0 ? sigmoid(z) : silu(z)));
}
