/* A double of libcapi-ml-inference-single, with its traps. EXTENDED is 1 for the ABI from Tizen 8.0.
 * It takes a model's tensors from the file that it is given, and computes stand_in.h's formula.
 *
 * DOUBLE_FILTERS: a bit for each installed ml_nnfw_type_e. DOUBLE_NEON: CPU_NEON is listed (1) and
 * also works (2). DOUBLE_OUTPUT_TYPE, DOUBLE_OUTPUT_SIZE: misreport the first output's type, or its
 * innermost size. DOUBLE_ONE_FILLED: report as release 1.8.3. DOUBLE_SLEEP_US: a run's length.
 * DOUBLE_XNNPACK_FAILS: a model does not open with XNNPACK.
 *
 * As in the real library, the TFLite filter uses XNNPACK only when asked, and writes no output that
 * is a constant or an input, nor (before Tizen 8.0) the first of one that is listed twice. The nnfw
 * filter keeps -1 as an output's size, and dies when it then resizes. */

#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>

#include "stand_in.h"

enum { INVALID = -22, PIPE = -86, NOT_SUPPORTED = -1073741822 };
enum { TFLITE = 2, NNFW = 4, VIVANTE = 7, ARMNN = 9, TRIX = 14 };
enum { CPU = 0x1000, NEON = 0x1100, GPU = 0x2000, NPU_SR = 0x13000 };
enum { RANK = EXTENDED ? 16 : 4, TENSORS = EXTENDED ? 256 : 16 };

struct info { int tag, extended; unsigned count; struct tensor tensors[256]; };
struct data { int tag; unsigned count; size_t sizes[256]; void *memory[256]; };
struct single { int tag, nnfw, running; struct model model; };

static const char *message;

#define ENTER()                                                                            \
    record("%s", __func__);                                                                \
    if (fault(__func__, 0))                                                                \
        return message = "an injected\nfault", fault(__func__, 0);

/* A handle of the wrong kind, or a dead one, ends the process. */
static void *checked(void *handle, int tag)
{
    if (*(int *)handle != tag)
        abort();
    return handle;
}

static void *make(size_t size, int tag, const char *kind)
{
    int *handle = calloc(1, size);
    *handle = tag;
    record("+\t%s", kind);
    return handle;
}

static int destroy(void *handle, int tag, const char *kind)
{
    *(volatile int *)checked(handle, tag) = 0;
    record("-\t%s", kind);
    free(handle);
    return 0;
}

const char *ml_error(void)
{
    const char *text = message;
    message = NULL;
    return text;
}

void g_free(void *text)
{
    if (text)
        record("-\tname");
    free(text);
}

int ml_tensors_info_create(struct info **info)
{
    ENTER()
    *info = make(sizeof **info, 'I', "info");
    return 0;
}

#if EXTENDED
int ml_tensors_info_create_extended(struct info **info)
{
    ENTER()
    *info = make(sizeof **info, 'I', "info");
    (*info)->extended = 1;
    return 0;
}
#endif

int ml_tensors_info_destroy(void *info) { return destroy(info, 'I', "info"); }

static struct tensor *nth(struct info *info, unsigned index)
{
    if (index >= ((struct info *)checked(info, 'I'))->count)
        abort();
    return info->tensors + index;
}

int ml_tensors_info_set_count(struct info *info, unsigned count)
{
    ENTER()
    info->count = count;
    return count < 1 || count > TENSORS ? INVALID : 0;
}

int ml_tensors_info_get_count(struct info *info, unsigned *count)
{
    ENTER()
    *count = info->count;
    return 0;
}

int ml_tensors_info_get_tensor_name(struct info *info, unsigned index, char **name)
{
    ENTER()
    *name = *nth(info, index)->name ? strdup(nth(info, index)->name) : NULL;
    if (*name)
        record("+\tname");
    return 0;
}

int ml_tensors_info_set_tensor_type(struct info *info, unsigned index, int type)
{
    ENTER()
    nth(info, index)->type = type;
    return type < TYPE_COUNT ? 0 : NOT_SUPPORTED;
}

