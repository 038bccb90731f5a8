// Inside a formula's namespace, after the `Terms` and `evaluate` that `formulas.py` writes.
// The driver drops whatever a caller does not use of `evaluate`.

// A formula with no mean, and one result.
float of(int row, int column, float product, float up) {
    Terms terms = {};
    evaluate(row, column, product, up, terms);
    return terms.results[0];
}

// The means of a run of columns, by the whole workgroup.
Terms means(int row, int first) {
    Terms known = {};
    EACH(mean, MEANS) {
        float sum = 0;
        IN_TURNS(turn, RUN) {
            int column = turn * THREADS + thread();
            Terms terms = known;
            evaluate(row, first + min(column, RUN - 1), 0, 0, terms);
            sum += column < RUN ? terms.summed[mean] : 0;
        }
        known.means[mean] = sum_all(sum) / RUN;
    }
    return known;
}
