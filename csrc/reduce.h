/* Elementwise reduction of several buffers, always in the order given. */
#pragma once

#include "os.h"

#define MAX_RANKS 64

/* Both lists are part of the ledger's format. */
enum dtype {
    DTYPE_OTHER, DTYPE_BOOL, DTYPE_U8, DTYPE_I8, DTYPE_I16, DTYPE_I32, DTYPE_I64, DTYPE_U16, DTYPE_U32,
    DTYPE_U64, DTYPE_F16, DTYPE_BF16, DTYPE_F32, DTYPE_F64, DTYPE_C32, DTYPE_C64, DTYPE_C128, DTYPE_E4M3,
    DTYPE_E5M2, DTYPE_E4M3_UZ, DTYPE_E5M2_UZ, DTYPE_COUNT
};
enum reduce_op { OP_SUM, OP_AVG, OP_PRODUCT, OP_MIN, OP_MAX, OP_AND, OP_OR, OP_XOR, OP_PREMUL_SUM, OP_COUNT };

/* Counts are in scalars: a complex number is two. An output may be exactly one of the inputs. */
typedef void fold_loop(void *out, const void *left, const void *right, size_t count);
typedef void convert_loop(void *out, const void *in, size_t count);
typedef void scale_loop(void *out, const void *in, double factor, size_t count);
/* Does a whole reduction in one pass, as far as there are whole vectors. Returns the bytes done. */
typedef size_t fused_loop(char *out, const char *const *inputs, int count, size_t bytes);

typedef struct {
    size_t scalar_bytes;
    convert_loop *widen, *narrow; /* To and from the type that is computed in, where that is wider. */
    scale_loop *weigh, *divide;
    fold_loop *fold;
    fused_loop *fused; /* Only where it pays; it gives the same bits. */
} reduction;

/* Picks the loops for this processor, and returns their name. */
const char *reduce_init(void);
/* False if the operation has no meaning on that type. */
bool reduction_for(reduction *, unsigned dtype, unsigned op);
void reduce(const reduction *, char *out, const char *const *inputs, const double *weights, int count,
            size_t bytes);
/* One stage of a reduction in several. Inputs that are not `raw` are results of earlier stages. With
 * `ranks` at 0 the result stays in the type that is computed in. `bytes` counts as if all were raw. */
void reduce_stage(const reduction *, unsigned dtype, char *out, const char *const *inputs, const double *weights,
                  int count, size_t bytes, bool raw, int ranks);
