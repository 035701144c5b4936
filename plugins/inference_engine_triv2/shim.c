/* Everything that depends on libnpu-engine's layouts, numbers and prototypes. It is compiled against
 * the device's own headers, and shows Python only the plain types of shim.h. */

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include <typedef.h>
#include <npubinfmt.h>
#include <libnpuhost.h>

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

/* Looked up and not linked, so that the binding depends on the headers alone and two drivers can
 * share a process. The pointers keep the headers' prototypes, against which each call is checked. */
#define FUNCTIONS(each)                                                                    \
    each(getnumNPUdeviceByType) each(getNPUdeviceByType) each(putNPUdevice)                \
    each(getNPUmodel_metadata) each(registerNPUmodel) each(unregisterNPUmodel)             \
    each(unregisterNPUmodel_all) each(setNPU_dataInfo) each(setNPU_constraint) each(runNPU_model)
#define DECLARE(name) __typeof__(&name) name;
#define LOOK_UP(name) if (!(driver->name = dlsym(handle, #name))) return dlerror();

struct ie_driver { FUNCTIONS(DECLARE) };

const char *ie_load(struct ie_driver *driver, const char *library)
{
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return dlerror();
    FUNCTIONS(LOOK_UP)
    return NULL;
}

int ie_count(struct ie_driver *driver)
{
    return driver->getnumNPUdeviceByType(NPUCOND_TRIV2_CONN_SOCIP);
}

int ie_open(struct ie_device *device, int number)
{
    npudev_h handle = NULL;
    int result = device->driver->getNPUdeviceByType(&handle, NPUCOND_TRIV2_CONN_SOCIP, number);
    device->handle = handle;
    return result;
}

void ie_close(struct ie_device *device)
{
    device->driver->putNPUdevice(device->handle);
}

#define READ_SIDE(side, capacity)                                                          \
    model->side##s.count = meta->side##_seg_num;                                           \
    if (model->side##s.count > capacity || model->side##s.count > LENGTH(meta->side##_seg_dims)) \
        model->side##s.count = 0;                                                          \
    for (unsigned i = 0; i < model->side##s.count; i++) {                                  \
        struct ie_tensor *tensor = &model->side##s.tensors[i];                             \
        tensor->rank = LENGTH(meta->side##_seg_dims[i]);                                   \
        for (unsigned axis = 0; axis < tensor->rank; axis++)                               \
            tensor->shape[axis] = meta->side##_seg_dims[i][axis];                          \
        tensor->bits = meta->side##_seg_quant_type[i] == DATA_TYPE_QASYMM8 ? 8             \
                     : meta->side##_seg_quant_type[i] == DATA_TYPE_QSYMM16 ? 16 : 0;       \
        tensor->scale = meta->side##_seg_quant_s[i];                                       \
        tensor->zero_point = meta->side##_seg_quant_z[i];                                  \
    }

#define CAPACITY LENGTH(((input_buffers *)0)->bufs)
_Static_assert(CAPACITY <= LENGTH(((struct ie_side *)0)->tensors), "too many tensors");
_Static_assert(CAPACITY <= LENGTH(((tensors_data_info *)0)->info), "too few descriptions");
_Static_assert(LENGTH(((npubin_meta *)0)->input_seg_dims[0])
               <= LENGTH(((struct ie_tensor *)0)->shape), "too many dimensions");

int ie_describe(struct ie_driver *driver, const char *path, struct ie_model *model)
{
    npubin_meta *meta = driver->getNPUmodel_metadata(path, 0);
    if (!meta)
        return -1;
    model->version = NPUBIN_VERSION(meta->magiccode);
    model->size = meta->size;
    READ_SIDE(input, CAPACITY)
    READ_SIDE(output, CAPACITY)
    free(meta);
    return 0;
}

int ie_register(struct ie_device *device, const char *path, const struct ie_model *model)
{
    generic_buffer file;
    memset(&file, 0, sizeof file);
    file.type = BUFFER_FILE;
    file.filepath = path;
    file.size = model->size;
    return device->driver->registerNPUmodel(device->handle, &file, &device->model_id);
}

void ie_unregister(struct ie_device *device)
{
    if (device->driver->unregisterNPUmodel(device->handle, device->model_id) < 0)
        device->driver->unregisterNPUmodel_all(device->handle);
}

static void describe_data(tensors_data_info *data, const struct ie_side *side)
{
    memset(data, 0, sizeof *data);
    data->num_info = side->count;
    for (unsigned i = 0; i < side->count; i++) {
        data->info[i].layout = DATA_LAYOUT_NHWC;
        data->info[i].type = side->tensors[i].bits == 8 ? DATA_TYPE_QASYMM8 : DATA_TYPE_QSYMM16;
    }
}

int ie_set_layout(struct ie_device *device, const struct ie_model *model)
{
    tensors_data_info inputs, outputs;
    describe_data(&inputs, &model->inputs);
    describe_data(&outputs, &model->outputs);
    return device->driver->setNPU_dataInfo(device->handle, device->model_id, &inputs, &outputs);
}

int ie_constrain(struct ie_device *device, uint32_t timeout_ms, int priority)
{
    npu_constraint constraint;
    memset(&constraint, 0, sizeof constraint);
    constraint.timeout_ms = timeout_ms;
    constraint.priority = priority < 0 ? NPU_PRIORITY_LOW
                        : priority > 0 ? NPU_PRIORITY_HIGH : NPU_PRIORITY_MID;
    return device->driver->setNPU_constraint(device->handle, device->model_id, constraint);
}

#define POINT_AT(buffers, side, arrays)                                                    \
    memset(&buffers, 0, sizeof buffers);                                                   \
    buffers.num_buffers = side.count;                                                      \
    for (unsigned i = 0; i < side.count; i++) {                                            \
        buffers.bufs[i].type = BUFFER_MAPPED;                                              \
        buffers.bufs[i].size = side.tensors[i].bytes;                                      \
        buffers.bufs[i].addr = arrays[i] + sample * side.tensors[i].bytes;                 \
    }

int ie_run(struct ie_device *device, const struct ie_model *model, char **inputs, char **outputs,
           size_t sample)
{
    input_buffers in;
    output_buffers out;
    POINT_AT(in, model->inputs, inputs)
    POINT_AT(out, model->outputs, outputs)
    return device->driver->runNPU_model(device->handle, device->model_id, NPU_INFER_BLOCKING, &in,
                                        &out, NULL, NULL);
}
