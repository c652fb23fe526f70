/* Copying between two arrays of one shape that lie in memory in different orders. */
#include "native.h"

enum { LINE = 64, MOST_AXES = 64 };

/* A matrix whose items are adjacent along a row in `from`, and along a column in `to`. Steps are in bytes. */
typedef struct {
    Py_ssize_t rows, columns, from_row_step, to_column_step;
} Matrix;

/* Interleaving an array's two halves, once for each bit of the side's length, transposes a square. Compilers turn
   that into vector shuffles. The square is as wide as a cache line, so that each line is touched once. */
#define DEFINE_TRANSPOSE(name, Item)                                                                                   \
    INLINE void name##_interleave(Item *restrict to, const Item *restrict from, int half) {                            \
        for (int i = 0; i < half; i++) to[2 * i] = from[i], to[2 * i + 1] = from[half + i];                            \
    }                                                                                                                  \
    INLINE void name##_square(char *to, const char *from, const Matrix *m) {                                           \
        enum { SIDE = LINE / sizeof(Item) };                                                                           \
        _Alignas(LINE) Item squares[2][SIDE * SIDE];                                                                   \
        int now = 0;                                                                                                   \
        for (int i = 0; i < SIDE; i++) memcpy(squares[0] + i * SIDE, from + i * m->from_row_step, LINE);               \
        for (int bit = 1; bit < SIDE; bit *= 2, now = !now)                                                            \
            name##_interleave(squares[!now], squares[now], SIDE * SIDE / 2);                                           \
        for (int i = 0; i < SIDE; i++) memcpy(to + i * m->to_column_step, squares[now] + i * SIDE, LINE);              \
    }                                                                                                                  \
    CLONES static void name(char *to, const char *from, const Matrix *m) {                                             \
        const Py_ssize_t size = sizeof(Item), side = LINE / size;                                                      \
        for (Py_ssize_t row = 0; row < m->rows; row += side) {                                                         \
            for (Py_ssize_t column = 0; column < m->columns; column += side) {                                         \
                char *corner_to = to + column * m->to_column_step + row * size;                                        \
                const char *corner_from = from + row * m->from_row_step + column * size;                               \
                if (row + side <= m->rows && column + side <= m->columns) {                                            \
                    name##_square(corner_to, corner_from, m);                                                          \
                    continue;                                                                                          \
                }                                                                                                      \
                for (Py_ssize_t j = 0; j < side && column + j < m->columns; j++)                                       \
                    for (Py_ssize_t i = 0; i < side && row + i < m->rows; i++)                                         \
                        memcpy(corner_to + j * m->to_column_step + i * size,                                           \
                               corner_from + i * m->from_row_step + j * size, sizeof(Item));                           \
            }                                                                                                          \
        }                                                                                                              \
    }

DEFINE_TRANSPOSE(transpose_1, uint8_t)
DEFINE_TRANSPOSE(transpose_2, uint16_t)
DEFINE_TRANSPOSE(transpose_4, uint32_t)
DEFINE_TRANSPOSE(transpose_8, uint64_t)

/* The last two axes are the matrix. */
static void transpose_each(char *to, const char *from, const Py_buffer *out, const Py_buffer *in, int axis) {
    if (axis < out->ndim - 2) {
        for (Py_ssize_t i = 0; i < out->shape[axis]; i++)
            transpose_each(to + i * out->strides[axis], from + i * in->strides[axis], out, in, axis + 1);
        return;
    }
    Matrix matrix = {out->shape[axis], out->shape[axis + 1], in->strides[axis], out->strides[axis + 1]};
    switch (out->itemsize) {
    case 1: transpose_1(to, from, &matrix); break;
    case 2: transpose_2(to, from, &matrix); break;
    case 4: transpose_4(to, from, &matrix); break;
    default: transpose_8(to, from, &matrix);
    }
}

static int fits(const Py_buffer *out, const Py_buffer *in) {
    Py_ssize_t size = out->itemsize;
    if (out->ndim < 2 || out->ndim > MOST_AXES || out->ndim != in->ndim || size != in->itemsize) return 0;
    if (size != 1 && size != 2 && size != 4 && size != 8) return 0;
    if (memcmp(out->shape, in->shape, (size_t)out->ndim * sizeof *out->shape)) return 0;
    return out->strides[out->ndim - 2] == size && in->strides[in->ndim - 1] == size;
}

PyObject *samerun_transpose(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    Py_buffer out, in;
    if (!PyArg_ParseTuple(args, "OO", &target, &source)) return NULL;
    if (PyObject_GetBuffer(target, &out, PyBUF_STRIDED) < 0) return NULL;
    if (PyObject_GetBuffer(source, &in, PyBUF_STRIDED_RO) < 0) {
        PyBuffer_Release(&out);
        return NULL;
    }
    if (!fits(&out, &in)) return releasing(&out, &in, PyErr_Format(PyExc_ValueError, "the arrays do not fit"));
    WITHOUT_GIL_IF_LARGE(out.len, transpose_each(out.buf, in.buf, &out, &in, 0));
    return releasing(&out, &in, Py_NewRef(Py_None));
}
