/* The compiled twin of digest.py. It uses no Python API, so that any interpreter can load it with ctypes. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define BLOCK_WORDS 2048
#define ODD 0x9E3779B97F4A7C15u

/* The shifts keep the sign, as torch's do. */
static inline uint64_t mix(uint64_t x) { return x * (uint64_t)((int64_t)x >> 32); }

static inline uint64_t scramble(uint64_t x) {
    x *= ODD;
    x ^= (uint64_t)((int64_t)x >> 29);
    return x * ODD;
}

static inline uint64_t keyed(const unsigned char *bytes, size_t i, const uint64_t *keys) {
    uint64_t word;
    memcpy(&word, bytes + 8 * i, 8);
    return mix(word ^ keys[i]);
}

static inline uint64_t block_sum(const unsigned char *bytes, size_t words, const uint64_t *keys) {
    uint64_t sum = 0;
    size_t i = 0;
    for (; i + 8 <= words; i += 8) {
        /* The processor's own prefetching stops at each page's end. A prefetch never faults. */
        __builtin_prefetch((const void *)((uintptr_t)bytes + 8 * i + 2048));
#pragma GCC unroll 8
        for (size_t j = 0; j < 8; j++) sum += keyed(bytes, i + j, keys);
    }
    for (; i < words; i++) sum += keyed(bytes, i, keys);
    return sum;
}

uint64_t samerun_digest(const unsigned char *bytes, size_t length, const uint64_t *keys) {
    uint64_t total = length;
    for (uint64_t block = 0; length > 0; block++) {
        size_t taken = length < 8 * BLOCK_WORDS ? length : 8 * BLOCK_WORDS, words = taken / 8;
        uint64_t sum = block_sum(bytes, words, keys), rest = 0;
        if (taken % 8) {
            memcpy(&rest, bytes + 8 * words, taken % 8);
            sum += mix(rest ^ keys[words]);
        }
        total += scramble(sum + block);
        bytes += taken;
        length -= taken;
    }
    return total;
}
