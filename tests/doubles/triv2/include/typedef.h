/* Invented layouts and numbers under libnpu-engine's names. variant.h picks one of two sets. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "variant.h"

#if VARIANT == 1

#define MAX_TENSORS 16
typedef enum { NPUCOND_CONN_UNKNOWN, NPUCOND_TRIV2_CONN_SOCIP } dev_type;
typedef enum { NPU_INFER_BLOCKING, NPU_INFER_NON_BLOCKING } npu_infer_mode;
typedef enum { BUFFER_FILE, BUFFER_MAPPED, BUFFER_DMABUF } buffer_types;
typedef enum { DATA_LAYOUT_NHWC, DATA_LAYOUT_NCHW, DATA_LAYOUT_MODEL } data_layout;
typedef enum { DATA_TYPE_QASYMM8, DATA_TYPE_QSYMM16, DATA_TYPE_FLOAT32 } data_type;
typedef enum { NPU_PRIORITY_LOW, NPU_PRIORITY_MID, NPU_PRIORITY_HIGH } npu_priority;

typedef struct {
    void *addr;
    uint64_t size;
    buffer_types type;
    const char *filepath;
} generic_buffer;
typedef struct { uint32_t num_buffers; generic_buffer bufs[MAX_TENSORS]; } generic_buffers;
typedef struct { data_layout layout; data_type type; } tensor_data_info;
typedef struct { uint32_t num_info; tensor_data_info info[MAX_TENSORS]; } tensors_data_info;
typedef struct { uint32_t timeout_ms; npu_priority priority; int notimode; } CONSTRAINT;

#else

#define MAX_TENSORS 5
typedef enum { NPUCOND_CONN_UNKNOWN = 1, NPUCOND_TRIV2_CONN_SOCIP = 0x20002 } dev_type;
typedef enum { NPU_INFER_NON_BLOCKING, NPU_INFER_BLOCKING = 7 } npu_infer_mode;
typedef enum { BUFFER_MAPPED, BUFFER_DMABUF, BUFFER_FILE } buffer_types;
typedef enum { DATA_LAYOUT_MODEL, DATA_LAYOUT_NCHW, DATA_LAYOUT_NHWC } data_layout;
typedef enum { DATA_TYPE_FLOAT32, DATA_TYPE_QSYMM16 = 40, DATA_TYPE_QASYMM8 } data_type;
typedef enum { NPU_PRIORITY_HIGH = 10, NPU_PRIORITY_MID, NPU_PRIORITY_LOW } npu_priority;

typedef struct {
    buffer_types type;
    char reserved[13];
    uint64_t size;
    union {
        struct { int dmabuf; void *addr; };
        const char *filepath;
    };
} generic_buffer;
typedef struct { generic_buffer bufs[MAX_TENSORS]; uint8_t num_buffers; } generic_buffers;
typedef struct { data_type type; double reserved; data_layout layout; } tensor_data_info;
typedef struct { tensor_data_info info[MAX_TENSORS]; uint16_t num_info; } tensors_data_info;
typedef struct { char reserved[24]; npu_priority priority; uint64_t timeout_ms; } CONSTRAINT;

#endif

typedef generic_buffers input_buffers;
typedef generic_buffers output_buffers;
