// A thread for each number of a value's real rows. The op's own file defines `element`.
void run(int3 group) {
    Row row = Row(group.y);
    int column = group.x * THREADS + thread();
    if (row.real() && column < args.width) element(row, group.y, column);
}

#if HAS_TOKENS
int token_of(Row row, int number) {
    int token = args.tokens[number];
    return token == PREVIOUS ? args.sessions[row.session.slot * SESSION_FIELDS + SESSION_TOKEN]
                             : token;
}
#endif
