/* Elementwise reduction of several buffers, always in the order given, so that the bits are reproducible.
 *
 * Each input is widened and weighed, the inputs are folded from left to right, and the result is divided and
 * narrowed. A type or an op that needs no such stage has NULL for its loop. Floating-point types of less
 * than 32 bits are computed in float, and an average of integers in 64 bits.
 */
#pragma once

#include "os.h"

/* On one host. The ranks that have departed must fit in one word. */
#define MAX_RANKS 64

/* The values of both enums are part of the ledger's format. record/_layout.py has the same lists. */
enum dtype {
    DTYPE_OTHER,
    DTYPE_BOOL,
    DTYPE_U8,
    DTYPE_I8,
    DTYPE_I16,
    DTYPE_I32,
    DTYPE_I64,
    DTYPE_U16,
    DTYPE_U32,
    DTYPE_U64,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_F32,
    DTYPE_F64,
    DTYPE_C32,
    DTYPE_C64,
    DTYPE_C128,
    DTYPE_E4M3,
    DTYPE_E5M2,
    DTYPE_E4M3_UZ,
    DTYPE_E5M2_UZ,
    DTYPE_COUNT
};
enum reduce_op { OP_SUM, OP_AVG, OP_PRODUCT, OP_MIN, OP_MAX, OP_AND, OP_OR, OP_XOR, OP_PREMUL_SUM, OP_COUNT };

/* Counts are in scalars, of which a complex number has two. An output may be exactly one of the inputs. */
typedef void fold_loop(void *out, const void *left, const void *right, size_t count);
typedef void convert_loop(void *out, const void *in, size_t count);
typedef void scale_loop(void *out, const void *in, double factor, size_t count);
/* Does a whole reduction of `count` inputs in one pass, for as many bytes as fill vectors. Returns those. */
typedef size_t fused_loop(char *out, const char *const *inputs, int count, size_t bytes);

/* The loops for one op on one dtype. The tables in reduce_loops.h rely on the order of these fields. */
typedef struct {
    size_t scalar_bytes;
    convert_loop *widen;  /* To the type that is computed in. */
    convert_loop *narrow; /* And back. */
    scale_loop *weigh;    /* Multiplies an input by its rank's factor. */
    scale_loop *divide;   /* Divides the sum by the number of ranks. */
    fold_loop *fold;
    fused_loop *fused; /* A faster way to the same bits, where there is one. */
} reduction;

/* Picks the loops for this processor, and returns the name of their instruction set. */
const char *reduce_init(void);
/* Looks the loops up. False if the op has no meaning on that dtype. */
bool reduction_for(reduction *, unsigned dtype, unsigned op);
/* Reduces `count` inputs of `bytes` each. `weights` has one for each, even if the op does not use them. */
void reduce(const reduction *, char *out, const char *const *inputs, const double *weights, int count,
            size_t bytes);
/* One stage of a reduction that is made in several, as between hosts.
 *
 * Inputs are ranks' own if `raw`, and otherwise results of earlier stages. `ranks` is the size of the group
 * in the last stage. In the others it is 0, and the result stays in the type that is computed in. `bytes` is
 * always the size of a raw input. */
void reduce_stage(const reduction *, unsigned dtype, char *out, const char *const *inputs,
                  const double *weights, int count, size_t bytes, bool raw, int ranks);
