// What every kernel starts with. Before it come `args`, THREADS, SUBGROUP and the tables' fields.
// A kernel defines `run`, which gets its workgroup's number.
#define SUBGROUPS (THREADS / SUBGROUP)
#define CEIL(a, b) (((a) + (b) - 1) / (b))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define EACH(i, count) [ForceUnroll] for (int i = 0; i < (count); i++)
#define SHARED_OUT(i, count) for (int i = thread(); i < (count); i += THREADS)
// With a constant count, a thread's loads of all turns are under way at once.
#define IN_TURNS(turn, count) [unroll] for (int turn = 0; turn < CEIL(count, THREADS); turn++)
#define INFINITY asfloat(0x7F800000u)
#define NAN asfloat(0x7FC00000u)
#define NOWHERE 0x7FFFFFFF

[numthreads(THREADS, 1, 1)]
void main(uint3 group: SV_GroupID) {
    FLOAT_MODES;
    run(int3(group & 0xFFFF));
}

// The masks change no number. They tell the driver its range, which makes dividing it cheap.
int lane() { return int(WaveGetLaneIndex() & SUBGROUP - 1); }

int subgroup() {
    return int(spirv_asm {
        OpCapability GroupNonUniform;
        result:$$uint = OpLoad builtin(SubgroupId:uint)
    } & SUBGROUPS - 1);
}

int thread() { return subgroup() * SUBGROUP + lane(); }

void sync() {
#if FRAGMENT_M  // and so the Vulkan memory model, whose barriers must be told to hand writes on
    const uint WORKGROUP = 2, SEMANTICS = 0x6108;  // acquire, release, available, visible
    spirv_asm { OpControlBarrier $WORKGROUP $WORKGROUP $SEMANTICS };
#else
    GroupMemoryBarrierWithGroupSync();
#endif
}

// Numbers. A NaN is told by its bits, since a driver may assume that there is none.

bool is_nan(float x) { return (asuint(x) & 0x7FFFFFFF) > 0x7F800000; }
bool is_finite(float x) { return (asuint(x) & 0x7FFFFFFF) < 0x7F800000; }
float or_lowest(float x) { return is_nan(x) ? -INFINITY : x; }
float maximum(float a, float b) { return is_nan(a) ? a : is_nan(b) ? b : max(a, b); }
float minimum(float a, float b) { return is_nan(a) ? a : is_nan(b) ? b : min(a, b); }
float sigmoid(float x) { return x < -87 ? 0 : 1 / (1 + exp(-x)); }
float silu(float x) { return x * sigmoid(x); }

// Near 1, Vulkan's `log` is only right to an absolute error.
float log1p(float x) {
    float z = x / (2 + x), s = z * z;
    float series = 2 * z * (1 + s * (1. / 3 + s * (1. / 5 + s * (1. / 7 + s * (1. / 9)))));
    return abs(x) < 0.25 ? series : log(1 + x);
}

float softplus(float x) { return x > 20 ? x : log1p(exp(x)); }

// Cosine and sine. Vulkan's own may be anything past pi, and RoPE's angles reach a million.
float2 turn(float angle) {
    uint bits = asuint(angle);
    int shift = 158 - int(bits >> 23 & 255);
    uint mantissa = bits & 0x7FFFFF | 0x800000;
    // 2^40 / 2 pi is 0x28BE60DB93.9105. Without its fraction, a million radians are 3e-6 off.
    uint64_t turns = uint64_t(mantissa) * 0x28BE60DB93ull + ((mantissa >> 8) * 0x9105 >> 8);
    uint phase = shift < 64 ? uint(turns >> max(shift, 0)) : 0;
    uint quarter = (phase + (1u << 29)) >> 30;
    float x = float(int(phase - (quarter << 30))) * 1.4629180792671596e-9, s = x * x;
    float c = 1 - s * (1. / 2 - s * (1. / 24 - s * (1. / 720 - s * (1. / 40320))));
    float n = x * (1 - s * (1. / 6 - s * (1. / 120 - s * (1. / 5040 - s * (1. / 362880)))));
    float2 both = (quarter & 1) != 0 ? float2(-n, c) : float2(c, n);
    both = (quarter & 2) != 0 ? -both : both;
    return is_finite(angle) ? float2(both.x, angle < 0 ? -both.y : both.y) : float2(NAN);
}

