/* The calls of libnpu-engine that the double has. */
#pragma once

#include "npubinfmt.h"

typedef void *npudev_h;
typedef void (*npuOutputNotify)(output_buffers *, int, void *);

int getnumNPUdeviceByType(dev_type type);
int getNPUdeviceByType(npudev_h *dev, dev_type type, uint32_t id);
void putNPUdevice(npudev_h dev);
npubin_meta *getNPUmodel_metadata(const char *path, bool extra);
int registerNPUmodel(npudev_h dev, generic_buffer *file, uint32_t *id);
int unregisterNPUmodel(npudev_h dev, uint32_t id);
int unregisterNPUmodel_all(npudev_h dev);
int setNPU_dataInfo(npudev_h dev, uint32_t id, const tensors_data_info *in,
                    const tensors_data_info *out);
int setNPU_constraint(npudev_h dev, uint32_t id, CONSTRAINT constraint);
int runNPU_model(npudev_h dev, uint32_t id, npu_infer_mode mode, const input_buffers *in,
                 output_buffers *out, npuOutputNotify notify, void *data);
