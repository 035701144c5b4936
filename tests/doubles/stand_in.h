/* What the TRIV2 and ML API doubles share: settings, a record of calls, a text model, one formula.
 * They are steered through the environment, which reaches a worker too. */

#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline long setting(const char *name, long otherwise)
{
    const char *text = getenv(name);
    return text ? atol(text) : otherwise;
}

/* One line a call: the thread, then tab-separated words. One write keeps lines whole. */
static inline void record(const char *format, ...)
{
    const char *path = getenv("DOUBLE_LOG");
    if (!path)
        return;
    char line[4096];
    int length = sprintf(line, "%ld\t", syscall(SYS_gettid));
    va_list arguments;
    va_start(arguments, format);
    length += vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    va_end(arguments);
    line[length++] = '\n';
    int log = open(path, O_WRONLY | O_APPEND | O_CREAT, 0666);
    if (write(log, line, length) != length)
        abort();
    close(log);
}

/* DOUBLE_FAIL is "FUNCTION CODE [WHERE]". This is that code, or 0 where the call is to work. */
static inline int fault(const char *function, int where)
{
    char name[64];
    int code, only = where;
    const char *text = getenv("DOUBLE_FAIL");
    if (!text || sscanf(text, "%63s %d %d", name, &code, &only) < 2)
        return 0;
    return !strcmp(name, function) && only == where ? code : 0;
}

/* In the order of the ML API's type numbers. */
#define TYPES(each)                                                                        \
    each(0, int32, int32_t) each(1, uint32, uint32_t) each(2, int16, int16_t)              \
    each(3, uint16, uint16_t) each(4, int8, int8_t) each(5, uint8, uint8_t)                \
    each(6, float64, double) each(7, float32, float) each(8, int64, int64_t)               \
    each(9, uint64, uint64_t)
#define NAMED(number, name, type) TYPE_##name = number,
enum { TYPES(NAMED) TYPE_COUNT };

struct tensor {
    int type, rank, zero_point, unwritten;
    uint32_t shape[16]; /* outermost first */
    float scale;
    char name[32];
};

struct model {
    int version, count[2]; /* inputs, then outputs */
    long size;
    struct tensor tensors[2][256];
};

static inline size_t elements(const struct tensor *tensor)
{
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

static inline size_t bytes(const struct tensor *tensor)
{
#define SIZE(number, name, type) sizeof(type),
    static const size_t sizes[] = {TYPES(SIZE)};
    return elements(tensor) * sizes[tensor->type];
}

/* Reads what write_model in stand_in.py wrote. Returns 0 for anything else. */
static inline int read_text_model(const char *path, struct model *model)
{
    FILE *file = fopen(path, "r");
    if (!file)
        return 0;
    int sound = fscanf(file, "MODEL %d %ld %d %d", &model->version, &model->size, model->count,
                       model->count + 1) == 4;
    for (int side = 0; side < 2; side++)
        for (int i = 0; sound && i < model->count[side]; i++) {
            struct tensor *t = &model->tensors[side][i];
            sound = fscanf(file, "%31s %d %f %d %d", t->name, &t->type, &t->scale, &t->zero_point,
                           &t->rank) == 5;
            for (int axis = 0; sound && axis < t->rank; axis++)
                sound = fscanf(file, "%u", t->shape + axis) == 1;
        }
    fclose(file);
    return sound;
}

/* Output j is (j + 2) * the sum of the inputs + 1, each input repeated to the output's length. */
static inline void compute(const struct model *model, void **inputs, void **outputs)
{
#define LOAD(number, name, type) case number: sum += ((type *)inputs[i])[at]; break;
#define STORE(number, name, type) case number: ((type *)outputs[j])[k] = value; break;
    for (int j = 0; j < model->count[1]; j++)
        for (size_t k = 0; !model->tensors[1][j].unwritten && k < elements(&model->tensors[1][j]); k++) {
            double sum = 0;
            for (int i = 0; i < model->count[0]; i++) {
                size_t at = k % elements(&model->tensors[0][i]);
                switch (model->tensors[0][i].type) { TYPES(LOAD) }
            }
            double value = (j + 2) * sum + 1;
            switch (model->tensors[1][j].type) { TYPES(STORE) }
        }
}
