// The gated delta rule for one token a session, with its convolution and its norm. Bound by
// latency.
//
// A block holds one head's state in registers from before its inputs exist. A warp has some of its
// rows, and a lane four columns of those. The key and the query both meet the old state, so that
// the warps add their sums only once.
#include "common.cuh"

struct Four {
    float x[4];
    static DEVICE Four of(Words<4> w) {
        return {as_float(w[0]), as_float(w[1]), as_float(w[2]), as_float(w[3])};
    }
    DEVICE Words<4> words() const {
        return {as_word(x[0]), as_word(x[1]), as_word(x[2]), as_word(x[3])};
    }
};

template <class A> DEVICE void run(const A &a) {
    using H = typename A::H;
    using B = typename A::BATCH;
    constexpr int ROWS = H::KEY_DIM / A::WARPS, TURNS = cdiv(3 * 128, 32 * A::WARPS);
    constexpr bool CONVOLVES = GIVEN(a.taps);
    const int head = block_x(), row = block_y(), lane = lane_index(), warp = warp_index();
    const int *entry = a.batch + row * B::FIELDS, position = entry[B::START];
    if (entry[B::COUNT] == 0) return head + row ? void() : await_inputs();
    const i64 own = i64(entry[B::SLOT]) * a.state_stride;
    const bool real = 4 * lane < H::VALUE_DIM;
    float *cells = a.states + own + (head * H::KEY_DIM + warp * ROWS) * H::VALUE_DIM + 4 * lane;
    Four state[ROWS] = {}, gains = {}, gates = {};
    if (real && position > 0)
        UNROLL for (int i = 0; i < ROWS; i++)
            state[i] = Four::of(load_once<4>(cells + i * H::VALUE_DIM));
    if (real && warp == 0) gains = Four::of(load_once<4>(a.gain + 4 * lane));

    // Shared memory has 128 numbers each of the query, the key and the value, and then the sums.
    const int source = H::TILED ? head % H::KEY_HEADS : head / (H::COUNT / H::KEY_HEADS);
    int channels[TURNS];
    float history[TURNS] = {}, tap[TURNS] = {}, inputs[TURNS] = {};
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int at = turn * 32 * A::WARPS + thread_index(), part = at / 128, d = at % 128;
        const int first = part * H::KEY_HEADS * H::KEY_DIM +
                          (part < 2 ? source * H::KEY_DIM : head * H::VALUE_DIM);
        const int channel = channels[turn] =
            part < 3 && d < (part < 2 ? H::KEY_DIM : H::VALUE_DIM) ? first + d : -1;
        if constexpr (CONVOLVES)
            if (channel >= 0) {
                const float *taps = a.taps + (channel + 1) * A::TAPS - 1;
                tap[turn] = *taps;
                UNROLL for (int back = 1; back < A::TAPS; back++)
                    if (position >= back)
                        history[turn] +=
                            a.rings[own + (position - back) % A::RING * H::WIDTH + channel] *
                            taps[-back];
            }
    }
    const float rate = a.decay[head], offset = a.bias[head];
    await_inputs();
    launch_dependents();

    const int item = row * H::COUNT + head;
    UNROLL for (int turn = 0; turn < TURNS; turn++)
        if (channels[turn] >= 0) inputs[turn] = widened(a.qkv[row * H::WIDTH + channels[turn]]);
    if (real && warp == 0)
        UNROLL for (int i = 0; i < 4; i++)
            gates.x[i] = widened(a.z[item * H::VALUE_DIM + 4 * lane + i]);
    const float kept = power_of_2(1.44269504f * rate * softplus(widened(a.alpha[item]) + offset));
    const float strength = sigmoid(widened(a.beta[item]));
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int at = turn * 32 * A::WARPS + thread_index();
        if constexpr (CONVOLVES) {
            // Heads that share a key head write the same inputs, to a row that no head reads now.
            if (!A::VERIFY && channels[turn] >= 0)
                a.rings[own + position % A::RING * H::WIDTH + channels[turn]] = inputs[turn];
            inputs[turn] = silu(history[turn] + tap[turn] * inputs[turn]);
        }
        if (at < 3 * 128) store_shared(shared_base() + 4 * at, as_word(inputs[turn]));
    }
    sync_block();

    auto line = [&](int number) { return shared_base() + 512 * number + 16 * lane; };
    auto number = [&](int part, int i) {
        return as_float(load_shared<1>(shared_base() + 512 * part + 4 * (warp * ROWS + i))[0]);
    };
    const Four q = Four::of(load_shared<4>(line(0))), k = Four::of(load_shared<4>(line(1)));
    const Four v = Four::of(load_shared<4>(line(2)));
    Four by_key = {}, by_query = {};
    UNROLL for (int i = 0; i < ROWS; i++) {
        const float query = number(0, i), key = number(1, i);
        UNROLL for (int j = 0; j < 4; j++)
            by_key.x[j] += state[i].x[j] * key, by_query.x[j] += state[i].x[j] * query;
    }
    store_shared(line(3 + warp), by_key.words());
    store_shared(line(3 + A::WARPS + warp), by_query.words());
    auto dot = [](const Four &u, const Four &w) {
        return warp_sum(u.x[0] * w.x[0] + u.x[1] * w.x[1] + u.x[2] * w.x[2] + u.x[3] * w.x[3]);
    };
    const float k_unit = inverse_root(dot(k, k) + 1e-6f), overlap = dot(q, k);
    const float q_unit = inverse_root((dot(q, q) + 1e-6f) * H::KEY_DIM);
    sync_block();

    auto total = [&](int first) {
        Four sum = {};
        UNROLL for (int other = 0; other < A::WARPS; other++) {
            const Four part = Four::of(load_shared<4>(line(first + other)));
            UNROLL for (int j = 0; j < 4; j++)
                sum.x[j] += part.x[j];
        }
        return sum;
    };
    Four written = total(3);  // for the key as it is, not of unit length
    UNROLL for (int j = 0; j < 4; j++)
        written.x[j] = (v.x[j] - written.x[j] * kept * k_unit) * strength * k_unit;
    if (warp == 0) {
        Four y = total(3 + A::WARPS);
        UNROLL for (int j = 0; j < 4; j++)
            y.x[j] = (y.x[j] * kept + overlap * written.x[j]) * q_unit;
        const float factor = inverse_root(dot(y, y) / H::VALUE_DIM + a.eps);
        if (real)
            UNROLL for (int j = 0; j < 4; j++)
                store(a.out + item * H::VALUE_DIM + 4 * lane + j,
                      y.x[j] * factor * gains.x[j] *
                          (A::SIGMOID_GATE ? sigmoid(gates.x[j]) : silu(gates.x[j])));
    }
    if (!A::VERIFY && real)
        UNROLL for (int i = 0; i < ROWS; i++) {
            const float key = number(1, i);
            UNROLL for (int j = 0; j < 4; j++)
                state[i].x[j] = state[i].x[j] * kept + key * written.x[j];
            *(Words<4> *)(cells + i * H::VALUE_DIM) = state[i].words();
        }
}
