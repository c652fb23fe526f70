/* The sum at the heart of the fingerprint. fingerprint.py holds the definition. */
#include "native.h"

#define GOLDEN 0x9e3779b97f4a7c15u

INLINE uint64_t key(uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return (z ^ z >> 31) | 1;
}

INLINE uint64_t lone_byte(uint8_t byte, uint64_t at) { return ((uint64_t)byte << at % 4 * 8) * key((at / 4 + 1) * GOLDEN); }

/* Loads go through memcpy, since the buffers need not be aligned. */
CLONES static uint64_t sum_runs(const uint8_t *data, const char *starts, size_t runs, size_t length) {
    uint64_t total = 0, at;
    for (size_t run = 0; run < runs; run++) {
        const uint8_t *end = data + length;
        memcpy(&at, starts + 8 * run, 8);
        while (data < end && at % 4) total += lone_byte(*data++, at++);
        size_t words = (size_t)(end - data) / 4;
        uint64_t state = at / 4 * GOLDEN;
        for (size_t i = 0; i < words; i++) {
            uint32_t word;
            memcpy(&word, data + 4 * i, 4);
            state += GOLDEN;
            total += word * key(state);
        }
        data += 4 * words, at += 4 * words;
        while (data < end) total += lone_byte(*data++, at++);
    }
    return total;
}

PyObject *samerun_sum_runs(PyObject *module, PyObject *args) {
    Py_buffer data, starts;
    uint64_t total = 0;
    if (!PyArg_ParseTuple(args, "y*y*", &data, &starts)) return NULL;
    size_t runs = (size_t)starts.len / 8;
    int valid = runs && (size_t)data.len % runs == 0;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        total = sum_runs(data.buf, starts.buf, runs, (size_t)data.len / runs);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&starts);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the data is not a whole number of runs");
    return PyLong_FromUnsignedLongLong(total);
}