int ml_tensors_info_get_tensor_type(struct info *info, unsigned index, int *type)
{
    ENTER()
    *type = nth(info, index)->type;
    return 0;
}

int ml_tensors_info_set_tensor_dimension(struct info *info, unsigned index, const unsigned *sizes)
{
    ENTER()
    record("dimension\t%u %u %u %u %u", sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]);
    struct tensor *tensor = nth(info, index);
    int slots = info->extended ? 16 : 4, rank = 0;
    while (rank < slots && sizes[rank])
        rank++;
    for (int slot = rank; slot < slots; slot++)
        if (sizes[slot] || !EXTENDED)
            return INVALID;
    tensor->rank = rank;
    for (int axis = 0; axis < rank; axis++)
        tensor->shape[axis] = sizes[rank - 1 - axis];
    return 0;
}

int ml_tensors_info_get_tensor_dimension(struct info *info, unsigned index, unsigned *sizes)
{
    ENTER()
    const struct tensor *tensor = nth(info, index);
    int filled = setting("DOUBLE_ONE_FILLED", 0);
    for (int slot = 0; slot < (filled ? 16 : RANK); slot++)
        sizes[slot] = slot < tensor->rank ? tensor->shape[tensor->rank - 1 - slot]
                                          : filled || !EXTENDED || !slot;
    return 0;
}

int ml_tensors_data_create(struct info *info, struct data **out)
{
    ENTER()
    struct data *data = *out = make(sizeof *data, 'D', "data");
    data->count = info->count;
    for (unsigned i = 0; i < info->count; i++)
        data->memory[i] = calloc(1, data->sizes[i] = bytes(nth(info, i)));
    return 0;
}

int ml_tensors_data_destroy(struct data *data)
{
    for (unsigned i = 0; i < ((struct data *)checked(data, 'D'))->count; i++) {
        explicit_bzero(data->memory[i], data->sizes[i]);
        free(data->memory[i]);
    }
    return destroy(data, 'D', "data");
}

int ml_tensors_data_get_tensor_data(struct data *data, unsigned index, void **memory, size_t *size)
{
    ENTER()
    if (setting("DOUBLE_NO_DATA", 0))
        return message = "The parameter, data, is NULL.", -22;
    *memory = ((struct data *)checked(data, 'D'))->memory[index];
    *size = data->sizes[index];
    return 0;
}

static bool listed(int nnfw, int hw)
{
    if (!(setting("DOUBLE_FILTERS", -1) >> nnfw & 1))
        return false;
    if (hw <= 1 || nnfw == VIVANTE || nnfw == TRIX)
        return hw <= 1 || (nnfw == TRIX && hw == NPU_SR);
    return hw == CPU || hw == GPU || (hw == NEON && setting("DOUBLE_NEON", 0));
}

int ml_check_nnfw_availability(int nnfw, int hw, bool *available)
{
    ENTER()
    if (!(*available = listed(nnfw, hw)))
        message = "that hardware is not listed";
    return 0;
}

/* Just enough of FlatBuffers for the tensors of a .tflite or .circle file's first graph. */
static const char *follow(const char *at) { return at ? at + *(uint32_t *)at : NULL; }
static const char *item(const char *vector, int index) { return vector + 4 + 4 * index; }
static int number(const char *at) { return at ? *(int32_t *)at : 0; }

static const char *field(const char *table, int index)
{
    const uint16_t *offsets = (const uint16_t *)(table - number(table));
    return 4 + 2 * index < offsets[0] && offsets[2 + index] ? table + offsets[2 + index] : NULL;
}

static bool lists(const char *vector, int from, int index)
{
    for (int i = from; i < number(vector); i++)
        if (number(item(vector, i)) == index)
            return true;
    return false;
}

