/* The inner loops of reductions, written for the compiler to vectorise, and the table that lists them.
 *
 * reduce.c includes this once for each instruction set, after it has defined:
 *
 *   NAME(name)  the name with a suffix for that set
 *   TARGET      the attribute that enables the set
 *   VECTOR      the bytes in one of its vectors
 */

/* These three define a `fold_loop` of `a` and `b`, a `convert_loop` of `x`, and a `scale_loop`. */
#define FOLD(name, T, expression)                                                                   \
    TARGET static void NAME(name)(void *out, const void *left, const void *right, size_t count) {   \
        EACH(i, count) {                                                                            \
            T a = ((const T *)left)[i];                                                             \
            T b = ((const T *)right)[i];                                                            \
            ((T *)out)[i] = (T)(expression);                                                        \
        }                                                                                           \
    }
#define CONVERT(name, To, From, expression)                                                         \
    TARGET static void NAME(name)(void *out, const void *in, size_t count) {                        \
        EACH(i, count) {                                                                            \
            From x = ((const From *)in)[i];                                                         \
            ((To *)out)[i] = (To)(expression);                                                      \
        }                                                                                           \
    }
#define SCALE(name, T, operator)                                                                    \
    TARGET static void NAME(name)(void *out, const void *in, double factor, size_t count) {         \
        EACH(i, count) ((T *)out)[i] = ((const T *)in)[i] operator (T)factor;                       \
    }

/* Sums and products wrap around, so signed types share the unsigned loops. The `1u` keeps small types from
 * being promoted to int, whose overflow is undefined. */
