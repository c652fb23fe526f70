/* Statistics of the difference between two float arrays, in one pass. compare.py documents each field. */
#include "native.h"
#include <math.h>

enum { FLOAT32, BFLOAT16, FLOAT16, BYTES };

/* Sums run in float, in LANES separate lanes, and move to double after each BLOCK. A lane takes 128 terms,
   which bounds its relative error by 8e-6. With more lanes, the sums would not fit in AVX2's registers. */
enum { LANES = 8, BLOCK = 1024 };

/* Most tensors rule an explanation out within their first elements, so a search starts with a block of this many. */
enum { FIRST_BLOCK = 32 };

typedef struct {
    const char *a, *b;
    int kind_a, kind_b;
    Py_ssize_t count;
} Pair;

typedef struct {
    double rtol, atol, ulps;
} Limits;

typedef struct {
    long long mismatched, first, nonfinite_a, nonfinite_b, nans;
    double max_abs, excess, l1, dd, aa, bb, ab;
    uint32_t bit_balance;
} Totals;

typedef struct {
    float top[LANES], excess[LANES], l1[LANES], dd[LANES], aa[LANES], bb[LANES], ab[LANES];
} Lanes;

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float larger(float x, float y) { return x > y ? x : y; }

INLINE float from_half(uint32_t half) {
    uint32_t bits = ((half & 0x7fff) << 13) + (112u << 23);
    /* The second is the smaller just where the exponent is zero. */
    float normal = from_bits(bits), subnormal = 2 * normal - 0x1p-14f;
    uint32_t nonfinite = (int32_t)bits >= 143 << 23 ? 0x7f800000 : 0;
    return from_bits(to_bits(normal < subnormal ? normal : subnormal) | nonfinite | (half << 16 & 0x80000000));
}

/* Loads go through memcpy, since the buffers need not be aligned. The items are padded with zeros to `room`. */
INLINE void widen(float *restrict out, const char *restrict data, int kind, Py_ssize_t start, int count, int room) {
    uint16_t half;
    if (kind == FLOAT32) {
        memcpy(out, data + 4 * start, 4 * (size_t)count);
    } else if (kind == BFLOAT16) {
        for (Py_ssize_t i = 0; i < count; i++) {
            memcpy(&half, data + 2 * (start + i), 2);
            out[i] = from_bits((uint32_t)half << 16);
        }
    } else {
        for (Py_ssize_t i = 0; i < count; i++) {
            memcpy(&half, data + 2 * (start + i), 2);
            out[i] = from_half(half);
        }
    }
    if (count < room) memset(out + count, 0, 4 * (size_t)(room - count));
}

INLINE int block_length(const Pair *pair, Py_ssize_t start, int room) {
    return pair->count - start < room ? (int)(pair->count - start) : room;
}

INLINE void widen_both(float *a, float *b, const Pair *pair, Py_ssize_t start, int room) {
    widen(a, pair->a, pair->kind_a, start, block_length(pair, start, room), room);
    widen(b, pair->b, pair->kind_b, start, block_length(pair, start, room), room);
}

INLINE int beyond(double a, double b, const Limits *limits) {
    return fabs(a - b) > limits->atol + limits->rtol * fabs(b);
}

INLINE int is_mismatch(float a, float b, const Pair *pair, const Limits *limits) {
    int tolerant = limits->rtol > 0 || limits->atol > 0;
    if (isnan(a) && isnan(b) && (tolerant || pair->kind_a != pair->kind_b)) return 0;
    return tolerant && isfinite(a) && isfinite(b) ? beyond(a, b, limits) : to_bits(a) != to_bits(b);
}

