// Carries the delta rule's state through a session's chunks. A block is one warpgroup, and takes 64
// of a head's value columns.
//
// All is transposed: those columns are the products' rows. So the state, and all that follows from
// it, stays in registers, and shared memory holds only what `delta_solve.cu` has made.
#include "delta_chunks.cuh"

constexpr int STAGES = 3;
// A stage has the key head's part, a block of the values, and the rest of the head's part.
constexpr int STAGED_VALUES = KEY_HEAD_BYTES, STAGED_HEAD = STAGED_VALUES + BLOCK_BYTES;
constexpr int STAGE_BYTES = STAGED_HEAD + cdiv(VALUES_AT, 1024) * 1024;

template <class A> DEVICE void run(const A &a) {
    using H = typename A::H;
    using B = typename A::BATCH;
    const int side = block_x() % 2, head = block_x() / 2, session = block_y();
    const int source = H::TILED ? head % H::KEY_HEADS : head / (H::COUNT / H::KEY_HEADS);
    const int *entry = a.batch + session * B::FIELDS;
    const int count = entry[B::COUNT], chunks = cdiv(count, CHUNK);
    const int first = first_tile<CHUNK>(a, session), top = first_tile<1>(a, session);
    auto stage = [](int chunk) { return shared_base() + chunk % STAGES * STAGE_BYTES; };
    auto full = [](int chunk) { return shared_base() + STAGES * STAGE_BYTES + chunk % STAGES * 8; };
    if (thread_index() < STAGES) barrier_init(full(thread_index()), 3), publish_stores();
    sync_block();
    await_inputs();
    launch_dependents();
    if (count == 0) return;

    auto fetch = [&](int chunk) {
        if (chunk >= chunks || lane_index() > 0) return;
        const i64 item = first + chunk;
        const char *of_keys = (char *)a.of_keys + (item * H::KEY_HEADS + source) * KEY_HEAD_BYTES;
        const char *of_head = (char *)a.of_heads + (item * H::COUNT + head) * HEAD_BYTES;
        const int warp = thread_index() / 32;
        if (warp == 0) copy_bulk(stage(chunk), of_keys, KEY_HEAD_BYTES, full(chunk));
        if (warp == 1) copy_bulk(stage(chunk) + STAGED_HEAD, of_head, VALUES_AT, full(chunk));
        if (warp == 2)
            copy_bulk(stage(chunk) + STAGED_VALUES, of_head + VALUES_AT + side * BLOCK_BYTES,
                      BLOCK_BYTES, full(chunk));
    };
    for (int chunk = 0; chunk < STAGES; chunk++) fetch(chunk);
    sync_warp();

    float *cells = a.states + i64(entry[B::SLOT]) * a.state_stride + head * DIM * DIM + 64 * side;
    float state[DIM / 2] = {};
    if (entry[B::START] > 0)
        UNROLL for (int i = 0; i < DIM / 2; i++) state[i] = cells[column_of(i) * DIM + row_of(i)];

    ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
        const u32 own = stage(chunk) + STAGED_HEAD, decays = own + DECAYS_AT;
        float written[32] = {}, y[32] = {};
        Left<DIM / 16> before;
        before.set(state);
        barrier_wait(full(chunk), chunk / STAGES & 1);
        pin(y);
        before.times<true>(stage(chunk) + KEYS_AT, written);
        before.times<true>(stage(chunk) + QUERIES_AT, y);
        const float kept = as_float(load_shared<1>(decays + 4 * (CHUNK - 1))[0]);
        UNROLL for (int i = 0; i < DIM / 2; i++) state[i] *= kept;
        Left<4> missed;  // the values, and then what the state does not predict of them
        UNROLL for (int k = 0; k < 4; k++)
            missed.parts[k] = load_transposed(
                stage(chunk) + STAGED_VALUES +
                swizzled(16 * k + lane_index() / 16 * 8 + lane_index() % 8,
                         thread_index() / 32 * 2 + lane_index() / 8 % 2));
        wgmma_wait<1>();
        pin(written);
        by_column(decays, [&](int i, float x, float z) {
            const u32 values = missed.parts[i / 8][i / 2 % 4];
            missed.set(i, widened(half{(unsigned short)values}) - written[i] * x,
                       widened(half{(unsigned short)(values >> 16)}) - written[i + 1] * z);
            written[i] = written[i + 1] = 0;
        });
        missed.times<true>(own + SOLVER_AT, written);
        wgmma_wait<1>();
        pin(y);
        by_column(decays, [&](int i, float x, float z) { y[i] *= x, y[i + 1] *= z; });
        wgmma_wait<0>();
        pin(written);

        Left<4> fresh, faded;
        fresh.set(written);
        fresh.times<true>(own + SCORES_AT, y);
        by_column(decays + 4 * CHUNK, [&](int i, float x, float z) {
            faded.set(i, written[i] * x, written[i + 1] * z);
        });
        faded.times<false>(stage(chunk) + KEYS_AT, state);
        wgmma_wait<1>();
        pin(y);
        float *out = a.out + (i64(top + chunk * CHUNK) * H::COUNT + head) * DIM + 64 * side;
        UNROLL for (int i = 0; i < 32; i++)
            if (chunk * CHUNK + column_of(i) < count)
                out[column_of(i) * H::COUNT * DIM + row_of(i)] = y[i] * a.scale;
        wgmma_wait<0>();
        pin(state);
        sync_block();
        fetch(chunk + STAGES);
        sync_warp();
    }
    UNROLL for (int i = 0; i < DIM / 2; i++) cells[column_of(i) * DIM + row_of(i)] = state[i];
}
