// The causal convolution, the gated delta rule and Mamba-2's scan.
#define CONV_ITEM 256  // channels

// An item takes the tokens of one phase: those that are whole dilations apart.
static void conv_item(const void *context, int64_t item, int thread) {
    const ShortConv *op = context;
    const int64_t apart = op->dilation, phase = item % apart, rows = CONV_RING * apart;
    item /= apart;
    int64_t width = op->width, each = ceil_div(width, CONV_ITEM), from = item % each * CONV_ITEM;
    Session session = session_of(&op->rows, item / each);
    if (session.count <= phase) return;
    for (int64_t channel = from; channel < least(width, from + CONV_ITEM); channel += LANES) {
        int64_t some = least(LANES, width - channel), at = (session.first + phase) * width + channel;
        float *ring = op->state + session.slot * op->state_floats + channel;
        vf taps[CONV_RING] = {0}, window[CONV_RING] = {0};  // by age: 0 is the newest
        for (int64_t age = 0; age < op->taps; age++) {
            for (int i = 0; i < some; i++)
                taps[age][i] = op->weight[(channel + i + 1) * op->taps - 1 - age];
            const int64_t earlier = session.start + phase - (age + 1) * apart;
            if (earlier >= 0 && age + 1 < op->taps)
                window[age] = load_some(ring + earlier % rows * width, some);
        }
        vf bias = op->bias ? load_some(op->bias + channel, some) : splat(0);
        for (int64_t token = phase; token < session.count; token += apart, at += apart * width) {
            UNROLL for (int age = CONV_RING - 1; age > 0; age--) window[age] = window[age - 1];
            window[0] = load_some(op->x + at, some);
            vf sum = bias;
            UNROLL for (int age = 0; age < CONV_RING; age++) sum += window[age] * taps[age];
            vf y = op->silu ? silu(sum) : sum;
            store_some(op->out + at, op->gate ? y * load_some(op->gate + at, some) : y, some);
            if (token + rows >= session.count && !op->rows.verify)
                store_some(ring + (session.start + token) % rows * width, window[0], some);
        }
    }
}