#define INTEGER(n)                                                                                  \
    FOLD(sum_##n, uint##n##_t, a + b)                                                               \
    FOLD(product_##n, uint##n##_t, 1u * a * b)                                                      \
    FOLD(and_##n, uint##n##_t, a & b)                                                               \
    FOLD(or_##n, uint##n##_t, a | b)                                                                \
    FOLD(xor_##n, uint##n##_t, a ^ b)                                                               \
    FOLD(min_u##n, uint##n##_t, a < b ? a : b)                                                      \
    FOLD(max_u##n, uint##n##_t, a > b ? a : b)                                                      \
    FOLD(min_i##n, int##n##_t, a < b ? a : b)                                                       \
    FOLD(max_i##n, int##n##_t, a > b ? a : b)                                                       \
    CONVERT(widen_u##n, uint64_t, uint##n##_t, x)                                                   \
    CONVERT(widen_i##n, int64_t, int##n##_t, x)                                                     \
    CONVERT(narrow_##n, uint##n##_t, uint64_t, x)
INTEGER(8)
INTEGER(16)
INTEGER(32)
INTEGER(64)
SCALE(divide_u, uint64_t, /)
SCALE(divide_i, int64_t, /)

/* A NaN wins a minimum or a maximum, as in torch.minimum. */
#define FLOATING(f, T)                                                                              \
    FOLD(sum_##f, T, a + b)                                                                         \
    FOLD(product_##f, T, a * b)                                                                     \
    FOLD(min_##f, T, (a < b) | (a != a) ? a : b)                                                    \
    FOLD(max_##f, T, (a > b) | (a != a) ? a : b)                                                    \
    SCALE(weigh_##f, T, *)                                                                          \
    SCALE(divide_##f, T, /)                                                                         \
    TARGET static void NAME(complex_product_##f)(void *out, const void *left, const void *right,    \
                                                 size_t count) {                                    \
        const T *a = left;                                                                          \
        const T *b = right;                                                                         \
        for (size_t i = 0; i < count; i += 2) {                                                     \
            T real = a[i] * b[i] - a[i + 1] * b[i + 1];                                             \
            T imaginary = a[i] * b[i + 1] + a[i + 1] * b[i];                                        \
            ((T *)out)[i] = real;                                                                   \
            ((T *)out)[i + 1] = imaginary;                                                          \
        }                                                                                           \
    }
FLOATING(f32, float)
FLOATING(f64, double)

CONVERT(widen_BF16, float, uint16_t, float_from_bits((uint32_t)x << 16))
CONVERT(narrow_BF16, uint16_t, float, bfloat16_from_float(x))

/* The fused loops for bfloat16. A 32-bit word holds two, and each becomes a float by a shift or a mask, so
 * that no value has to change lanes. */
typedef uint32_t NAME(words) __attribute__((vector_size(VECTOR), aligned(1), may_alias));
typedef float NAME(floats) __attribute__((vector_size(VECTOR)));

/* As `bfloat16_from_float`, but the result is the upper half of each word. */
TARGET static inline NAME(words) NAME(round_to_BF16)(NAME(floats) value) {
    NAME(words) bits = (NAME(words))value;
    NAME(words) nan = (NAME(words))(value != value);
    return ((bits + 0x7fff + (bits >> 16 & 1)) & ~nan) | (nan & 0x7fc00000);
}

/* `finish` is the text that follows the sum before it is rounded: nothing, or a division. */
#define FUSED_BF16(name, finish)                                                                    \
    TARGET static size_t NAME(name)(char *out, const char *const *inputs, int count, size_t bytes) { \
        size_t at = 0;                                                                              \
        for (; at + VECTOR <= bytes; at += VECTOR) {                                                \
            NAME(words) both = *(const NAME(words) *)(inputs[0] + at);                              \
            NAME(floats) low = (NAME(floats))(both << 16);                                          \
            NAME(floats) high = (NAME(floats))(both & 0xffff0000);                                  \
            for (int i = 1; i < count; i++) {                                                       \
                both = *(const NAME(words) *)(inputs[i] + at);                                      \
                low += (NAME(floats))(both << 16);                                                  \
                high += (NAME(floats))(both & 0xffff0000);                                          \
            }                                                                                       \
            *(NAME(words) *)(out + at) =                                                            \
                NAME(round_to_BF16)(low finish) >> 16 | (NAME(round_to_BF16)(high finish) & 0xffff0000); \
        }                                                                                           \
        return at;                                                                                  \
    }
FUSED_BF16(sum_BF16, )
FUSED_BF16(average_BF16, / (float)count)

/* The fused loop for a sum of float32. It reads all inputs at once, a cache line of each at a time. */
TARGET static size_t NAME(fused_sum_f32)(char *out, const char *const *inputs, int count, size_t bytes) {
    enum { VECTORS = CACHE_LINE / VECTOR };
    size_t at = 0;
    for (; at + CACHE_LINE <= bytes; at += CACHE_LINE) {
        NAME(floats) sums[VECTORS];
        for (int v = 0; v < VECTORS; v++) {
            sums[v] = (NAME(floats))((const NAME(words) *)(inputs[0] + at))[v];
        }
        for (int i = 1; i < count; i++) {
            for (int v = 0; v < VECTORS; v++) {
                sums[v] += (NAME(floats))((const NAME(words) *)(inputs[i] + at))[v];
            }
        }
        for (int v = 0; v < VECTORS; v++) {
            ((NAME(words) *)(out + at))[v] = (NAME(words))sums[v];
        }
    }
    return at;
}

#define MINIFLOAT(format, T)                                                                        \
    CONVERT(widen_##format, float, T, minifloat_decode(format, x))                                  \
    CONVERT(narrow_##format, T, float, minifloat_encode(format, x))
MINIFLOAT(E4M3, uint8_t)
MINIFLOAT(E5M2, uint8_t)
MINIFLOAT(E4M3_UZ, uint8_t)
MINIFLOAT(E5M2_UZ, uint8_t)

/* float16 is converted by the processor where it can do that. */
#if defined(WITH_F16C)
TARGET static void NAME(widen_F16)(void *out, const void *in, size_t count) {
    const uint16_t *from = in;
    float *to = out;
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((void *)(from + i))));
    }
    for (; i < count; i++) {
        to[i] = _cvtsh_ss(from[i]);
    }
}
TARGET static void NAME(narrow_F16)(void *out, const void *in, size_t count) {
    const float *from = in;
    uint16_t *to = out;
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        _mm_storeu_si128((void *)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
    }
    for (; i < count; i++) {
        to[i] = _cvtss_sh(from[i], 0);
    }
}
#elif defined(__aarch64__)
CONVERT(widen_F16, float, __fp16, x)
CONVERT(narrow_F16, __fp16, float, x)
#else
MINIFLOAT(F16, uint16_t)
#endif

/* A row of the table has the `reduction` of each op on one dtype. `f` names the type that is computed in,
 * `sum` and `average` are fused loops or NULL, and `...` is the scalar's bytes, `widen` and `narrow`. */
#define INTEGER_ROW(n, sign)                                                                        \
    {                                                                                               \
        [OP_SUM] = {n / 8, .fold = NAME(sum_##n)},                                                  \
        [OP_PRODUCT] = {n / 8, .fold = NAME(product_##n)},                                          \
        [OP_MIN] = {n / 8, .fold = NAME(min_##sign##n)},                                            \
        [OP_MAX] = {n / 8, .fold = NAME(max_##sign##n)},                                            \
        [OP_AND] = {n / 8, .fold = NAME(and_##n)},                                                  \
        [OP_OR] = {n / 8, .fold = NAME(or_##n)},                                                    \
        [OP_XOR] = {n / 8, .fold = NAME(xor_##n)},                                                  \
        [OP_AVG] = {n / 8, NAME(widen_##sign##n), NAME(narrow_##n), NULL,                           \
                    NAME(divide_##sign), NAME(sum_64)},                                             \
    }
#define SUMS(f, sum, average, ...)                                                                  \
    [OP_SUM] = {__VA_ARGS__, NULL, NULL, NAME(sum_##f), sum},                                       \
    [OP_AVG] = {__VA_ARGS__, NULL, NAME(divide_##f), NAME(sum_##f), average},                       \
    [OP_PREMUL_SUM] = {__VA_ARGS__, NAME(weigh_##f), NULL, NAME(sum_##f)}
#define REAL_ROW(f, sum, average, ...)                                                              \
    {                                                                                               \
        SUMS(f, sum, average, __VA_ARGS__),                                                         \
        [OP_PRODUCT] = {__VA_ARGS__, .fold = NAME(product_##f)},                                    \
        [OP_MIN] = {__VA_ARGS__, .fold = NAME(min_##f)},                                            \
        [OP_MAX] = {__VA_ARGS__, .fold = NAME(max_##f)},                                            \
    }
#define COMPLEX_ROW(f, ...)                                                                         \
    {SUMS(f, NULL, NULL, __VA_ARGS__), [OP_PRODUCT] = {__VA_ARGS__, .fold = NAME(complex_product_##f)}}
#define SMALL_ROW(bytes, format) REAL_ROW(f32, NULL, NULL, bytes, NAME(widen_##format), NAME(narrow_##format))

static const reduction NAME(table)[DTYPE_COUNT][OP_COUNT] = {
    [DTYPE_BOOL] = {
        [OP_SUM] = {1, .fold = NAME(or_8)},
        [OP_MAX] = {1, .fold = NAME(or_8)},
        [OP_OR] = {1, .fold = NAME(or_8)},
        [OP_PRODUCT] = {1, .fold = NAME(and_8)},
        [OP_MIN] = {1, .fold = NAME(and_8)},
        [OP_AND] = {1, .fold = NAME(and_8)},
        [OP_XOR] = {1, .fold = NAME(xor_8)},
    },
    [DTYPE_U8] = INTEGER_ROW(8, u),
    [DTYPE_U16] = INTEGER_ROW(16, u),
    [DTYPE_U32] = INTEGER_ROW(32, u),
    [DTYPE_U64] = INTEGER_ROW(64, u),
    [DTYPE_I8] = INTEGER_ROW(8, i),
    [DTYPE_I16] = INTEGER_ROW(16, i),
    [DTYPE_I32] = INTEGER_ROW(32, i),
    [DTYPE_I64] = INTEGER_ROW(64, i),
    [DTYPE_F32] = REAL_ROW(f32, NAME(fused_sum_f32), NULL, 4, NULL, NULL),
    [DTYPE_F64] = REAL_ROW(f64, NULL, NULL, 8, NULL, NULL),
    [DTYPE_F16] = SMALL_ROW(2, F16),
    [DTYPE_BF16] = REAL_ROW(f32, NAME(sum_BF16), NAME(average_BF16), 2, NAME(widen_BF16), NAME(narrow_BF16)),
    [DTYPE_E4M3] = SMALL_ROW(1, E4M3),
    [DTYPE_E5M2] = SMALL_ROW(1, E5M2),
    [DTYPE_E4M3_UZ] = SMALL_ROW(1, E4M3_UZ),
    [DTYPE_E5M2_UZ] = SMALL_ROW(1, E5M2_UZ),
    [DTYPE_C32] = COMPLEX_ROW(f32, 2, NAME(widen_F16), NAME(narrow_F16)),
    [DTYPE_C64] = COMPLEX_ROW(f32, 4, NULL, NULL),
    [DTYPE_C128] = COMPLEX_ROW(f64, 8, NULL, NULL),
};

#undef NAME
#undef TARGET
#undef VECTOR
