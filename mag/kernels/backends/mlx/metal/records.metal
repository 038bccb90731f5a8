// Reads the records of records.py.

template <int BITS, int DIM>
constexpr int side_words() {
    return DIM * BITS / 32 + (BITS < 16 ? DIM / 32 : 0);
}

// Number i of a key or a value. In an unrolled loop, neighbours share their loads.
template <int BITS, int DIM>
inline float side_number(const device uint* side, uint i) {
    constexpr uint PER_WORD = 32 / BITS;
    const uint code = (side[i / PER_WORD] >> (i % PER_WORD * BITS)) & ((1u << BITS) - 1);
    if (BITS == 16) return float(as_type<half>(ushort(code)));
    const half2 scaling = as_type<half2>(side[DIM / PER_WORD + i / 32]);
    return float(code) * float(scaling.x) + float(scaling.y);
}
