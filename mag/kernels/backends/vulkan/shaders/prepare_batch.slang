// Fills `batch` from `plan` and `sessions`, as `control.py` describes.
void run(int3 group) {
    SHARED_OUT(row, args.rows) {
        int* plan = args.plan + row * ROW_FIELDS;
        int* batch = args.prepared + row * ROW_FIELDS;
        int slot = plan[PLAN_SLOT], count = plan[PLAN_COUNT], start = 0;
        if (slot >= 0) {
            int* session = args.sessions + slot * SESSION_FIELDS;
            count = session[SESSION_HALTED] != 0 ? 0 : count;
            start = session[SESSION_LENGTH] + args.ahead;
        }
        batch[BATCH_SLOT] = slot, batch[BATCH_COUNT] = count, batch[BATCH_START] = start;
        for (int field = BATCH_FIRST; field < ROW_FIELDS; field++) batch[field] = plan[field];
    }
}