/* What a filter gets wrong about the graph's output at this position. */
static void spoil(struct tensor *tensor, const char *file, const char *graph, int position, bool onert)
{
    const char *outputs = follow(field(graph, 2));
    int index = number(item(outputs, position));
    const char *source = follow(item(follow(field(graph, 0)), index));
    const char *buffer = follow(item(follow(field(follow(file), 4)), number(field(source, 2))));
    const char *signature = follow(field(source, 7));
    for (int axis = 0; onert && axis < number(signature); axis++)
        tensor->shape[axis] = number(item(signature, axis));
    tensor->unwritten = !onert && (number(follow(field(buffer, 0)))
                                   || lists(follow(field(graph, 1)), 0, index)
                                   || (!EXTENDED && lists(outputs, position + 1, index)));
}

static int read_flatbuffer(const char *path, struct model *model, const char *magic, bool onert)
{
    static const int types[] = {TYPE_float32, -1, TYPE_int32, TYPE_uint8, TYPE_int64, -1, -1,
                                TYPE_int16, -1, TYPE_int8, TYPE_float64};
    FILE *file = fopen(path, "rb");
    if (!file)
        return 0;
    char *content = calloc(1, 1 << 22);
    int sound = fread(content, 1, 1 << 22, file) > 8 && !memcmp(content + 4, magic, 4);
    fclose(file);
    for (int side = 0; sound && side < 2; side++) {
        const char *graph = follow(item(follow(field(follow(content), 2)), 0));
        const char *indices = follow(field(graph, 1 + side));
        model->count[side] = number(indices);
        for (int i = 0; sound && i < model->count[side]; i++) {
            const char *source = follow(item(follow(field(graph, 0)), number(item(indices, i))));
            const char *shape = follow(field(source, 0)), *type = field(source, 1);
            struct tensor *tensor = &model->tensors[side][i];
            tensor->type = types[type ? *type : 0];
            tensor->rank = number(shape);
            for (int axis = 0; axis < tensor->rank; axis++)
                tensor->shape[axis] = number(item(shape, axis));
            sound = tensor->type >= 0;
            if (side)
                spoil(tensor, content, graph, i, onert);
        }
    }
    free(content);
    return sound;
}

static int read_nnpackage(const char *directory, struct model *model)
{
    char path[2048], manifest[512] = "", name[64], type[16];
    snprintf(path, sizeof path, "%s/metadata/MANIFEST", directory);
    FILE *file = fopen(path, "r");
    if (!file || !fread(manifest, 1, sizeof manifest - 1, file) || fclose(file))
        return 0;
    record("manifest\t%s", manifest);
    sscanf(strstr(manifest, "\"models\""), "%*[^[][ \"%63[^\"]", name);
    sscanf(strstr(manifest, "\"model-types\""), "%*[^[][ \"%15[^\"]", type);
    snprintf(path, sizeof path, "%s/%s", directory, name);
    return read_flatbuffer(path, model, strcmp(type, "circle") ? "TFL3" : "CIR0", true);
}

static int read_network(const char *paths, struct model *model)
{
    char network[1024], code[1024];
    if (sscanf(paths, "%1023[^,],%1023s", network, code) != 2 || !strstr(code, ".so"))
        return 0;
    void *library = dlopen(code, RTLD_NOW);
    return library && dlsym(library, "vnn_CreateNeuralNetwork") && read_text_model(network, model);
}

static void adopt(struct model *model, int side, const struct info *info)
{
    model->count[side] = info->count;
    memcpy(model->tensors[side], info->tensors, sizeof info->tensors);
}

