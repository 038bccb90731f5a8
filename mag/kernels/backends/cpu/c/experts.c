// Routed experts. Choices are sorted by expert, so each expert's weights are read once a step.
//
// A choice is row * active + rank. The place of a choice in `order` is its row in `hidden`.

typedef struct {
    int32_t expert, first, end;  // its choices, in `order`
} Chosen;

typedef struct {
    const Experts *op;
    const int32_t *live;
    const Chosen *chosen;
    int64_t rows, count, items;
} ExpertsJob;

// Fills `order` and `chosen`, and returns the number of experts that have work.
static int64_t sort_choices(const Experts *op, const int32_t *live, int64_t rows, Chosen *chosen) {
    int32_t next[op->experts];
    memset(next, 0, sizeof next);
    for (int64_t r = 0; r < rows; r++)
        for (int64_t rank = 0; rank < op->active; rank++)
            next[op->ids[live[r] * op->active + rank]]++;
    int64_t count = 0;
    for (int32_t expert = 0, first = 0; expert < op->experts; expert++) {
        int32_t end = first + next[expert];
        if (end > first) chosen[count++] = (Chosen){expert, first, end};
        next[expert] = first;
        first = end;
    }
    for (int64_t r = 0; r < rows; r++)
        for (int64_t choice = live[r] * op->active; choice < (live[r] + 1) * op->active; choice++)
            op->order[next[op->ids[choice]]++] = choice;
    return count;
}

// Groups `from` to `to` of one expert's hidden rows. `after` is the panel to be read next.
static void fill_hidden(const Experts *op, Chosen chosen, int64_t from, int64_t to,
                        const uint8_t *after) {
    int64_t inner = op->weight.rows, ahead = op->tiling.ahead;
    int64_t block = even_block(chosen.end - chosen.first, op->tiling.block);
    for (int64_t first = chosen.first; first < chosen.end; first += block) {
        Inputs inputs;
        Sums sums[MAX_BLOCK];
        inputs.count = 0;
        for (int64_t i = first; i < least(chosen.end, first + block); i++)
            add_input(&inputs, op->x, op->blocks, op->order[i] / op->active, op->weight.columns);
        for (int64_t group = from; group < to; group++) {
            for (int64_t panel = group * GROUP / PANEL; panel < (group + 1) * GROUP / PANEL;
                 panel++) {
                const uint8_t *next = (panel + 1) * PANEL == inner ? after : NULL;
                multiply_finished(&op->weight, &op->up, &op->activation, chosen.expert, panel, next,
                                  ahead, &inputs, NULL, sums);
                for (int64_t r = 0; r < inputs.count; r++)
                    memcpy(op->hidden + (first + r) * inner + panel * PANEL, sums[r], sizeof(Sums));
            }
            for (int64_t i = first; op->down.rounded && i < first + inputs.count; i++)
                round_row(op->hidden_blocks, i, op->hidden + i * inner, inner, group, group + 1);
        }
    }
}

static void hidden_item(const void *context, int64_t item, int thread) {
    const ExpertsJob *job = context;
    int64_t groups = job->op->weight.rows / GROUP, all = job->count * groups;
    int64_t first = share(all, item, job->items), end = share(all, item + 1, job->items);
    for (int64_t i = first / groups; i * groups < end; i++) {
        const uint8_t *after =
            panel_of(&job->op->weight, job->chosen[(i + 1) % job->count].expert, 0);
        int64_t from = most(first - i * groups, 0), to = least(end - i * groups, groups);
        fill_hidden(job->op, job->chosen[i], from, to, after);
    }
}

// An item owns some outputs of every row and adds the experts in order, so no sum is shared.
static void down_item(const void *context, int64_t item, int thread) {
    const ExpertsJob *job = context;
    const Experts *op = job->op;
    int64_t width = op->down.rows, panels = width / PANEL;
    int64_t from = share(panels, item, job->items), to = share(panels, item + 1, job->items);
    for (int64_t r = 0; r < job->rows; r++)
        memset(op->out + job->live[r] * width + from * PANEL, 0, (to - from) * sizeof(Sums));
    for (const Chosen *chosen = job->chosen; chosen < job->chosen + job->count; chosen++) {
        int64_t block = even_block(chosen->end - chosen->first, op->tiling.block);
        const uint8_t *after = chosen + 1 < job->chosen + job->count
                                   ? panel_of(&op->down, chosen[1].expert, from)
                                   : panel_of(&op->down, job->chosen->expert, to);
        for (int64_t first = chosen->first; first < chosen->end; first += block) {
            Inputs inputs;
            Sums sums[MAX_BLOCK];
            float *outs[MAX_BLOCK], scales[MAX_BLOCK];
            inputs.count = 0;
            for (int64_t i = first; i < least(chosen->end, first + block); i++) {
                outs[inputs.count] = op->out + op->order[i] / op->active * width;
                scales[inputs.count] = op->weights[op->order[i]];
                add_input(&inputs, op->hidden, op->hidden_blocks, i, op->down.columns);
            }
            for (int64_t panel = from; panel < to; panel++) {
                const uint8_t *data = panel_of(&op->down, chosen->expert, panel);
                multiply(&op->down, data, panel + 1 == to ? after : NULL, op->tiling.ahead, &inputs,
                         sums);
                for (int64_t side = 0, at = panel * PANEL; side < 2; side++, at += LANES) {
                    vf bias = op->bias ? load(op->bias + chosen->expert * width + at) : splat(0);
                    for (int64_t r = 0; r < inputs.count; r++)
                        store(outs[r] + at, load(outs[r] + at) + (sums[r][side] + bias) * scales[r]);
                }
            }
        }
    }
    for (int64_t r = 0; op->epilogue.count > 2 && r < job->rows; r++)
        evaluate_span(&op->epilogue, op->out, job->live[r], width, from * PANEL, to * PANEL);
}

static void run_Experts(Pool *pool, const Experts *op) {
    int32_t live[rows_at_most(&op->rows)];
    Chosen chosen[op->experts];
    ExpertsJob job = {op, live, chosen, find_live(&op->rows, live)};
    if (!job.rows) return;
    job.count = sort_choices(op, live, job.rows, chosen);
    int64_t wanted = pool->threads * op->tiling.pieces;
    job.items = least(job.count * op->weight.rows / GROUP, wanted);
    parallel(pool, job.items, hidden_item, &job);
    job.items = least(op->down.rows / PANEL, wanted);
    parallel(pool, job.items, down_item, &job);
}
