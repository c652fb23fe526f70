#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* On x86-64 with glibc, the loader picks the widest of these copies that the processor can run.
   Elsewhere the compiler's baseline is used, which on 64-bit Arm includes NEON. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 12
#define CLONES __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && (!defined(__clang__) || __clang_major__ >= 14)
#define CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define CLONES
#endif

/* A helper must be inlined to be compiled with its caller's instructions. */
#define INLINE static inline __attribute__((always_inline))

/* Handing the GIL to another thread and back costs more than working through a small buffer. */
#define WITHOUT_GIL_IF_LARGE(bytes, statement)                                                                         \
    do {                                                                                                               \
        PyThreadState *state = (bytes) > 16384 ? PyEval_SaveThread() : NULL;                                           \
        statement;                                                                                                     \
        if (state) PyEval_RestoreThread(state);                                                                        \
    } while (0)

INLINE PyObject *releasing(Py_buffer *a, Py_buffer *b, PyObject *result) {
    PyBuffer_Release(a);
    PyBuffer_Release(b);
    return result;
}

PyObject *samerun_equal(PyObject *module, PyObject *args);
PyObject *samerun_differences(PyObject *module, PyObject *args);
PyObject *samerun_factors(PyObject *module, PyObject *args);
PyObject *samerun_is_rounded(PyObject *module, PyObject *args);
PyObject *samerun_sum_runs(PyObject *module, PyObject *args);
PyObject *samerun_read_ranges(PyObject *module, PyObject *args);
PyObject *samerun_pickle_steps(PyObject *module, PyObject *args);
PyObject *samerun_transpose(PyObject *module, PyObject *args);
