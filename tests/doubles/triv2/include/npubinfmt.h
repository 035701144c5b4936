/* Invented layouts under libnpu-engine's names. */
#pragma once

#include "typedef.h"

#if VARIANT == 1

#define MAGIC(version) (0x1100u | (version))
#define NPUBIN_VERSION(magiccode) ((magiccode) & 0xff)
#define SIDE(side)                                                                         \
    uint32_t side##_seg_num, side##_seg_dims[MAX_TENSORS][4];                              \
    data_type side##_seg_quant_type[MAX_TENSORS];                                          \
    float side##_seg_quant_s[MAX_TENSORS];                                                 \
    int32_t side##_seg_quant_z[MAX_TENSORS];
typedef struct { uint64_t magiccode, size; SIDE(input) SIDE(output) } npubin_meta;

#else

#define MAGIC(version) ((uint64_t)(version) << 40 | 0x77)
#define NPUBIN_VERSION(magiccode) ((magiccode) >> 40)
#define SIDE(side)                                                                         \
    int16_t side##_seg_quant_z[MAX_TENSORS];                                               \
    double side##_seg_quant_s[MAX_TENSORS];                                                \
    uint64_t side##_seg_dims[MAX_TENSORS][4];                                              \
    uint8_t side##_seg_num;                                                                \
    data_type side##_seg_quant_type[MAX_TENSORS];
typedef struct __attribute__((packed)) {
    char name[37];
    SIDE(output)
    uint64_t size, magiccode;
    SIDE(input)
} npubin_meta;

#endif
