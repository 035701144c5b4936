/* A stand-in for an accelerator's TFLite external delegate. It takes float ADD and MUL, computes
 * them, and appends each call to the file LOG. delegate.py beside it explains the other macros.
 *
 * The structs are the leading fields of TFLite's own, so that it builds without any header. */

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef FAULT
#define FAULT ""
#endif
#ifndef FIRST
#define FIRST -1
#endif
#ifndef BACKENDS
#define BACKENDS ""
#endif
#ifndef CUSTOM
#define CUSTOM ""
#endif
#ifndef WORDS
#define WORDS "the double cannot partition this graph"
#endif
#ifndef FLAGS
#define FLAGS 3
#endif
#ifndef COMPILE_MS
#define COMPILE_MS 0
#endif

enum { OK, ERROR };
enum { ADD = 0, MUL = 18 };
enum { FLOAT32 = 1 };

typedef struct { int size, data[]; } Ints;
typedef struct { int type; float *data; Ints *dims; char params[16]; size_t bytes; char rest[64]; } Tensor;
typedef struct { Ints *inputs, *outputs, *intermediates, *temporaries; void *user_data; int *options; } Node;
typedef struct Context Context;
typedef struct Delegate Delegate;

typedef struct {
    void *(*init)(Context *, const char *, size_t);
    void (*free)(Context *, void *);
    int (*prepare)(Context *, Node *);
    int (*invoke)(Context *, Node *);
    void *profiling_string;
    int32_t builtin_code;
    const char *custom_name;
    int version;
    void *rest[3];
} Registration;

struct Context {
    size_t tensors_size;
    int (*GetExecutionPlan)(Context *, Ints **);
    Tensor *tensors;
    void *impl, *ResizeTensor;
    void (*ReportError)(Context *, const char *, ...);
    void *AddTensors;
    int (*GetNodeAndRegistration)(Context *, int, Node **, Registration **);
    int (*ReplaceNodeSubsets)(Context *, Registration, const Ints *, Delegate *);
};

struct Delegate { void *data; int (*Prepare)(Context *, Delegate *); void *copies[3]; int64_t flags; void *opaque; };
typedef struct { Delegate *delegate; Ints *nodes, *inputs, *outputs; } Partition;

typedef struct { int code, left, right, result; } Step;
typedef struct { int compiled, size; size_t bytes; Step steps[]; } Graph;

static int faulty(const char *name) { return strcmp(FAULT, name) == 0; }

static void record(const char *format, ...) {
    FILE *log = fopen(LOG, "a");
    if (!log) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(log, format, arguments);
    va_end(arguments);
    fputc('\n', log);
    fclose(log);
}

static const char *variable(const char *name) { return getenv(name) ? getenv(name) : ""; }

static int computable(Context *context, Node *node, int code) {
    if ((code != ADD && code != MUL) || (node->options && node->options[0])) return 0;
    size_t bytes = context->tensors[node->outputs->data[0]].bytes;
    Tensor *left = &context->tensors[node->inputs->data[0]];
    Tensor *right = &context->tensors[node->inputs->data[1]];
    return left->type == FLOAT32 && left->bytes == bytes &&
           (right->bytes == bytes || right->bytes == sizeof(float));
}

/* It computes its own custom operator as an ADD. */
static int is_own(Registration *registration) {
    return registration->custom_name && strcmp(registration->custom_name, CUSTOM) == 0;
}

static void *kernel_init(Context *context, const char *buffer, size_t length) {
    const Ints *nodes = ((const Partition *)buffer)->nodes;
    Graph *graph = calloc(1, sizeof(Graph) + nodes->size * sizeof(Step));
    for (int i = 0; i < nodes->size; i++) {
        Node *node;
        Registration *registration;
        context->GetNodeAndRegistration(context, nodes->data[i], &node, &registration);
        int code = is_own(registration) && node->inputs->size == 2 ? ADD : registration->builtin_code;
        if (computable(context, node, code))
            graph->steps[graph->size++] = (Step){code, node->inputs->data[0],
                                                 node->inputs->data[1], node->outputs->data[0]};
    }
    record("init %d", nodes->size);
    return graph;
}

static void kernel_free(Context *context, void *graph) {
    record("free");
    free(graph);
}

/* As NXP's Ethos-U delegate does, it gives Vela's scratch tensors an address, or TFLite would
 * refuse to run. Allocation replaces that of a real input. */
static int kernel_prepare(Context *context, Node *node) {
    static float unused;
    for (int i = 0; *CUSTOM && i < node->inputs->size; i++) {
        Tensor *input = &context->tensors[node->inputs->data[i]];
        if (!input->data) input->data = &unused;
    }
    return OK;
}

