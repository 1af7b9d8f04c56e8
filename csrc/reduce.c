/* Compiles the loops of reduce_loops.h for each instruction set, and chains them into a reduction. */
#include "reduce.h"

#include <string.h>

#include "minifloat.h"

/* How many scalars are computed at a time, so that the running result stays in the first-level cache. */
#define BLOCK 1024

/* A loop that promises the compiler that its iterations are independent. Without the promise, an output
 * that is also an input would not be vectorised. */
#if defined(__clang__)
#define EACH(i, count) _Pragma("clang loop vectorize(assume_safety)") for (size_t i = 0; i < count; i++)
#else
#define EACH(i, count) _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++)
#endif

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds to the nearest value, and a tie to the even one. Every NaN becomes the same quiet NaN. */
static inline uint32_t bfloat16_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define NAME(name) name##_baseline
#define VECTOR 16
#define TARGET
#include "reduce_loops.h"

#if defined(__x86_64__) && !defined(HANGLESS_BASELINE_LOOPS)
#include <immintrin.h>
#define WITH_F16C
#define NAME(name) name##_avx2
#define VECTOR 32
#define TARGET __attribute__((target("avx2,f16c")))
#include "reduce_loops.h"
#endif

/* The loops by dtype and op. It is set once, when the module is imported. */
static const reduction (*table)[OP_COUNT] = table_baseline;

const char *reduce_init(void) {
#if defined(WITH_F16C)
    if (__builtin_cpu_supports("avx2")) { /* Every processor with AVX2 has F16C. */
        table = table_avx2;
        return "avx2";
    }
#endif
#if defined(__aarch64__)
    return "neon";
#else
    return "sse2";
#endif
}

bool reduction_for(reduction *loops, unsigned dtype, unsigned op) {
    if (dtype >= DTYPE_COUNT || op >= OP_COUNT) return false;
    *loops = table[dtype][op];
    return loops->fold != NULL;
}

/* Returns an input widened and weighed: in `spare`, or where it lies if it needs neither. */
static const void *operand(const reduction *loops, const void *input, double weight, void *spare,
                           size_t count) {
    if (loops->widen) {
        loops->widen(spare, input, count);
        input = spare;
    }
    if (loops->weigh) {
        loops->weigh(spare, input, weight, count);
        input = spare;
    }
    return input;
}

/* Reduces the scalars from `first` up to `total`. The two sizes are those of one scalar. */
static inline void fold_all(const reduction *loops, char *out, size_t out_size, const char *const *inputs,
                            size_t in_size, const double *weights, int count, size_t first, size_t total,
                            int ranks) {
    _Alignas(CACHE_LINE) char running[BLOCK * 8]; /* No scalar has more than 8 bytes. */
    _Alignas(CACHE_LINE) char spare[BLOCK * 8];
    for (size_t at = first; at < total; at += BLOCK) {
        size_t scalars = smaller(BLOCK, total - at);
        size_t in = at * in_size;
        /* `out` may be one of the inputs, so only the last loop writes it. */
        void *last = loops->narrow ? running : out + at * out_size;
        const void *result = operand(loops, inputs[0] + in, weights[0], running, scalars);
        for (int i = 1; i < count; i++) {
            void *into = i == count - 1 ? last : running;
            loops->fold(into, result, operand(loops, inputs[i] + in, weights[i], spare, scalars), scalars);
            result = into;
        }
        if (loops->divide) {
            loops->divide(last, result, ranks, scalars);
            result = last;
        }
        if (loops->narrow) {
            loops->narrow(out + at * out_size, result, scalars);
        } else if (result != last) {
            memmove(last, result, scalars * out_size);
        }
    }
}

void reduce(const reduction *loops, char *out, const char *const *inputs, const double *weights, int count,
            size_t bytes) {
    size_t size = loops->scalar_bytes;
    size_t done = loops->fused ? loops->fused(out, inputs, count, bytes) : 0;
    if (done == bytes) return;
    fold_all(loops, out, size, inputs, size, weights, count, done / size, bytes / size, count);
}

void reduce_stage(const reduction *whole, unsigned dtype, char *out, const char *const *inputs,
                  const double *weights, int count, size_t bytes, bool raw, int ranks) {
    reduction loops = *whole;
    size_t narrow = loops.scalar_bytes;
    /* Integers are widened to 64 bits, and small floating-point types to 32. */
    size_t wide = !loops.widen ? narrow : dtype <= DTYPE_U64 ? 8 : 4;
    if (!raw) { /* An earlier stage has done these. */
        loops.widen = NULL;
        loops.weigh = NULL;
    }
    if (!ranks) { /* A later stage will do these. */
        loops.narrow = NULL;
        loops.divide = NULL;
    }
    fold_all(&loops, out, ranks ? narrow : wide, inputs, raw ? narrow : wide, weights, count, 0,
             bytes / narrow, ranks);
}
