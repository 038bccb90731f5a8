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
        SHARED_OUT(column, RUN) {
            Terms terms = known;
            evaluate(row, first + column, 0, 0, terms);
            sum += terms.summed[mean];
        }
        known.means[mean] = sum_all(sum) / RUN;
    }
    return known;
}
