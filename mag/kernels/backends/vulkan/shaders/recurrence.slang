// Takes a state through the step's tokens, with the inputs of the next AHEAD on their way. The
// op's own file defines `Inputs`, whose `step` moves the state on and gives a result.

void run(int3 group) {
    Session session = Session(group.y);
    if (session.count == 0) return;
    int own = (group.x * THREADS + thread()) / LANES, column = min(own, HEADS * COLUMNS - 1);
    float* kept = column_of(session, column);
    Part state = Part();
    if (session.start > 0) state = Part(kept);
    int last = session.first + session.count - 1;
    Inputs inputs[AHEAD];
    EACH(i, AHEAD) inputs[i] = Inputs(min(session.first + i, last), column);
    for (int first = session.first; first <= last; first += AHEAD) {
        EACH(i, AHEAD) {
            int row = first + i;
            if (row <= last) {
                float result = inputs[i].step(state);
                if (own == column && lane() % LANES == 0)
                    put(args.y, row * HEADS * COLUMNS + column, result);
            }
            inputs[i] = Inputs(min(row + AHEAD, last), column);
        }
    }
    if (args.commits != 0 && own == column) state.store(kept);
}
