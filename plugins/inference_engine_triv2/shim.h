/* What Python sees of shim.c. cffi reads this file too, so it has no preprocessor lines. */

struct ie_driver;

struct ie_device {
    struct ie_driver *driver;
    void *handle;
    uint32_t model_id;
};

struct ie_tensor {
    unsigned rank;
    uint64_t shape[8];
    int bits; /* 8 for QASYMM8, 16 for QSYMM16, 0 for any other type */
    double scale;
    int64_t zero_point;
    size_t bytes; /* of one sample; the caller sets it */
};

struct ie_side {
    unsigned count; /* 0 where the file claims more than the driver can take */
    struct ie_tensor tensors[256];
};

struct ie_model {
    int version;
    uint64_t size;
    struct ie_side inputs, outputs;
};

const char *ie_load(struct ie_driver *driver, const char *library);
int ie_count(struct ie_driver *driver);
int ie_open(struct ie_device *device, int number);
void ie_close(struct ie_device *device);
int ie_describe(struct ie_driver *driver, const char *path, struct ie_model *model);
int ie_register(struct ie_device *device, const char *path, const struct ie_model *model);
void ie_unregister(struct ie_device *device);
int ie_set_layout(struct ie_device *device, const struct ie_model *model);
int ie_constrain(struct ie_device *device, uint32_t timeout_ms, int priority);
int ie_run(struct ie_device *device, const struct ie_model *model, char **inputs, char **outputs,
           size_t sample);