/* The worst that a driver's cache could be: it believes any file that it finds under a name that
 * says little of the graph, creates the file before it compiles, and fails where it cannot. */
static int compile(Graph *graph) {
    FILE *file = NULL;
    if (strcmp(variable("VIV_VX_ENABLE_CACHE_GRAPH_BINARY"), "1") == 0 && graph->size) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%d.nb", variable("VIV_VX_CACHE_BINARY_GRAPH_DIR"),
                 graph->steps[0].result);
        if ((file = fopen(path, "rb"))) {
            graph->size = fread(graph->steps, sizeof(Step), graph->size, file);
            fclose(file);
            record("cached");
            return faulty("cached") ? ERROR : OK;
        }
        if (!(file = fopen(path, "wb"))) return ERROR;
    }
    record("compile on %s", strcmp(variable("USE_GPU_INFERENCE"), "1") ? "npu" : "gpu");
    usleep(1000 * COMPILE_MS);
    if (file) {
        fwrite(graph->steps, sizeof(Step), graph->size, file);
        fclose(file);
    }
    return OK;
}

static int kernel_invoke(Context *context, Node *node) {
    Graph *graph = node->user_data;
    if (faulty("exit")) exit(1);
    if (faulty("invoke") || (!graph->compiled && compile(graph) != OK)) {
        context->ReportError(context, "the double cannot run its graph");
        return ERROR;
    }
    graph->compiled = 1;
    record("invoke");
    /* TFLite gives no memory to a tensor that never leaves the partition. */
    float **inner = calloc(context->tensors_size, sizeof(float *));
    for (Step *step = graph->steps; step < graph->steps + graph->size; step++) {
        Tensor *tensors = context->tensors;
        float *left = inner[step->left] ? inner[step->left] : tensors[step->left].data;
        float *right = inner[step->right] ? inner[step->right] : tensors[step->right].data;
        size_t bytes = tensors[step->result].bytes, stride = tensors[step->right].bytes == bytes;
        float *result = inner[step->result] = calloc(1, bytes);
        for (size_t i = 0; left && right && i < bytes / sizeof(float); i++)
            result[i] = step->code == ADD ? left[i] + right[i * stride] : left[i] * right[i * stride];
    }
    for (int i = 0; i < node->outputs->size; i++) {
        int index = node->outputs->data[i];
        Tensor *output = &context->tensors[index];
        if (!graph->bytes) graph->bytes = output->bytes;
        size_t bytes = faulty("one-size") && graph->bytes < output->bytes ? graph->bytes : output->bytes;
        if (inner[index]) memcpy(output->data, inner[index], bytes);
        else memset(output->data, 0, output->bytes);
    }
    for (size_t i = 0; i < context->tensors_size; i++) free(inner[i]);
    free(inner);
    return OK;
}

static int delegate_prepare(Context *context, Delegate *delegate) {
    if (faulty("prepare")) {
        context->ReportError(context, WORDS);
        return ERROR;
    }
    Ints *plan;
    context->GetExecutionPlan(context, &plan);
    Ints *taken = calloc(1 + plan->size, sizeof(int));
    for (int i = 0; i < plan->size; i++) {
        Node *node;
        Registration *registration;
        context->GetNodeAndRegistration(context, plan->data[i], &node, &registration);
        if (*CUSTOM ? is_own(registration)
                    : FIRST >= 0 ? i < FIRST : computable(context, node, registration->builtin_code))
            taken->data[taken->size++] = plan->data[i];
    }
    Registration kernel = {kernel_init, kernel_free, kernel_prepare, kernel_invoke,
                           .custom_name = "Double", .version = 1};
    int status = context->ReplaceNodeSubsets(context, kernel, taken, delegate);
    free(taken);
    return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count,
                                        void (*report_error)(const char *)) {
    const char *refusal = faulty("create") ? "the double found no device" : NULL;
    for (size_t i = 0; i < count; i++) {
        record("option %s=%s", keys[i], values[i]);
        if (strcmp(keys[i], "backends") == 0 && !strstr(BACKENDS, values[i]))
            refusal = "the double has no such backend";
    }
    if (refusal) report_error(refusal);
    if (refusal || faulty("silent")) return NULL;
    Delegate *delegate = calloc(1, sizeof(Delegate));
    delegate->Prepare = delegate_prepare;
    delegate->flags = FLAGS;
    record("create");
    return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) {
    if (delegate) record("destroy");
    free(delegate);
}
