#include "native.h"

static PyMethodDef methods[] = {
    {"equal", samerun_equal, METH_VARARGS, NULL},
    {"differences", samerun_differences, METH_VARARGS, NULL},
    {"factors", samerun_factors, METH_VARARGS, NULL},
    {"is_rounded", samerun_is_rounded, METH_VARARGS, NULL},
    {"sum_runs", samerun_sum_runs, METH_VARARGS, NULL},
    {"read_ranges", samerun_read_ranges, METH_VARARGS, NULL},
    {"transpose", samerun_transpose, METH_VARARGS, NULL},
    {"pickle_steps", samerun_pickle_steps, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
