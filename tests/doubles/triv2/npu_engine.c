/* A double of libnpu-engine. It refuses any call with a wrong number or layout.
 *
 * DOUBLE_DEVICES: how many there are (2). DOUBLE_SLEEP_US: how long a run takes.
 * DOUBLE_DEAF: ignore the deadline. DOUBLE_LATE_CODE: what a missed deadline returns.
 * DOUBLE_EXCLUSIVE: a lock file. While one process has a device open, others get EBUSY. */

#include <errno.h>
#include <libnpuhost.h>
#include <pthread.h>

#include "../stand_in.h"

#define ENTER(where, format, ...)                                                          \
    record("%s\t" format, __func__, __VA_ARGS__);                                          \
    if (fault(__func__, where))                                                            \
        return fault(__func__, where);

struct device {
    int number, registered, described, running;
    long timeout_ms;
    struct model model;
};

static uint32_t model_id(const struct device *device) { return 100 + 7 * device->number; }

static int holds(const struct device *device, uint32_t id)
{
    return device->registered && id == model_id(device);
}

static data_type type_of(const struct tensor *tensor)
{
    return tensor->type == TYPE_uint8 ? DATA_TYPE_QASYMM8
         : tensor->type == TYPE_int16 ? DATA_TYPE_QSYMM16 : DATA_TYPE_FLOAT32;
}

/* Counts this process's open devices. Returns 0 where another process has any. */
static int claim(int change)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static int devices, lock = -1;
    const char *path = getenv("DOUBLE_EXCLUSIVE");
    int admitted = 1;
    pthread_mutex_lock(&mutex);
    if (change > 0 && path && lock < 0)
        admitted = !lockf(lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666), F_TLOCK, 0);
    if (!(devices += admitted * change) && lock >= 0)
        close(lock), lock = -1;
    pthread_mutex_unlock(&mutex);
    return admitted;
}

int getnumNPUdeviceByType(dev_type type)
{
    ENTER(0, "%d", type)
    return type == NPUCOND_TRIV2_CONN_SOCIP ? setting("DOUBLE_DEVICES", 2) : 0;
}

int getNPUdeviceByType(npudev_h *dev, dev_type type, uint32_t id)
{
    ENTER(id, "%u", id)
    if (type != NPUCOND_TRIV2_CONN_SOCIP || id >= setting("DOUBLE_DEVICES", 2))
        return -ENODEV;
    if (!claim(1))
        return -EBUSY;
    struct device *device = *dev = calloc(1, sizeof *device);
    device->number = id;
    device->timeout_ms = 3000;
    record("+\tdevice");
    return 0;
}

void putNPUdevice(npudev_h dev)
{
    struct device *device = dev;
    record("%s\t%d", __func__, device->number);
    if (device->running)
        abort();
    record("-\tdevice");
    free(device);
    claim(-1);
}

#define FILL(side, index)                                                                  \
    meta->side##_seg_num = model.count[index];                                             \
    for (int i = 0; i < model.count[index] && i < MAX_TENSORS; i++) {                      \
        const struct tensor *tensor = &model.tensors[index][i];                            \
        for (int axis = 0; axis < 4; axis++)                                               \
            meta->side##_seg_dims[i][axis] = tensor->shape[axis];                          \
        meta->side##_seg_quant_type[i] = type_of(tensor);                                  \
        meta->side##_seg_quant_s[i] = tensor->scale;                                       \
        meta->side##_seg_quant_z[i] = tensor->zero_point;                                  \
    }

npubin_meta *getNPUmodel_metadata(const char *path, bool extra)
{
    struct model model;
    record("%s\t%s", __func__, path);
    if (fault(__func__, 0) || extra || !read_text_model(path, &model))
        return NULL;
    npubin_meta *meta = calloc(1, sizeof *meta);
    meta->magiccode = MAGIC(model.version);
    meta->size = model.size ? model.size : 9;
    FILL(input, 0)
    FILL(output, 1)
    return meta;
}

