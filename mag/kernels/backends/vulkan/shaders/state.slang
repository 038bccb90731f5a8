// A recurrent state is [heads, columns, DEPTH], and LANES threads hold one column of it.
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

    void store(float* column) {
        EACH(i, FOURS) if (has(i)) store16(uint64_t(column + place(i)), asuint(at[i]));
    }
}

float* column_of(Session session, int column) {
    return (float*)(args.states + args.slot_offsets[session.slot]) + column * DEPTH;
}
