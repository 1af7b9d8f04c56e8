#include "reduce.h"

#include <string.h>

#include "minifloat.h"

/* Scalars computed at a time: the running result stays in the first-level cache. */
#define BLOCK 1024

/* Without the promise, an output that is also an input would get the scalar loop. */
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

/* One input, in the type that is computed in: where it lies if that is possible, else in `spare`. */
static const void *operand(const reduction *loops, const void *input, double weight, void *spare, size_t count) {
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

static inline void fold_all(const reduction *loops, char *out, size_t out_size, const char *const *inputs,
                            size_t in_size, const double *weights, int count, size_t first, size_t total, int ranks) {
    _Alignas(CACHE_LINE) char running[BLOCK * 8], spare[BLOCK * 8];
    for (size_t at = first; at < total; at += BLOCK) {
        size_t scalars = smaller(BLOCK, total - at), in = at * in_size;
        /* `out` may be one of the inputs, so only the last pass writes it. */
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
        if (loops->narrow) loops->narrow(out + at * out_size, result, scalars);
        else if (result != last) memmove(last, result, scalars * out_size);
    }
}

void reduce(const reduction *loops, char *out, const char *const *inputs, const double *weights, int count,
            size_t bytes) {
    size_t size = loops->scalar_bytes, done = loops->fused ? loops->fused(out, inputs, count, bytes) : 0;
    fold_all(loops, out, size, inputs, size, weights, count, done / size, bytes / size, count);
}

void reduce_stage(const reduction *whole, unsigned dtype, char *out, const char *const *inputs, const double *weights,
                  int count, size_t bytes, bool raw, int ranks) {
    reduction loops = *whole;
    size_t narrow = loops.scalar_bytes, wide = !loops.widen ? narrow : dtype <= DTYPE_U64 ? 8 : 4;
    if (!raw) loops.widen = NULL, loops.weigh = NULL;
    if (!ranks) loops.narrow = NULL, loops.divide = NULL;
    fold_all(&loops, out, ranks ? narrow : wide, inputs, raw ? narrow : wide, weights, count, 0, bytes / narrow, ranks);
}
