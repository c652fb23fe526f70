/* The commonest steps of a pickle. formats/pickles/machine.py is the twin, and takes every other step.

   A step that is unusual in any way, or would fail, is left to the twin before anything is changed. So the errors and
   the limits are stated once, there. Nothing here imports or calls what a pickle names. */
#include "native.h"

enum { FAILED = -1, LEFT_TO_TWIN, TAKEN };
enum { LONGEST_STEP = 5, LONGEST_SHAPE = 32, MOST_SHAPES = 1 << 14 };

typedef struct {
    PyObject *stack, *marks, *memo, *builders, *records, *global_type, *object_type, *shape_builder, *shapes;
    PyObject *name, *cls, *state; /* the names of attributes */
    const unsigned char *data, *recalled;
    Py_ssize_t length, recalled_length, at, memoized, objects;
} Machine;

INLINE int is_a(PyObject *value, PyObject *type) { return (PyObject *)Py_TYPE(value) == type; }

INLINE Py_ssize_t depth(const Machine *m) { return PyList_Size(m->stack); }

/* Borrowed. The top is 1. */
INLINE PyObject *peek(const Machine *m, Py_ssize_t from_top) { return PyList_GetItem(m->stack, depth(m) - from_top); }

INLINE int drop(PyObject *list, Py_ssize_t count) {
    Py_ssize_t size = PyList_Size(list);
    return count && PyList_SetSlice(list, size - count, size, NULL) < 0 ? FAILED : TAKEN;
}

/* Puts a new reference, or NULL after an error, in place of the top `count` items. */
static int replace(Machine *m, Py_ssize_t count, PyObject *value) {
    if (!value) return FAILED;
    if (count) return PyList_SetItem(m->stack, depth(m) - count, value) < 0 ? FAILED : drop(m->stack, count - 1);
    int status = PyList_Append(m->stack, value);
    Py_DECREF(value);
    return status < 0 ? FAILED : TAKEN;
}

INLINE uint32_t operand(const Machine *m, int width) {
    uint32_t value = 0;
    for (int i = 0; i < width; i++) value |= (uint32_t)m->data[m->at + 1 + i] << 8 * i;
    return value;
}

static int put(Machine *m, size_t index) {
    if (!depth(m)) return LEFT_TO_TWIN;
    PyObject *key = PyLong_FromSize_t(index);
    int status = key ? PyDict_SetItem(m->memo, key, peek(m, 1)) : -1;
    Py_XDECREF(key);
    return status < 0 ? FAILED : TAKEN;
}

static int memoize(Machine *m) {
    int is_kept = !m->recalled || (m->memoized < m->recalled_length && m->recalled[m->memoized]);
    int status = is_kept ? put(m, (size_t)m->memoized) : TAKEN;
    m->memoized += status == TAKEN;
    return status;
}

static int get(Machine *m, size_t index) {
    PyObject *key = PyLong_FromSize_t(index);
    if (!key) return FAILED;
    PyObject *value = PyDict_GetItem(m->memo, key);
    Py_DECREF(key);
    return value ? replace(m, 0, Py_NewRef(value)) : LEFT_TO_TWIN;
}

static int mark(Machine *m) {
    PyObject *position = PyLong_FromSsize_t(depth(m));
    int status = position ? PyList_Append(m->marks, position) : -1;
    Py_XDECREF(position);
    return status < 0 ? FAILED : TAKEN;
}

/* How many items lie above the last mark. Negative if there is none, or the stack is shorter. */
static Py_ssize_t marked(const Machine *m) {
    Py_ssize_t marks = PyList_Size(m->marks);
    return marks ? depth(m) - PyLong_AsSsize_t(PyList_GetItem(m->marks, marks - 1)) : -1;
}

static int make_tuple(Machine *m, Py_ssize_t count) {
    if (count < 0 || count > depth(m)) return LEFT_TO_TWIN;
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(peek(m, count - i)));
    return replace(m, count, tuple);
}

static int set_items(Machine *m) {
    Py_ssize_t count = marked(m);
    if (count < 0 || count % 2 || count >= depth(m) || !PyDict_CheckExact(peek(m, count + 1))) return LEFT_TO_TWIN;
    for (Py_ssize_t i = count; i; i -= 2)
        if (!PyUnicode_CheckExact(peek(m, i)) && !is_a(peek(m, i), m->object_type)) return LEFT_TO_TWIN;
    PyObject *target = peek(m, count + 1);
    for (Py_ssize_t i = count; i; i -= 2)
        if (PyDict_SetItem(target, peek(m, i), peek(m, i - 1)) < 0) return FAILED;
    return drop(m->stack, count) == TAKEN ? drop(m->marks, 1) : FAILED;
}

static int text(Machine *m, Py_ssize_t length) {
    if (length > m->length - m->at - 2) return LEFT_TO_TWIN;
    return replace(m, 0, PyUnicode_DecodeUTF8((const char *)m->data + m->at + 2, length, "surrogatepass"));
}

/* Sets `entry` to what a table has under a global's name: borrowed, or NULL. */
static int look_up(const Machine *m, PyObject *table, PyObject *global, PyObject **entry) {
    if (!is_a(global, m->global_type)) return LEFT_TO_TWIN;
    PyObject *name = PyObject_GetAttr(global, m->name);
    if (!name) return FAILED;
    *entry = PyDict_GetItem(table, name);
    Py_DECREF(name);
    return TAKEN;
}

