/* Reading many ranges of a file with few system calls and no GIL. ranges.py documents the table. */
#include "native.h"
#include <errno.h>
#include <sys/uio.h>

/* Copying a gap of this many bytes costs about what one more call does. */
enum { WIDEST_GAP = 2048, MOST_VECTORS = 1024, END_OF_FILE = -1 };

typedef struct {
    int64_t offset, length, place;
} Row;

INLINE Row row_at(const char *table, Py_ssize_t index) {
    Row row;
    memcpy(&row, table + index * (Py_ssize_t)sizeof row, sizeof row);
    return row;
}

/* Returns 0, END_OF_FILE or an errno. */
static int fill(int descriptor, struct iovec *vectors, int count, int64_t offset) {
    while (count) {
        ssize_t got = preadv(descriptor, vectors, count, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got ? errno : END_OF_FILE;
        offset += got;
        for (; count && (size_t)got >= vectors->iov_len; vectors++, count--) got -= (ssize_t)vectors->iov_len;
        if (count) {
            vectors->iov_base = (char *)vectors->iov_base + got;
            vectors->iov_len -= (size_t)got;
        }
    }
    return 0;
}

static int read_ranges(int descriptor, const char *table, Py_ssize_t rows, char *buffer) {
    struct iovec vectors[MOST_VECTORS];
    char discarded[WIDEST_GAP];
    int64_t start = 0, end = 0, next_place = 0;
    int count = 0;
    for (Py_ssize_t index = 0; index < rows; index++) {
        Row row = row_at(table, index);
        if (!row.length) continue;
        int64_t gap = row.offset - end;
        if (count && (gap < 0 || gap > WIDEST_GAP || count + 2 > MOST_VECTORS)) {
            int status = fill(descriptor, vectors, count, start);
            if (status) return status;
            count = 0;
        }
        if (!count) start = row.offset;
        if (count && !gap && row.place == next_place) {
            vectors[count - 1].iov_len += (size_t)row.length;
        } else {
            if (count && gap) vectors[count++] = (struct iovec){discarded, (size_t)gap};
            vectors[count++] = (struct iovec){buffer + row.place, (size_t)row.length};
        }
        end = row.offset + row.length;
        next_place = row.place + row.length;
    }
    return fill(descriptor, vectors, count, start);
}

static int fits(const Py_buffer *table, Py_ssize_t room) {
    if (table->len % (Py_ssize_t)sizeof(Row)) return 0;
    for (Py_ssize_t index = 0; index < table->len / (Py_ssize_t)sizeof(Row); index++) {
        Row row = row_at(table->buf, index);
        if (row.offset < 0 || row.length < 0 || row.place < 0) return 0;
        if (row.length > room - row.place || row.length > INT64_MAX - row.offset) return 0;
    }
    return 1;
}

PyObject *samerun_read_ranges(PyObject *module, PyObject *args) {
    Py_buffer table, buffer;
    int descriptor, status;
    if (!PyArg_ParseTuple(args, "iy*w*", &descriptor, &table, &buffer)) return NULL;
    if (!fits(&table, buffer.len)) {
        return releasing(&table, &buffer, PyErr_Format(PyExc_ValueError, "a range lies outside the buffer"));
    }
    Py_BEGIN_ALLOW_THREADS
    status = read_ranges(descriptor, table.buf, table.len / (Py_ssize_t)sizeof(Row), buffer.buf);
    Py_END_ALLOW_THREADS
    if (status <= 0) return releasing(&table, &buffer, PyBool_FromLong(status != END_OF_FILE));
    errno = status;
    return releasing(&table, &buffer, PyErr_SetFromErrno(PyExc_OSError));
}
