// Advances each session by the samples that count, as `control.py` describes.
#include "samples.slang"

// Says whether the session may go on.
bool advance(Sample sample, int token) {
    int* session = sample.settings;
    bool halts = token == NOT_FINITE || session[SESSION_LENGTH] >= session[SESSION_LIMIT];
    if (token != NOT_FINITE) {
        session[SESSION_TOKEN] = token;
        if (session[SESSION_ADJUSTED] != 0)
            args.seen[sample.session.slot * args.width + token] += 2;
        for (int i = 0; i < MAX_STOPS; i++) halts = halts || session[SESSION_STOPS + i] == token;
    }
    session[SESSION_HALTED] = halts ? 1 : 0;
    return !halts;
}

void run(int3 group) {
    SHARED_OUT(index, args.count) {
        Sample sample = Sample(index * args.samples);
        int* sampled = args.sampled + index * args.samples;
        int count = sample.session.count, kept = 0;
        if (sample.wanted() && args.verifies != 0) {
            for (bool going = true; going; kept++) {
                sample.settings[SESSION_LENGTH] += 1;
                going = advance(sample, sampled[kept]) && kept + 1 < count &&
                        sampled[kept] == args.tokens[sample.session.first + kept + 1];
            }
            args.batch[index * ROW_FIELDS + BATCH_COUNT] = kept;
        } else if (count > 0) {
            sample.settings[SESSION_LENGTH] += count;
            if (sample.wanted()) advance(sample, sampled[kept++]);
        }
        for (int i = kept; i < args.samples; i++) sampled[i] = NOTHING;
    }
}
