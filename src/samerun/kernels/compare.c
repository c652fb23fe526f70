/* Python's calls of the loops in compare_loops.h. compare.py documents each. */
#include "compare_loops.h"

/* Each call below takes two buffers of `count` rows, and gives a list with an answer for each pair of rows. */
typedef struct {
    Py_buffer a, b;
    int kind_a, kind_b;
    Py_ssize_t count;
    double parameters[3];
} Rows;

typedef union {
    int holds;
    Totals totals;
    float factors[2];
} Answer;

typedef void Ask(const Pair *pair, const double *parameters, Answer *answer);
typedef PyObject *Tell(const Answer *answer);

INLINE int item_size(int kind) { return kind == BYTES ? 1 : kind == FLOAT32 ? 4 : 2; }

static void ask_each(const Rows *rows, Py_ssize_t items, Ask *ask, Answer *answers) {
    Pair pair = {rows->a.buf, rows->b.buf, rows->kind_a, rows->kind_b, items};
    for (Py_ssize_t row = 0; row < rows->count; row++) {
        ask(&pair, rows->parameters, answers + row);
        pair.a += items * item_size(pair.kind_a);
        pair.b += items * item_size(pair.kind_b);
    }
}

static PyObject *answer_rows(const Rows *rows, Ask *ask, Tell *tell) {
    Py_ssize_t items = rows->count > 0 ? rows->a.len / item_size(rows->kind_a) / rows->count : 0;
    Py_ssize_t total = items * rows->count;
    if (rows->count < 0 || rows->a.len != total * item_size(rows->kind_a) ||
        rows->b.len != total * item_size(rows->kind_b))
        return PyErr_Format(PyExc_ValueError, "the buffers must hold the same whole number of elements in each row");
    Answer *answers = PyMem_New(Answer, (size_t)rows->count + 1);
    if (!answers) return PyErr_NoMemory();
    WITHOUT_GIL_IF_LARGE(rows->a.len, ask_each(rows, items, ask, answers));
    PyObject *list = PyList_New(rows->count);
    for (Py_ssize_t row = 0; list && row < rows->count; row++) {
        PyObject *item = tell(answers + row);
        if (!item || PyList_SetItem(list, row, item) < 0) Py_CLEAR(list);
    }
    PyMem_Free(answers);
    return list;
}

static PyObject *answer_floats(PyObject *args, const char *format, Ask *ask, Tell *tell) {
    Rows rows;
    double *p = rows.parameters;
    if (!PyArg_ParseTuple(args, format, &rows.a, &rows.kind_a, &rows.b, &rows.kind_b, &rows.count, p, p + 1, p + 2))
        return NULL;
    int known = (unsigned)rows.kind_a < BYTES && (unsigned)rows.kind_b < BYTES;
    PyObject *result = known ? answer_rows(&rows, ask, tell) : PyErr_Format(PyExc_ValueError, "unknown kind of float");
    return releasing(&rows.a, &rows.b, result);
}

static void ask_equal(const Pair *pair, const double *parameters, Answer *answer) {
    answer->holds = pair->count == 0 || memcmp(pair->a, pair->b, (size_t)pair->count) == 0;
}

static void ask_differences(const Pair *pair, const double *parameters, Answer *answer) {
    Limits limits = {parameters[0], parameters[1], parameters[2]};
    answer->totals = differences(pair, &limits);
}

static void ask_factors(const Pair *pair, const double *parameters, Answer *answer) {
    answer->factors[0] = -INFINITY, answer->factors[1] = INFINITY;
    factors(pair, (float)parameters[0], (float)parameters[1], answer->factors, answer->factors + 1);
}

static void ask_is_rounded(const Pair *pair, const double *parameters, Answer *answer) {
    answer->holds = is_rounded(pair, parameters[0], (float)parameters[1], (float)parameters[2]);
}

static PyObject *tell_bool(const Answer *answer) { return PyBool_FromLong(answer->holds); }

static PyObject *tell_totals(const Answer *answer) {
    const Totals *t = &answer->totals;
    return Py_BuildValue("LLLLLdddddddI", t->mismatched, t->first, t->nonfinite_a, t->nonfinite_b, t->nans, t->max_abs,
                         t->excess, t->l1, t->dd, t->aa, t->bb, t->ab, t->bit_balance);
}

static PyObject *tell_factors(const Answer *answer) {
    return Py_BuildValue("dd", (double)answer->factors[0], (double)answer->factors[1]);
}

PyObject *samerun_equal(PyObject *module, PyObject *args) {
    Rows rows = {.kind_a = BYTES, .kind_b = BYTES};
    if (!PyArg_ParseTuple(args, "y*y*n", &rows.a, &rows.b, &rows.count)) return NULL;
    return releasing(&rows.a, &rows.b, answer_rows(&rows, ask_equal, tell_bool));
}

PyObject *samerun_differences(PyObject *module, PyObject *args) {
    return answer_floats(args, "y*iy*inddd", ask_differences, tell_totals);
}

PyObject *samerun_factors(PyObject *module, PyObject *args) {
    return answer_floats(args, "y*iy*indd", ask_factors, tell_factors);
}

PyObject *samerun_is_rounded(PyObject *module, PyObject *args) {
    return answer_floats(args, "y*iy*inddd", ask_is_rounded, tell_bool);
}