/* A million chunks have few different shapes and offsets, so equal ones become one object. */
static int make_shape(Machine *m, PyObject *args) {
    PyObject *shape = PyTuple_Size(args) == 1 ? PyTuple_GetItem(args, 0) : Py_None;
    if (!PyTuple_CheckExact(shape) || PyTuple_Size(shape) > LONGEST_SHAPE) return LEFT_TO_TWIN;
    for (Py_ssize_t i = 0; i < PyTuple_Size(shape); i++) {
        PyObject *size = PyTuple_GetItem(shape, i);
        int overflowed = 1;
        if (PyLong_CheckExact(size)) PyLong_AsLongLongAndOverflow(size, &overflowed);
        if (overflowed) return LEFT_TO_TWIN;
    }
    PyObject *known = PyDict_GetItem(m->shapes, shape);
    if (!known && PyDict_Size(m->shapes) >= MOST_SHAPES) PyDict_Clear(m->shapes);
    if (!known && PyDict_SetItem(m->shapes, shape, shape) < 0) return FAILED;
    m->objects += 4 + PyTuple_Size(shape) / 8;
    return replace(m, 2, Py_NewRef(known ? known : shape));
}

static int call(Machine *m, PyObject *called) {
    if (depth(m) < 2 || !PyTuple_CheckExact(peek(m, 1))) return LEFT_TO_TWIN;
    PyObject *function = peek(m, 2), *args = peek(m, 1), *builder;
    int status = look_up(m, m->builders, function, &builder);
    if (status != TAKEN) return status;
    if (builder) return builder == m->shape_builder ? make_shape(m, args) : LEFT_TO_TWIN;
    m->objects += 1;
    return replace(m, 2, PyObject_CallFunctionObjArgs(m->object_type, function, args, called, NULL));
}

static int build_record(Machine *m) {
    if (depth(m) < 2 || !PyDict_CheckExact(peek(m, 1)) || !is_a(peek(m, 2), m->object_type)) return LEFT_TO_TWIN;
    PyObject *target = peek(m, 2), *fields = NULL;
    PyObject *cls = PyObject_GetAttr(target, m->cls), *before = cls ? PyObject_GetAttr(target, m->state) : NULL;
    int status = !before ? FAILED : before == Py_None ? look_up(m, m->records, cls, &fields) : LEFT_TO_TWIN;
    Py_XDECREF(cls);
    Py_XDECREF(before);
    if (status != TAKEN) return status;
    if (!fields || !PyTuple_CheckExact(fields)) return LEFT_TO_TWIN;
    PyObject *record = PyTuple_New(PyTuple_Size(fields));
    if (!record) return FAILED;
    for (Py_ssize_t i = 0; i < PyTuple_Size(fields); i++) {
        PyObject *value = PyDict_GetItem(peek(m, 1), PyTuple_GetItem(fields, i));
        PyTuple_SetItem(record, i, Py_NewRef(value ? value : Py_None));
    }
    status = PyObject_SetAttr(target, m->state, record);
    Py_DECREF(record);
    m->objects += 2;
    return status < 0 ? FAILED : drop(m->stack, 1);
}

/* Takes the step at `m->at`, and sets `width` to the length of its operand. */
static int take_step(Machine *m, Py_ssize_t *width) {
    int status;
    switch (m->data[m->at]) {
    case 0x94: return memoize(m);
    case 'q': return *width = 1, put(m, operand(m, 1));
    case 'r': return *width = 4, put(m, operand(m, 4));
    case 'h': return *width = 1, get(m, operand(m, 1));
    case 'j': return *width = 4, get(m, operand(m, 4));
    case 'K': return *width = 1, replace(m, 0, PyLong_FromLong(operand(m, 1)));
    case 'M': return *width = 2, replace(m, 0, PyLong_FromLong(operand(m, 2)));
    case 'J': return *width = 4, replace(m, 0, PyLong_FromLong((int32_t)operand(m, 4)));
    case 0x8c: return *width = 1 + operand(m, 1), text(m, operand(m, 1));
    case 'N': return replace(m, 0, Py_NewRef(Py_None));
    case 0x88: return replace(m, 0, Py_NewRef(Py_True));
    case 0x89: return replace(m, 0, Py_NewRef(Py_False));
    case '}': return replace(m, 0, PyDict_New());
    case '(': return mark(m);
    case ')': return make_tuple(m, 0);
    case 0x85: return make_tuple(m, 1);
    case 0x86: return make_tuple(m, 2);
    case 0x87: return make_tuple(m, 3);
    case 't': return (status = make_tuple(m, marked(m))) == TAKEN ? drop(m->marks, 1) : status;
    case 'u': return set_items(m);
    case 'R': return call(m, Py_True);
    case 0x81: return call(m, Py_False);
    case 'b': return build_record(m);
    default: return LEFT_TO_TWIN;
    }
}

PyObject *samerun_pickle_steps(PyObject *module, PyObject *args) {
    Machine m = {0};
    Py_ssize_t last, most, steps = 0;
    if (!PyArg_ParseTuple(args, "(O!O!O!O!O!OOOO!UUUz#)y#nnnn", &PyList_Type, &m.stack, &PyList_Type, &m.marks,
                          &PyDict_Type, &m.memo, &PyDict_Type, &m.builders, &PyDict_Type, &m.records, &m.global_type,
                          &m.object_type, &m.shape_builder, &PyDict_Type, &m.shapes, &m.name, &m.cls, &m.state,
                          &m.recalled, &m.recalled_length, &m.data, &m.length, &m.at, &last, &m.memoized, &most))
        return NULL;
    if (m.at < 0 || m.memoized < 0) return PyErr_Format(PyExc_ValueError, "a position is negative");
    for (; steps < most && m.at <= last && m.at < m.length - LONGEST_STEP; steps++) {
        Py_ssize_t width = 0;
        int status = take_step(&m, &width);
        if (status == FAILED) return NULL;
        if (status == LEFT_TO_TWIN) break;
        m.at += 1 + width;
    }
    return Py_BuildValue("nnnn", m.at, m.memoized, steps, m.objects);
}