float2 halves_of(uint word) { return float2(bit_cast<half2>(word)); }
uint word_of(float2 pair) { return bit_cast<uint>(half2(pair)); }
float4 halves_of(uint2 words) { return float4(halves_of(words.x), halves_of(words.y)); }
float4 bytes_of(uint w) { return float4(w & 255, w >> 8 & 255, w >> 16 & 255, w >> 24); }

struct Eight {
    float4 low, high;

    __init(float4 first, float4 second) { low = first, high = second; }
    __init(uint4 halves) { low = halves_of(halves.xy), high = halves_of(halves.zw); }

    uint4 halves() {
        return uint4(word_of(low.xy), word_of(low.zw), word_of(high.xy), word_of(high.zw));
    }
}

// Memory.

uint4 load16(uint64_t at) { return loadAligned<16>((uint4*)at); }
uint2 load8(uint64_t at) { return loadAligned<8>((uint2*)at); }
uint load4(uint64_t at) { return *(uint*)at; }
void store16(uint64_t at, uint4 words) { storeAligned<16>((uint4*)at, words); }
float4 four(float* x, int i) { return asfloat(load16(uint64_t(x + i))); }
Eight eight(float* x, int i) { return Eight(four(x, i), four(x, i + 4)); }
Eight eight(half* x, int i) { return Eight(load16(uint64_t(x + i))); }
uint4 halves(float* x, int i) { return eight(x, i).halves(); }
uint4 halves(half* x, int i) { return load16(uint64_t(x + i)); }
void put(float* x, int i, float number) { x[i] = number; }
void put(half* x, int i, float number) { x[i] = half(number); }
void put(int* x, int i, float number) { x[i] = int(number); }

// Reductions. Those over the workgroup must be reached by all of its threads.

float4 sum_among<let COUNT: int>(float4 x) {
    [ForceUnroll] for (int step = 1; step < COUNT; step *= 2) x += WaveShuffle(x, lane() ^ step);
    return x;
}

float max_among<let COUNT: int>(float x) {
    [ForceUnroll] for (int step = 1; step < COUNT; step *= 2)
        x = max(x, WaveShuffle(x, lane() ^ step));
    return x;
}

groupshared uint4 partials[SUBGROUPS];

void exchange(uint4 own) {
    sync();
    if (lane() == 0) partials[subgroup()] = own;
    sync();
}

float4 sum_all(float4 x) {
    exchange(asuint(WaveActiveSum(x)));
    x = 0;
    for (int i = 0; i < SUBGROUPS; i++) x += asfloat(partials[i]);
    return x;
}

float sum_all(float x) { return sum_all(float4(x, 0, 0, 0)).x; }

// A score, which is never NaN, and where it was found. The lower place wins a tie.
struct Best {
    float score;
    int place;

    __init() { score = -INFINITY, place = NOWHERE; }
    __init(float own, int at) { score = own, place = at; }

    bool beats(Best other) {
        return score > other.score || (score == other.score && place < other.place);
    }

    [mutating] void meet(Best other) {
        if (other.beats(this)) this = other;
    }

    Best in_subgroup() {
        float top = WaveActiveMax(score);
        return Best(top, WaveActiveMin(score == top ? place : NOWHERE));
    }

    Best in_workgroup() {
        Best best = in_subgroup();
        exchange(uint4(asuint(best.score), best.place, 0, 0));
        for (int i = 0; i < SUBGROUPS; i++) best.meet(Best(asfloat(partials[i].x), partials[i].y));
        return best;
    }
}

// The step. Whoever has `args.batch` has `args.each`: the rows of a session, 0 where a value has
// one for each, or minus the number of sessions where their rows lie end to end.
#if HAS_BATCH
struct Session {
    int index, slot, count, start, first;

    __init(int number) {
        uint64_t at = uint64_t(args.batch + number * ROW_FIELDS);
        int4 low = int4(load16(at)), high = int4(load16(at + 16));
        index = number, slot = low[BATCH_SLOT], count = low[BATCH_COUNT];
        start = low[BATCH_START], first = high[BATCH_FIRST - 4];
    }
}

struct Row {
    Session session;
    int token;

    __init(int row) {
        int index = args.each > 0 ? row / args.each : args.each == 0 ? row : 0;
        for (int i = 1; i < -args.each; i++)
            if (row >= args.batch[i * ROW_FIELDS + BATCH_FIRST]) index = i;
        session = Session(index);
        token = args.each == 0 ? 0 : row - session.first;
    }

    bool real() { return token >= 0 && token < session.count; }
    int position() { return session.start + token; }
}
#endif