static void run_ShortConv(Pool *pool, const ShortConv *op) {
    parallel(pool, op->rows.sessions * ceil_div(op->width, CONV_ITEM) * op->dilation, conv_item, op);
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Where a step works on `count` vectors of state: in place, or in a verify step, in `spare`.
INLINE vf *open_state(const Rows *rows, Session session, vf *kept, vf *spare, int64_t count) {
    vf *state = rows->verify ? spare : kept;
    if (!session.start) memset(state, 0, count * sizeof(vf));
    else if (rows->verify) memcpy(state, kept, count * sizeof(vf));
    return state;
}

typedef struct {
    float decay, strength, q_factor, k_factor;  // the factors normalise q and k
} Gates;

// One token on LANES columns of the state, which are [key_dim] vectors. Returns their outputs.
INLINE vf delta_step(vf *state, int64_t key_dim, const float *q, const float *k, vf value,
                     Gates gates) {
    vf recalled[4] = {0}, out[4] = {0};
    for (int64_t i = 0; i < key_dim; i += 4)
        UNROLL for (int j = 0; j < 4; j++) recalled[j] += state[i + j] * k[i + j];
    vf known = ((recalled[0] + recalled[1]) + (recalled[2] + recalled[3])) *
               (gates.decay * gates.k_factor);
    vf change = (value - known) * (gates.strength * gates.k_factor);
    for (int64_t i = 0; i < key_dim; i += 4)
        UNROLL for (int j = 0; j < 4; j++) {
            vf updated = state[i + j] * gates.decay + change * k[i + j];
            out[j] += updated * q[i + j];
            state[i + j] = updated;
        }
    return ((out[0] + out[1]) + (out[2] + out[3])) * gates.q_factor;
}

// A head's state is [value_dim / LANES][key_dim][LANES]. Columns do not affect each other, so each
// vector of them runs through all the tokens while it is in the first cache.
static void delta_item(const void *context, int64_t item, int thread) {
    const GatedDeltaRule *op = context;
    int64_t head = item % op->heads, row = session_of(&op->rows, item / op->heads).first;
    Session session = session_of(&op->rows, item / op->heads);
    if (!session.count) return;
    int64_t key_dim = op->key_dim, value_dim = op->value_dim, keys = op->key_heads * key_dim;
    int64_t values = op->heads * value_dim, width = 2 * keys + values;
    int64_t key_head = op->tiled ? head % op->key_heads : head / (op->heads / op->key_heads);
    const float *q = op->qkv + row * width + key_head * key_dim, *k = q + keys;
    const float *v = op->qkv + row * width + 2 * keys + head * value_dim;
    const float *z = op->z + row * values + head * value_dim;
    float *out = op->out + row * values + head * value_dim;
    float *state = op->state + session.slot * op->state_floats + head * key_dim * value_dim;

    Gates gates[session.count];
    for (int64_t t = 0; t < session.count; t++) {
        int64_t at = (row + t) * op->heads + head;
        gates[t] = (Gates){
            expf(op->decay[head] * softplus(op->alpha[at] + op->bias[head])),
            1 / (1 + expf(-op->beta[at])),
            1 / sqrtf((sum_of_squares(q + t * width, key_dim) + 1e-6f) * key_dim),
            1 / sqrtf(sum_of_squares(k + t * width, key_dim) + 1e-6f),
        };
    }
    for (int64_t i = 0; i < value_dim; i += LANES) {
        vf spare[key_dim];
        vf *columns = open_state(&op->rows, session, (vf *)(state + i * key_dim), spare, key_dim);
        for (int64_t t = 0; t < session.count; t++)
            store(out + t * values + i, delta_step(columns, key_dim, q + t * width, k + t * width,
                                                   load(v + t * width + i), gates[t]));
    }
    for (int64_t t = 0; t < session.count; t++, out += values, z += values) {
        normalise(out, out, value_dim, &op->norm);
        for (int64_t i = 0; i < value_dim; i += LANES)
            store(out + i,
                  load(out + i) * (op->sigmoid_gate ? sigmoid(load(z + i)) : silu(load(z + i))));
    }
}

static void run_GatedDeltaRule(Pool *pool, const GatedDeltaRule *op) {
    parallel(pool, op->rows.sessions * op->heads, delta_item, op);
}

// Like `delta_step`, on [state_dim] vectors.
INLINE vf scan_step(vf *state, int64_t state_dim, const float *b, const float *c, vf written,
                    float decay) {
    vf out[4] = {0};
    for (int64_t i = 0; i < state_dim; i += 4)
        UNROLL for (int j = 0; j < 4; j++) {
            vf updated = state[i + j] * decay + written * b[i + j];
            out[j] += updated * c[i + j];
            state[i + j] = updated;
        }
    return (out[0] + out[1]) + (out[2] + out[3]);
}

// A head's state is [head_dim / LANES][state_dim][LANES], and is worked on as the delta rule's is.
static void scan_item(const void *context, int64_t item, int thread) {
    const SelectiveScan *op = context;
    int64_t head = item % op->heads, row = session_of(&op->rows, item / op->heads).first;
    Session session = session_of(&op->rows, item / op->heads);
    if (!session.count) return;
    int64_t state_dim = op->state_dim, values = op->heads * op->head_dim;
    int64_t width = values + 2 * op->groups * state_dim, group = head / (op->heads / op->groups);
    const float *x = op->xbc + row * width, *b = x + values + group * state_dim;
    const float *c = b + op->groups * state_dim;
    float *state = op->state + session.slot * op->state_floats;

    float steps[session.count], decays[session.count];
    for (int64_t t = 0; t < session.count; t++) {
        steps[t] = softplus(op->step[(row + t) * op->heads + head] + op->bias[head]);
        decays[t] = expf(op->decay[head] * steps[t]);
    }
    for (int64_t i = head * op->head_dim; i < (head + 1) * op->head_dim; i += LANES) {
        vf spare[state_dim];
        vf *columns =
            open_state(&op->rows, session, (vf *)(state + i * state_dim), spare, state_dim);
        for (int64_t t = 0, at = row * values + i; t < session.count; t++, at += values) {
            vf input = load(x + t * width + i);
            vf y = scan_step(columns, state_dim, b + t * width, c + t * width, input * steps[t],
                             decays[t]);
            store(op->out + at, (y + input * op->skip[head]) * silu(load(op->z + at)));
        }
    }
}

static void run_SelectiveScan(Pool *pool, const SelectiveScan *op) {
    parallel(pool, op->rows.sessions * op->heads, scan_item, op);
}