INLINE float lane_sum(float *lanes) {
    for (int i = 0; i < 4; i++) lanes[i] += lanes[i + 4];
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

INLINE float lane_max(float *lanes) {
    for (int i = 0; i < 4; i++) lanes[i] = larger(lanes[i], lanes[i + 4]);
    return larger(larger(lanes[0], lanes[2]), larger(lanes[1], lanes[3]));
}

INLINE int holds_in_float(float sum_of_squares) { return sum_of_squares > 1e-28f && sum_of_squares < 1e36f; }

INLINE void add_term(Lanes *lanes, int i, float x, float y, float ulps) {
    float d = fabsf(x - y);
    lanes->top[i] = larger(lanes->top[i], d);
    lanes->excess[i] = larger(lanes->excess[i], d - ulps * fabsf(x));
    lanes->l1[i] += d;
    lanes->dd[i] += d * d;
    lanes->aa[i] += x * x;
    lanes->bb[i] += y * y;
    lanes->ab[i] += x * y;
}

/* A whole block of float32, or of bfloat16, which is read two to a word and never stored wide. */
INLINE Lanes sum_block(const char *a, const char *b, int kind, float ulps) {
    Lanes lanes = {0};
#pragma GCC unroll 1
    for (Py_ssize_t row = 0; row < (kind == FLOAT32 ? BLOCK : BLOCK / 2); row += LANES) {
#pragma GCC unroll 1
        for (Py_ssize_t i = 0; i < LANES; i++) {
            uint32_t x, y, mask = kind == FLOAT32 ? 0xffffffff : 0xffff0000;
            memcpy(&x, a + 4 * (row + i), 4);
            memcpy(&y, b + 4 * (row + i), 4);
            add_term(&lanes, i, from_bits(x & mask), from_bits(y & mask), ulps);
            if (kind == BFLOAT16) add_term(&lanes, i, from_bits(x << 16), from_bits(y << 16), ulps);
        }
    }
    return lanes;
}

/* Returns how many of a block's items differ in their bits, and adds to the checksum. Sums as narrow as bfloat16
   take twice as many items at a time. */
INLINE int compare_bits(const char *a, const char *b, int kind, uint32_t *balance) {
    if (kind == BFLOAT16) {
        uint16_t x, y, equal = 0, sum = 0;
        for (Py_ssize_t i = 0; i < BLOCK; i++) {
            memcpy(&x, a + 2 * i, 2), memcpy(&y, b + 2 * i, 2);
            equal += x == y, sum += x - y;
        }
        *balance += (uint32_t)sum << 16;
        return BLOCK - equal;
    }
    uint32_t x, y, equal = 0, sum = 0;
    for (Py_ssize_t i = 0; i < BLOCK; i++) {
        memcpy(&x, a + 4 * i, 4), memcpy(&y, b + 4 * i, 4);
        equal += x == y, sum += x - y;
    }
    *balance += sum;
    return BLOCK - (int)equal;
}

/* Returns 0, and adds nothing, where float cannot hold the squares or a value is not finite. */
INLINE int add_quickly(Lanes *lanes, Totals *totals) {
    float max_abs = lane_max(lanes->top), sum_dd = lane_sum(lanes->dd);
    float sum_aa = lane_sum(lanes->aa), sum_bb = lane_sum(lanes->bb);
    if (!holds_in_float(sum_aa) || !holds_in_float(sum_bb) || !(max_abs == 0 || holds_in_float(sum_dd))) return 0;
    double most_excess = lane_max(lanes->excess);
    if (max_abs > totals->max_abs) totals->max_abs = max_abs;
    if (most_excess > totals->excess) totals->excess = most_excess;
    totals->l1 += lane_sum(lanes->l1);
    totals->dd += sum_dd;
    totals->aa += sum_aa;
    totals->bb += sum_bb;
    totals->ab += lane_sum(lanes->ab);
    return 1;
}

INLINE double larger_double(double x, double y) { return x > y ? x : y; }

/* The same sums in double, over the positions where both sides are finite. Returns whether all are. */
INLINE int add_carefully(const float *a, const float *b, double ulps, Totals *totals) {
    double top[LANES] = {0}, excess[LANES] = {0}, l1[LANES] = {0};
    double dd[LANES] = {0}, aa[LANES] = {0}, bb[LANES] = {0}, ab[LANES] = {0};
    int finites[LANES] = {0}, finite_count = 0;
    for (Py_ssize_t row = 0; row < BLOCK; row += LANES) {
#pragma GCC unroll 1
        for (Py_ssize_t i = 0; i < LANES; i++) {
            int finite = (fabsf(a[row + i]) < INFINITY) & (fabsf(b[row + i]) < INFINITY);
            double x = from_bits(to_bits(a[row + i]) & -(uint32_t)finite);
            double y = from_bits(to_bits(b[row + i]) & -(uint32_t)finite), d = fabs(x - y);
            finites[i] += finite;
            top[i] = larger_double(top[i], d);
            excess[i] = larger_double(excess[i], d - ulps * fabs(x));
            l1[i] += d, dd[i] += d * d, aa[i] += x * x, bb[i] += y * y, ab[i] += x * y;
        }
    }
    for (int i = 0; i < LANES; i++) {
        finite_count += finites[i];
        totals->max_abs = larger_double(totals->max_abs, top[i]);
        totals->excess = larger_double(totals->excess, excess[i]);
        totals->l1 += l1[i], totals->dd += dd[i], totals->aa += aa[i], totals->bb += bb[i], totals->ab += ab[i];
    }
    return finite_count == BLOCK;
}

/* For a block with NaN or infinities. Returns the number of mismatches. */
INLINE int count_nonfinite(const float *a, const float *b, const Pair *pair, const Limits *limits, Totals *totals) {
    int mismatched = 0;
    for (int i = 0; i < BLOCK; i++) {
        if (!is_mismatch(a[i], b[i], pair, limits)) continue;
        mismatched++;
        totals->nonfinite_a += !isfinite(a[i]);
        totals->nonfinite_b += !isfinite(b[i]);
        totals->nans += isnan(a[i]) || isnan(b[i]);
    }
    return mismatched;
}

CLONES static Totals differences(const Pair *pair, const Limits *limits) {
    _Alignas(64) float a[BLOCK], b[BLOCK];
    Totals totals = {.first = -1};
    int tolerant = limits->rtol > 0 || limits->atol > 0;
    for (Py_ssize_t start = 0; start < pair->count; start += BLOCK) {
        int mismatched;
        int in_place = pair->kind_a == pair->kind_b && pair->kind_a != FLOAT16 && pair->count - start >= BLOCK;
        if (!in_place) widen_both(a, b, pair, start, BLOCK);
        Lanes lanes;
        if (in_place && pair->kind_a == BFLOAT16) {
            lanes = sum_block(pair->a + 2 * start, pair->b + 2 * start, BFLOAT16, (float)limits->ulps);
            mismatched = compare_bits(pair->a + 2 * start, pair->b + 2 * start, BFLOAT16, &totals.bit_balance);
        } else {
            const char *x = in_place ? pair->a + 4 * start : (char *)a, *y = in_place ? pair->b + 4 * start : (char *)b;
            lanes = sum_block(x, y, FLOAT32, (float)limits->ulps);
            mismatched = compare_bits(x, y, FLOAT32, &totals.bit_balance);
        }
        int added = add_quickly(&lanes, &totals);
        int by_element = !added || (mismatched && (tolerant || totals.first < 0));
        if (in_place && by_element) widen_both(a, b, pair, start, BLOCK);
        if (!added && !add_carefully(a, b, limits->ulps, &totals)) {
            mismatched = count_nonfinite(a, b, pair, limits, &totals);
        } else if (tolerant && mismatched) {
            mismatched = 0;
            for (int i = 0; i < BLOCK; i++) mismatched += beyond(a[i], b[i], limits);
        }
        for (int i = 0; mismatched && totals.first < 0 && i < BLOCK; i++) {
            if (is_mismatch(a[i], b[i], pair, limits)) totals.first = start + i;
        }
        totals.mismatched += mismatched;
    }
    return totals;
}

/* Each element allows an interval of factors; this narrows [low, high] to what all allow, and stops once none is.
   Where `a` is zero the division gives infinities, which allow every factor or none, as they should. */
CLONES static void factors(const Pair *pair, float relative, float absolute, float *low, float *high) {
    _Alignas(64) float a[BLOCK], b[BLOCK];
    int room = FIRST_BLOCK;
    for (Py_ssize_t start = 0; start < pair->count && *low <= *high; start += room, room = BLOCK) {
        widen_both(a, b, pair, start, room);
        float lows[LANES], negated_highs[LANES];
        for (int i = 0; i < LANES; i++) lows[i] = *low, negated_highs[i] = -*high;
        for (int row = 0; row < room; row += LANES) {
#pragma GCC unroll 1
            for (int i = 0; i < LANES; i++) {
                float x = a[row + i], y = x < 0 ? -b[row + i] : b[row + i];
                float inverse = 1 / fabsf(x), slack = relative * fabsf(y) + absolute;
                lows[i] = larger((y - slack) * inverse, lows[i]);
                negated_highs[i] = larger(-(y + slack) * inverse, negated_highs[i]);
            }
        }
        *low = lane_max(lows);
        *high = -lane_max(negated_highs);
    }
}

/* Adding and taking away a large power of two rounds to a multiple of that number's last place, ties to even. */
CLONES static int is_rounded(const Pair *pair, double epsilon, float smallest, float largest) {
    _Alignas(64) float a[BLOCK], b[BLOCK];
    int wrong = 0, room = FIRST_BLOCK;
    for (Py_ssize_t start = 0; start < pair->count && !wrong; start += room, room = BLOCK) {
        widen_both(a, b, pair, start, room);
        for (int i = 0; i < room; i++) {
            float x = fabsf(a[i]), y = a[i] < 0 ? -b[i] : b[i];
            double large = larger(from_bits(to_bits(x) & 0x7f800000), smallest) * (epsilon * 0x1p52);
            float expected = (float)((x + large) - large);
            int overflowed = (y != y) | ((x == x) & ((y == largest) | (y == INFINITY)));
            wrong |= expected <= largest ? y != expected : !overflowed;
        }
    }
    return !wrong;
}
