// What the sampler's three kernels share. Every sample of a verify step is made at once, as if the
// drafts before it were right: it counts only if they are.
#define CHUNK 1024  // tokens under one of `tops`

struct Sample {
    Session session;
    int token, row;  // its place among the session's samples, and its row of the logits
    int* settings;

    __init(int number) {
        session = Session(number / args.samples), token = number % args.samples;
        row = args.each == 0 ? session.index
                             : session.first + (args.verifies != 0 ? token : session.count - 1);
        settings = args.sessions + session.slot * SESSION_FIELDS;
    }

    int plan(int field) { return args.plan[session.index * ROW_FIELDS + field]; }
    bool wanted() { return token < session.count && plan(PLAN_SAMPLE) != 0; }
    float setting(int field) { return asfloat(settings[field]); }
}
