/* Converts between float and the small floating-point formats that the processor has no instruction for. */
#pragma once

#include <math.h>

#include "os.h"

/* A format. A *code* is the bit pattern of one of its values. */
typedef struct {
    int bits;
    int mantissa;       /* How many of the bits are the mantissa. */
    int bias;           /* That of the exponent. */
    unsigned largest;   /* The code of the largest finite value. */
    bool infinite;      /* The next code is infinity. A format without that saturates. */
    bool unsigned_zero; /* The code that would be minus zero is the one NaN. */
} minifloat;

static const minifloat F16 = {16, 10, 15, 0x7bff, true, false};
static const minifloat E4M3 = {8, 3, 7, 0x7e, false, false};
static const minifloat E5M2 = {8, 2, 15, 0x7b, true, false};
static const minifloat E4M3_UZ = {8, 3, 8, 0x7f, false, true};
static const minifloat E5M2_UZ = {8, 2, 16, 0x7f, false, true};

static inline float minifloat_decode(minifloat format, unsigned code) {
    unsigned sign = 1u << (format.bits - 1);
    unsigned magnitude = code & (sign - 1);
    unsigned one = 1u << format.mantissa; /* The mantissa's implicit leading bit. */
    int exponent = (int)(magnitude >> format.mantissa);
    float value;
    if (format.unsigned_zero && code == sign) return NAN;
    if (magnitude > format.largest) {
        value = format.infinite && magnitude == format.largest + 1 ? INFINITY : NAN;
    } else if (exponent) {
        value = ldexpf((float)(one + magnitude % one), exponent - format.bias - format.mantissa);
    } else { /* Subnormal. */
        value = ldexpf((float)magnitude, 1 - format.bias - format.mantissa);
    }
    return code & sign ? -value : value;
}

/* Rounds to the nearest value, and a tie to the even one. */
static inline unsigned minifloat_encode(minifloat format, float value) {
    unsigned sign = 1u << (format.bits - 1);
    unsigned overflow = format.largest + (format.infinite ? 1 : 0);
    unsigned code = overflow;
    if (isnan(value)) return format.unsigned_zero ? sign : sign - 1;
    if (!isinf(value)) {
        int exponent = 1 - format.bias;
        if (value != 0 && ilogbf(value) > exponent) exponent = ilogbf(value);
        /* A mantissa that rounds up to the next power of two carries into the exponent by itself. */
        unsigned steps = (unsigned)nearbyintf(ldexpf(fabsf(value), format.mantissa - exponent));
        code =
            (unsigned)smaller(((unsigned)(exponent + format.bias - 1) << format.mantissa) + steps, overflow);
    }
    return signbit(value) && (code || !format.unsigned_zero) ? code | sign : code;
}
