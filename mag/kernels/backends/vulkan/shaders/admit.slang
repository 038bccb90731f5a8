// Gives a step's missed experts the slots that were used longest ago. No expert of this step is
// evicted, and one that gets no slot is read at home. `moves` gets 1 for each pair to be fetched.
groupshared int residents[EXPERTS], stamps[EXPERTS], slot_of[EXPERTS];

int expert_of(int pair) { return Row(pair / args.active).real() ? args.ids[pair] : -1; }

void run(int3 group) {
    int slots = args.usable[0], now = int(args.counts[2]) + 1, hits = 0, misses = 0;
    SHARED_OUT(i, EXPERTS)
        residents[i] = args.residents[i], stamps[i] = args.stamps[i], slot_of[i] = -1;
    sync();
    SHARED_OUT(slot, slots)
        if (residents[slot] >= 0) slot_of[residents[slot]] = slot;
    sync();
    SHARED_OUT(pair, args.pairs) {
        int expert = expert_of(pair), before;
        if (expert >= 0 && slot_of[expert] >= 0)
            InterlockedExchange(stamps[slot_of[expert]], now, before);
        args.moves[pair] = 0;
    }
    AllMemoryBarrierWithGroupSync();
    for (int pair = 0; pair < args.pairs; pair++) {
        int expert = expert_of(pair);
        if (expert < 0) continue;
        if (slot_of[expert] >= 0) {
            hits++;
            continue;
        }
        misses++;
        int age = 0, victim = NOWHERE;  // ages, since stamps wrap
        SHARED_OUT(slot, slots) {
            int own = residents[slot] < 0 ? NOWHERE : now - stamps[slot] & NOWHERE;
            if (own > age) age = own, victim = slot;
        }
        int most = WaveActiveMax(age);
        victim = WaveActiveMin(age == most ? victim : NOWHERE);
        sync();
        if (most > 0 && thread() == 0) {
            int evicted = residents[victim];
            if (evicted >= 0) slot_of[evicted] = -1, args.places[evicted] = args.homes[evicted];
            residents[victim] = expert, stamps[victim] = now, slot_of[expert] = victim;
            args.places[expert] = args.slots[victim] + args.in_slot;
            args.moves[pair] = 1;
        }
        sync();
    }
    SHARED_OUT(i, EXPERTS) args.residents[i] = residents[i], args.stamps[i] = stamps[i];
    if (thread() == 0) args.counts[0] += hits, args.counts[1] += misses, args.counts[2] += 1;
}
