// A formula by itself. A workgroup has SPAN columns of a row: one run, if there are means.
void run(int3 group) {
    if (!Row(group.y).real()) return;
    int first = group.x * SPAN;
    formula::Terms known = formula::means(group.y, first);
    SHARED_OUT(i, min(SPAN, formula::WIDTH - first)) {
        formula::Terms terms = known;
        formula::evaluate(group.y, first + i, 0, 0, terms);
        formula::store(group.y, first + i, terms);
    }
}