int ml_single_open_full(struct single **out, const char *paths, struct info *inputs,
                        struct info *outputs, int nnfw, int hw, const char *custom)
{
    ENTER()
    record("open\t%s\t%d\t%#x\t%s", paths, nnfw, hw, custom ? custom : "");
    if (!listed(nnfw, hw))
        return NOT_SUPPORTED;
    if (nnfw == TRIX && !(inputs && outputs))
        return INVALID;
    struct single *single = make(sizeof *single, 'H', "handle");
    struct model *model = &single->model;
    int sound = nnfw == NNFW ? read_nnpackage(paths, model)
              : nnfw == VIVANTE ? read_network(paths, model)
              : nnfw == TRIX ? strstr(paths, ".tvn") && read_text_model(paths, model)
              : strstr(paths, ".tflite") && read_flatbuffer(paths, model, "TFL3", false);
    if (nnfw == TFLITE && custom && strstr(custom, "Delegate:XNNPACK")) {
        record("xnnpack");
        sound &= !setting("DOUBLE_XNNPACK_FAILS", 0);
    }
    if (!sound || (nnfw == ARMNN && (hw == GPU || (hw == NEON && setting("DOUBLE_NEON", 0) < 2)))) {
        destroy(single, 'H', "handle");
        return message = "an unrelated message from the clean-up", PIPE;
    }
    if (nnfw == TRIX)
        adopt(model, 0, inputs), adopt(model, 1, outputs);
    for (int side = 0; side < 2 && nnfw != NNFW && nnfw != VIVANTE; side++)
        for (int i = 0; i < model->count[side]; i++)
            strcpy(model->tensors[side][i].name, "256");
    struct tensor *first = model->tensors[1];
    first->type = setting("DOUBLE_OUTPUT_TYPE", first->type);
    if (getenv("DOUBLE_OUTPUT_SIZE")) {
        first->rank += !first->rank;
        first->shape[first->rank - 1] = setting("DOUBLE_OUTPUT_SIZE", 0);
    }
    single->nnfw = nnfw;
    *out = single;
    return 0;
}

int ml_single_close(struct single *single)
{
    if (single->running)
        abort();
    return destroy(single, 'H', "handle");
}

static int get_info(struct single *single, int side, struct info **out)
{
    struct info *info = *out = make(sizeof *info, 'I', "info");
    info->count = ((struct single *)checked(single, 'H'))->model.count[side];
    memcpy(info->tensors, single->model.tensors[side], sizeof info->tensors);
    if (side && setting("DOUBLE_UNPREPARED", 0))
        info->count = 0;
    return 0;
}

int ml_single_get_input_info(void *single, struct info **out)
{
    ENTER()
    return get_info(single, 0, out);
}

int ml_single_get_output_info(void *single, struct info **out)
{
    ENTER()
    return get_info(single, 1, out);
}

/* Each output takes the first input's shape. A first dimension of 13 is refused. */
int ml_single_set_input_info(struct single *single, struct info *info)
{
    ENTER()
    const struct tensor *first = nth(info, 0);
    if (single->nnfw == ARMNN)
        return NOT_SUPPORTED;
    if (first->shape[0] == 13)
        return message = "unlucky", INVALID;
    for (int j = 0; j < single->model.count[1]; j++)
        for (int axis = 0; axis < single->model.tensors[1][j].rank; axis++)
            if (single->model.tensors[1][j].shape[axis] == UINT32_MAX)
                raise(SIGTRAP); /* As GLib does, when asked for tens of gigabytes. */
    adopt(&single->model, 0, info);
    for (int j = 0; j < single->model.count[1]; j++) {
        single->model.tensors[1][j].rank = first->rank;
        memcpy(single->model.tensors[1][j].shape, first->shape, sizeof first->shape);
    }
    return 0;
}

int ml_single_set_timeout(void *single, unsigned milliseconds)
{
    ENTER()
    return 0;
}

int ml_single_invoke_fast(struct single *single, struct data *in, struct data *out)
{
    ENTER()
    const struct model *model = &((struct single *)checked(single, 'H'))->model;
    for (int side = 0; side < 2; side++) {
        const struct data *data = checked(side ? out : in, 'D');
        if (data->count != model->count[side])
            return INVALID;
        for (unsigned i = 0; i < data->count; i++)
            if (data->sizes[i] != bytes(&model->tensors[side][i]))
                return INVALID;
    }
    if (__atomic_exchange_n(&single->running, 1, __ATOMIC_SEQ_CST))
        record("overlap");
    if (setting("DOUBLE_SLEEP_US", 0))
        usleep(setting("DOUBLE_SLEEP_US", 0));
    compute(model, in->memory, out->memory);
    __atomic_store_n(&single->running, 0, __ATOMIC_SEQ_CST);
    return 0;
}