int registerNPUmodel(npudev_h dev, generic_buffer *file, uint32_t *id)
{
    struct device *device = dev;
    ENTER(device->number, "%d", device->number)
    if (file->type != BUFFER_FILE || !read_text_model(file->filepath, &device->model)
        || file->size != (device->model.size ? device->model.size : 9))
        return -EINVAL;
    device->registered = 1;
    *id = model_id(device);
    record("+\tmodel");
    return 0;
}

static int forget(struct device *device)
{
    if (device->running)
        abort();
    if (device->registered)
        record("-\tmodel");
    return device->registered = 0;
}

int unregisterNPUmodel(npudev_h dev, uint32_t id)
{
    struct device *device = dev;
    ENTER(device->number, "%d", device->number)
    return holds(device, id) ? forget(device) : -ENOENT;
}

int unregisterNPUmodel_all(npudev_h dev)
{
    struct device *device = dev;
    ENTER(device->number, "%d", device->number)
    return forget(device);
}

int setNPU_dataInfo(npudev_h dev, uint32_t id, const tensors_data_info *in,
                    const tensors_data_info *out)
{
    struct device *device = dev;
    ENTER(device->number, "%d", device->number)
    for (int side = 0; side < 2; side++) {
        const tensors_data_info *data = side ? out : in;
        if (!holds(device, id) || data->num_info != device->model.count[side])
            return -EINVAL;
        for (int i = 0; i < data->num_info; i++)
            if (data->info[i].layout != DATA_LAYOUT_NHWC
                || data->info[i].type != type_of(&device->model.tensors[side][i]))
                return -EINVAL;
    }
    device->described = 1;
    return 0;
}

int setNPU_constraint(npudev_h dev, uint32_t id, CONSTRAINT constraint)
{
    struct device *device = dev;
    const char *priority = constraint.priority == NPU_PRIORITY_LOW ? "low"
                         : constraint.priority == NPU_PRIORITY_MID ? "mid"
                         : constraint.priority == NPU_PRIORITY_HIGH ? "high" : "?";
    ENTER(device->number, "%d\t%ld\t%s", device->number, (long)constraint.timeout_ms, priority)
    device->timeout_ms = constraint.timeout_ms;
    return holds(device, id) ? 0 : -ENOENT;
}

int runNPU_model(npudev_h dev, uint32_t id, npu_infer_mode mode, const input_buffers *in,
                 output_buffers *out, npuOutputNotify notify, void *data)
{
    struct device *device = dev;
    void *addresses[2][MAX_TENSORS] = {{0}};
    if (!holds(device, id) || !device->described || mode != NPU_INFER_BLOCKING || notify || data)
        return -EINVAL;
    for (int side = 0; side < 2; side++) {
        const generic_buffers *buffers = side ? out : in;
        if (buffers->num_buffers != device->model.count[side])
            return -EINVAL;
        for (int i = 0; i < buffers->num_buffers; i++) {
            if (buffers->bufs[i].type != BUFFER_MAPPED
                || buffers->bufs[i].size != bytes(&device->model.tensors[side][i]))
                return -EINVAL;
            addresses[side][i] = buffers->bufs[i].addr;
        }
    }
    ENTER(*(uint8_t *)addresses[0][0], "%d\t%p\t%p", device->number, addresses[0][0],
          addresses[1][0])
    if (__atomic_exchange_n(&device->running, 1, __ATOMIC_SEQ_CST))
        abort();
    long needed = setting("DOUBLE_SLEEP_US", 0), allowed = device->timeout_ms * 1000;
    int late = needed > allowed && !setting("DOUBLE_DEAF", 0);
    if (needed)
        usleep(late ? allowed : needed);
    if (!late)
        compute(&device->model, addresses[0], addresses[1]);
    record("finished\t%d", device->number);
    __atomic_store_n(&device->running, 0, __ATOMIC_SEQ_CST);
    return late ? setting("DOUBLE_LATE_CODE", -ECANCELED) : 41; /* Success need not be 0. */
}
